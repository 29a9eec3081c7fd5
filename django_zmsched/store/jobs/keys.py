"""Computes `key_digest` and `key_scope`, the columns that hold a job's key.

A unique index on the two keeps a second job from having the same key.
"""

import hashlib
from collections.abc import Iterable
from datetime import datetime, timedelta

from django.db.models import Q


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40]


def scope(name: str, kind: str = "dedupe") -> str:
    """Return the `key_scope` of a job with a `dedupe`, `coalesce` or `debounce` key."""
    return f"{kind}:{name}"


def holder(names: Iterable[str], key: str, kind: str = "dedupe") -> Q:
    scopes = [scope(name, kind) for name in names]
    return Q(key_digest=digest(key), key_scope__in=scopes)


def lapsed(finished_at: datetime | None, dedupe_seconds: int, now: datetime) -> bool:
    return finished_at is not None and finished_at + timedelta(seconds=dedupe_seconds) <= now
