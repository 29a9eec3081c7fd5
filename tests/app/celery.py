"""The Celery app of the tests. Every process that uses it needs the setting CELERY_BROKER_URL."""

import os
import signal
from contextlib import suppress

from celery import Celery

from django_zmsched.contrib.celery import register

app = Celery("tests")
app.config_from_object("django.conf:settings", namespace="CELERY")
register(app)

TRANSPORT = {"transport": "django_zmsched.contrib.celery.CeleryTransport"}
#: For ZMSCHED, in replicas and workers alike. MODULES has discovery import this module.
RELAYED = {"MODULES": ["tasks", "celery"], "QUEUES": {"relayed": TRANSPORT}}

_WORKER = """
import os, sys
os.setsid()
from tests.app.celery import app
sys.exit(app.worker_main(["worker", *sys.argv[1:]]))
"""


def start_worker(fleet, broker_url, *flags, pool="prefork", concurrency=2, zmsched=None, **options):
    """A worker of the queue "relayed", as a process of a `tests.support.replicas.Fleet`."""
    worker = fleet.manage(
        *(f"--pool={pool}", f"--concurrency={concurrency}", "--queues=relayed", "--loglevel=INFO"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat", *flags),
        prelude=_WORKER,
        zmsched={**RELAYED, **(zmsched or {})},
        CELERY_BROKER_URL=broker_url,
        **options,
    )
    kill_parent = worker.kill

    def kill():
        """The pool's children too, which would outlive their parent."""
        if worker.alive:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        kill_parent()

    worker.kill = kill
    return worker
