"""Finds the jobs that a replica could not decrypt, and wakes those that this one can."""

from django.db.models import Q, QuerySet

from ... import encryption
from ...models import Job
from .. import db
from . import changes, key_dates, lifecycle, sweeps


def waiting() -> QuerySet[Job]:
    return changes.jobs().filter(key_dates.AWAITS_KEY, state="pending", stage="later")


def lacking(which: Q) -> list[str]:
    """Return the fingerprints of the keys that these jobs wait for, and this process lacks."""
    instants = db.distinct(waiting().filter(which), "next_attempt_at")
    wanted = filter(None, map(key_dates.fingerprint_at, instants))
    return [each for each in wanted if each not in encryption.fingerprints()]


def wake(which: Q, most: int) -> int:
    """Give the first jobs that wait for a key of ours their places back. Returns how many."""
    instants = [*map(key_dates.of, encryption.fingerprints())]
    jobs = waiting().filter(which, next_attempt_at__in=instants)
    first = jobs.order_by("-priority", "published_for", "id").values_list("pk", flat=True)
    chosen = jobs.filter(pk__in=[*first[: min(most, db.BATCH)]])
    return sweeps.sweep(chosen, "woken", lifecycle.wake_in_place)
