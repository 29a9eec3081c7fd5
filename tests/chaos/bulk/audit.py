"""The storm's audit, with the promises about bulk jobs and `keep`.

Items have keys as other jobs do, so the general checks of effects, cancels and moves cover them.
"""

import time

from django_zmsched.models import Job
from tests.chaos.audit import Audit
from tests.chaos.load import persist

from . import tasks

_NAMES = (tasks.bulk.name, tasks.plain_bulk.name)


def await_pruning(seconds):
    done = Job.objects.filter(name__in=tasks.FLEETING, state="done")
    deadline = time.monotonic() + seconds
    while persist(done.exists) and time.monotonic() < deadline:
        time.sleep(0.25)


class BulkAudit(Audit):
    def calls(self):
        """Return the number of items and of groups in each call whose writes have committed."""
        return [tuple(map(int, detail.split())) for detail, _ in self.effects.get("call", [])]

    def changed_in_a_call(self):
        return Job.objects.filter(name=tasks.bulk.name, revoked_claim_id__isnull=False).count()

    def checks(self):
        unkeyed = self.promises.unkeyed
        return super().checks() | {
            "items shared calls, each of one group and within its size": self._calls_amiss(),
            "only the items at fault are dead, and they had no effect": self._deaths_amiss(),
            "each item has its own result": self._results_amiss(),
            "each job with keep had its effect exactly once": [
                key for key in unkeyed if len(self.effects.get(key, [])) != 1
            ],
            "a job with keep was pruned when its time had come, and no other": self._kept_amiss(),
        }

    def _calls_amiss(self):
        if not any(items > 1 for items, _ in self.calls()):
            return ["no call had several items"]
        return [(items, n) for items, n in self.calls() if items > tasks.SIZE or n != 1]

    def _deaths_amiss(self):
        dead = Job.objects.filter(name__in=_NAMES, state="dead")
        doomed = self.promises.doomed
        with_effect = {key for key in doomed if self.effects.get(key)}
        return sorted(doomed ^ set(dead.values_list("dedupe_key", flat=True)) | with_effect)

    def _results_amiss(self):
        done = Job.objects.filter(name__in=_NAMES, state="done")
        return [job.dedupe_key for job in done if job.result != job.dedupe_key]

    def _kept_amiss(self):
        rows = Job.objects.filter(name__in=[*tasks.FLEETING, tasks.lasting.name])
        found = {key for job in rows for key in job.payload.values()}
        return sorted(found ^ {k for k in self.promises.unkeyed if k.startswith("lasting")})
