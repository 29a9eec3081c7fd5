"""Lets held jobs through their limits.

A limited job is claimable only after a gate has let it through, and a key's gate runs under that
key's row lock. The room in use is counted from the jobs themselves, so no counter can drift.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from uuid import UUID

from .. import limits
from ..limits import Limit
from ..models import Job, LimitKey, Nudge
from . import db, wakeups
from .lifecycle import START_WITHIN

_KEYS_AT_A_TIME = 100
_IDLE = timedelta(hours=1)

#: By job id, its state and when it was claimed to run.
Active = dict[str, tuple[str, datetime | None]]
#: By the name of each job in the code, its limit if it has one.
Limits = Mapping[str, Limit | None]


def by_name(limit_of: Limits) -> dict[str, Limit]:
    return {limit._name: limit for limit in limit_of.values() if limit}


def shape(limit: Limit, limit_of: Limits) -> str:
    """Digests of the two things that decide which jobs have which key: its format, and the jobs."""
    members = sorted(name for name, own in limit_of.items() if own == limit)
    return "".join(hashlib.sha256(repr(p).encode()).hexdigest()[:8] for p in (limit.key, members))


def describe(limit: Limit) -> str:
    parts = [
        "ordered" if limit.ordered else limit.running and f"running={limit.running}",
        limit._window and "rate={}/{}s".format(*limit._window),
    ]
    return " ".join(part for part in parts if part)


def admit(now: datetime, limit_of: Limits) -> int:
    """Look at the keys that were nudged. Returns how many were looked at."""
    known = by_name(limit_of)
    due = db.rows(Nudge).filter(at__lte=now, limit_name__in=known).order_by("at")
    nudged = dict.fromkeys(due.values_list("limit_key", flat=True)[:5000])
    if not (keys := sorted(list(nudged)[:_KEYS_AT_A_TIME])):
        return 0
    present = set(db.rows(LimitKey).filter(pk__in=keys).values_list("pk", flat=True))
    missing = [
        LimitKey(key=key, shape=shape(known[limits.name_of(key)], limit_of), idle_at=now + _IDLE)
        for key in keys
        if key not in present
    ]
    db.retried(db.rows(LimitKey).bulk_create)(missing, ignore_conflicts=True)
    return _admit(keys, known)


@db.transactional
def _admit(keys: list[str], known: Mapping[str, Limit]) -> int:
    gates = list(db.unlocked(db.rows(LimitKey).filter(pk__in=keys)))
    keys = [gate.key for gate in gates]
    # Nudges first: whatever change sent one of these is then visible to the reads below.
    _consume_nudges(keys)
    active: dict[str, Active] = defaultdict(dict)
    # One snapshot, in which a job that is being claimed shows once. An OR would read the held too.
    columns = ("limit_key", "id", "state", "started_at")
    own = db.rows(Job).filter(limit_key__in=keys).values_list(*columns)
    claimed = [own.filter(state=state) for state in ("running", "published")]
    using_room = own.filter(state="pending", stage="ready").union(*claimed, all=True)
    for key, id, state, started_at in using_room:
        active[key][id.hex] = (state, started_at)
    now = db.now()
    for gate in gates:
        _pass(gate, known[limits.name_of(gate.key)], active[gate.key], now)
    db.update_each(gates, ["policy", "admitted", "starts", "idle_at"])
    return len(gates)


def _consume_nudges(keys: list[str]) -> None:
    # By id, since on MySQL a range would wait for a caller's uncommitted insert.
    ids = list(db.rows(Nudge).filter(limit_key__in=keys).values_list("pk", flat=True))
    for start in range(0, len(ids), db.BATCH):
        db.rows(Nudge).filter(pk__in=ids[start : start + db.BATCH]).delete()


def _pass(gate: LimitKey, limit: Limit, active: Active, now: datetime) -> None:
    gate.policy, gate.idle_at = describe(limit), now + _IDLE
    running = 1 if limit.ordered else limit.running
    room = min(db.BATCH, running - len(active)) if running else db.BATCH
    rate_room = db.BATCH
    if limit._window:
        starts, window = limit._window
        _count_starts(gate, active, now.timestamp(), window)
        rate_room = starts - len(gate.starts) - len(gate.admitted)
        gate.idle_at += timedelta(seconds=window)

    held = db.rows(Job).filter(limit_key=gate.key, state="pending", stage="held")
    wanted = max(0, min(room, rate_room))
    chosen = _next_in_line(gate.key, limit.ordered, wanted) if wanted else []
    through = list(
        db.unlocked(db.rows(Job).filter(pk__in=chosen)).values_list("pk", "state", "stage")
    )
    ids = [pk for pk, *place in through if place == ["pending", "held"]]
    if ids:
        db.rows(Job).filter(pk__in=ids).update(stage="ready")
        wakeups.announce()
    gate.admitted = [*gate.admitted, *(pk.hex for pk in ids)] if limit._window else []

    # A job that leaves sends its own nudge. Only time, and a lock that we met, need one from here.
    if len(ids) < len(chosen) or len(ids) == db.BATCH:
        _look_again(gate.key, now + timedelta(seconds=0.1))
    elif limit._window and len(ids) >= rate_room and held.exists():
        oldest = min([*gate.starts, now.timestamp()])
        _look_again(gate.key, now + timedelta(seconds=oldest + window - now.timestamp()))


def _next_in_line(key: str, ordered: bool, most: int) -> list[UUID]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:
        # The first in order may be waiting to retry, and then nobody passes it.
        first = pending.order_by("due_at", "id").values_list("pk", "stage")[:1]
        return [pk for pk, stage in first if stage == "held"]
    held = pending.filter(stage="held").order_by("-priority", "next_attempt_at", "id")
    return list(held.values_list("pk", flat=True)[:most])


def _count_starts(gate: LimitKey, active: Active, now: float, window: int) -> None:
    """A job takes room in the window from being let through until a window after its start."""
    undecided = []
    for id in gate.admitted:
        claimed_at = active[id][1] if id in active else None
        if id not in active:
            gate.starts.append(now)
        elif claimed_at and claimed_at.timestamp() + START_WITHIN <= now:
            gate.starts.append(claimed_at.timestamp() + START_WITHIN)
        else:
            undecided.append(id)
    gate.admitted = undecided
    gate.starts = [start for start in gate.starts if start + window > now]


def _look_again(key: str, at: datetime) -> None:
    db.rows(Nudge).create(limit_key=key, limit_name=limits.name_of(key), at=at)
