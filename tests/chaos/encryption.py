"""Has every job encrypted, and `rekey` rewrite the tables over and over while the storm lasts."""

import threading

from django.conf import settings
from django.db import connection

from django_zmsched import conf, encryption
from django_zmsched.models import Job
from django_zmsched.store import rekeying
from tests.support.keys import everything_stored, key
from tests.support.threads import in_thread

from .load import persist

#: The replicas write under another key than this process, so there is always something to rewrite.
OF_REPLICAS, OURS = (1, 2), (2, 1)


def settings_for(numbers):
    return {"ENCRYPTION_KEYS": [*map(key, numbers)], "JOB_DEFAULTS": {"encrypted": True}}


class Rekeying:
    def __init__(self):
        # The short lease is how long a run waits for the jobs that are running.
        settings.ZMSCHED = {**settings_for(OURS), "LEASE": 1}
        conf.forget()
        self.runs = self.rewritten = 0
        self._over = threading.Event()
        self._thread = in_thread(self._repeat)

    def _repeat(self):
        while not self._over.wait(1):
            persist(self._run)
        connection.close()

    def _run(self):
        list(rekeying.rekey(report := rekeying.Report()))
        self.runs, self.rewritten = self.runs + 1, self.rewritten + report.rewritten

    def stop(self):
        self._over.set()
        self._thread.result(300)

    def checks(self):
        """Call it once the replicas have stopped."""
        plain = [*Job.objects.exclude(payload_json__startswith=encryption.PREFIX)]
        beside_replicas = self.rewritten
        self._run()
        old = f"{encryption.PREFIX}{encryption.fingerprints()[1]}"
        return {
            "each job was stored encrypted": plain,
            "rekey rewrote rows beside the replicas": ["none"] * (not beside_replicas),
            "a last rekey left nothing under the old key": [old] * (old in everything_stored()),
        }
