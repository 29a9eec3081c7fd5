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
OF_REPLICAS, OURS = (1, 2, 3), (2, 1, 3)
#: One more replica has only this key, and so has to put back nearly every job that it claims.
OF_STRANGER = (3,)


def settings_for(numbers):
    return {"ENCRYPTION_KEYS": [*map(key, numbers)], "JOB_DEFAULTS": {"encrypted": True}}


class Rekeying:
    def __init__(self, fleet, of_replicas):
        own = of_replicas | {"zmsched": of_replicas["zmsched"] | settings_for(OF_STRANGER)}
        self._stranger = fleet.start(env={"CHAOS_SEAT": "-1"}, **own)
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
        self._stranger.stop()

    def checks(self):
        """Call it once the replicas have stopped."""
        plain = [*Job.objects.exclude(payload_json__startswith=encryption.PREFIX)]
        beside_replicas = self.rewritten
        self._run()
        stored, (_, *old) = everything_stored(), encryption.fingerprints()
        put_back = Job.objects.filter(history_json__contains='"no-key"').exists()
        return {
            "each job was stored encrypted": plain,
            "rekey rewrote rows beside the replicas": ["none"] * (not beside_replicas),
            "a last rekey left nothing under an old key": [e for e in old if f"${e}$" in stored],
            "a replica without the key put jobs back": ["none"] * (not put_back),
        }
