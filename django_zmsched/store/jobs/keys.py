"""Computes `key_digest` and `key_scope`, the columns that hold a dedupe or coalesce key.

A unique index on the two keeps a second job from having the same key.
"""

import hashlib
from collections.abc import Iterable
from datetime import datetime, timedelta

from django.db.models import Q


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40]


def scope(name: str, *, coalescing: bool = False) -> str:
    return f"{'coalesce' if coalescing else 'dedupe'}:{name}"


def holder(names: Iterable[str], key: str, *, coalescing: bool = False) -> Q:
    scopes = [scope(name, coalescing=coalescing) for name in names]
    return Q(key_digest=digest(key), key_scope__in=scopes)


def lapsed(finished_at: datetime | None, dedupe_seconds: int, now: datetime) -> bool:
    return finished_at is not None and finished_at + timedelta(seconds=dedupe_seconds) <= now
