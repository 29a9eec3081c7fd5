import itertools
import pickle

import click
import sentry_sdk
import structlog
from celery import Celery, bootsteps, signals
from celery.beat import BeatLazyFunc
from celery.schedules import crontab
from django_structlog.celery.steps import DjangoStructLogInitStep
from kombu import serialization
from sentry_sdk.integrations.celery import CeleryIntegration

from django_zmsched.contrib.celery import adopt

from . import trace
from .setup import REDIS, SESSION, SIDE

serialization.register(
    "reversed",
    lambda value: pickle.dumps(value)[::-1],
    lambda data: pickle.loads(data[::-1]),
    content_type="application/x-reversed",
    content_encoding="binary",
)
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


class Liveness(bootsteps.StartStopStep):
    requires = ["celery.worker.components:Timer"]

    def start(self, worker):
        beats = itertools.count()
        worker.timer.call_repeatedly(0.1, lambda: next(beats) or trace.note("timer"))

    def stop(self, worker):
        trace.note("bootstep stopped")


class Flagged(bootsteps.Step):
    def __init__(self, worker, verbose_audit, **others):
        trace.note("flag", verbose_audit)


@signals.worker_init.connect
def declare_late(**said):
    app.task(name="declared late")(of_a_plugin)


def of_a_plugin():
    return "found"


class CheckIns(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                said = item.payload.json
                trace.note(
                    "check-in", [said[k] for k in ("monitor_slug", "status", "monitor_config")]
                )


app = Celery("differential", task_cls="tests.differential.project.trace:Traced")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.steps["worker"] |= {DjangoStructLogInitStep, Liveness, Flagged}
app.user_options["worker"].add(click.Option(["--verbose-audit"], is_flag=True))
app.conf.singleton_backend_url = REDIS
app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": REDIS}}
if SESSION == "beat":
    sentry_sdk.init(
        "http://key@localhost.invalid/1",
        transport=CheckIns,
        integrations=[CeleryIntegration(monitor_beat_tasks=True, exclude_beat_tasks=["often.*"])],
        auto_enabling_integrations=False,
    )
    often = {"task": "ticks", "schedule": 1}
    app.conf.beat_schedule = {
        "often": {**often, "args": ("plain", (1, 2)), "options": {"headers": {"tenant": "acme"}}},
        "often lazy": {**often, "args": ("lazy", BeatLazyFunc(sum, [1, 2]))},
        "often pickled": {**often, "args": ("pickled", {1}), "options": {"serializer": "pickle"}},
        "yearly": {"task": "echo", "schedule": crontab(0, 4, "*", 29, 2)},
    }
if SIDE != "celery":
    adopt(app, immediate=["alerts.*"])
