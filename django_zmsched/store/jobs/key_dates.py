"""Gives each encryption key a date that never comes, for the jobs that wait for that key.

Such a job has the date as its `next_attempt_at`. So the index of future jobs finds the jobs of each
key, and no other job pays for a further index.
"""

from datetime import UTC, datetime, timedelta

from django.db.models import Q

#: The dates begin a day after `lifecycle.NEVER`, and there is a microsecond for each fingerprint.
_FIRST = datetime(9900, 1, 2, tzinfo=UTC)
RANGE = _FIRST, _FIRST + timedelta(microseconds=2**32 - 1)
#: Matches the jobs that wait for a key, among the pending ones whose stage is `later`.
AWAITS_KEY = Q(next_attempt_at__range=RANGE)


def of(fingerprint: str) -> datetime:
    return _FIRST + timedelta(microseconds=int(fingerprint, 16))


def fingerprint_at(date: datetime) -> str | None:
    """Return the fingerprint of the key that has this date, or None for an ordinary date."""
    is_of_a_key = _FIRST <= date <= RANGE[1]
    return f"{(date - _FIRST) // timedelta.resolution:08x}" if is_of_a_key else None
