"""Finds the jobs that a replica could not decrypt, and wakes those that this one can.

Such a job waits until an instant that never comes, and which spells its key's fingerprint. So the
index of future jobs finds the jobs of each key, and no other job pays for a further index.
"""

from django.db.models import Q, QuerySet

from ... import encryption
from ...models import Job
from .. import db
from . import changes, lifecycle, sweeps


def _waiting(which: Q) -> QuerySet[Job]:
    return changes.jobs().filter(which, state="pending", stage="later")


def lacking(which: Q) -> list[str]:
    """Return the fingerprints of the keys that these jobs wait for, and this process lacks."""
    after, last = lifecycle.KEY_INSTANTS
    jobs = _waiting(which).filter(next_attempt_at__lte=last)
    instants = db.distinct(jobs, "next_attempt_at", after)
    wanted = map(lifecycle.fingerprint_at, instants)
    return [each for each in wanted if each not in encryption.fingerprints()]


def wake(which: Q) -> int:
    """Give a batch of jobs that wait for a key of ours their places back. Returns how many."""
    instants = [*map(lifecycle.instant_of_key, encryption.fingerprints())]
    jobs = _waiting(which).filter(next_attempt_at__in=instants)
    return sweeps.sweep(jobs, "woken", lifecycle.wake_in_place)
