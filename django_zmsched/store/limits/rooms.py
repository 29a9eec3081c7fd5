"""Locks limit keys, and works out how many more jobs each has room for.

How much of a limit is in use is counted from the jobs' own rows, so no counter can drift. The jobs
of other lines than the key's own are found through its `LimitUser` rows.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ...declare import limits
from ...declare.limits import Filing, LimitSpec
from ...models import Job, LimitKey, LimitUser
from .. import db, engines, requests
from . import rates, sizes
from .catalog import Catalog

IDLE = timedelta(hours=1)
#: The seconds after which a key is checked again, if a lock or a pass's size left jobs behind.
SOON = 0.1
#: How many `LimitUser` rows a key keeps for lines that have no job in use, as they may soon again.
_SPARE_USERS = 8
#: A key that could not pass room on is not written again for so long, only to say that it can.
_SETTLED = timedelta(seconds=5)
_SAVED = ("policy", "resized", "sharing", "needs", "passes_on")


@dataclass
class Room:
    """A locked limit key, or a track, which is a line with no size of its own."""

    row: LimitKey
    #: The limit as the code has it, or None if only other replicas' code does.
    declared: LimitSpec | None
    limit: LimitSpec = field(init=False)
    active: dict[str, datetime | None] = field(default_factory=dict)
    window: rates.Window | None = None
    #: The hex ids of the jobs that this pass has let through.
    admitted: list[str] = field(default_factory=list)
    #: The lines whose jobs count against the key, and those that wait for it.
    lines: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)
    knows_who_waits: bool = False
    #: The ids of the key's `LimitUser` rows, by their lines.
    users: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.limit = self.declared or self.row.applied
        self.stored = {column: getattr(self.row, column) for column in _SAVED}

    @property
    def left(self) -> float:
        """How many more jobs may be let through."""
        at_a_time = (self.limit.at_a_time or math.inf) - len(self.active)
        return min(at_a_time, self.window.room if self.window else math.inf) - len(self.admitted)

    @property
    def is_resized(self) -> bool:
        """Whether the key's size is another than at its last check."""
        return bool(self.limit.policy != (self.stored["resized"] or self.stored["policy"]))

    def seconds_until_room(self) -> float | None:
        """Return how long until the rate allows a further job, or None if it does now."""
        is_used_up = self.window and len(self.admitted) >= self.window.room
        return self.window.seconds_until_room() if self.window and is_used_up else None


class Rooms(dict[str, Room]):
    """The keys that one transaction has locked."""

    def __init__(self, catalog: Catalog, atomic: Collection[str], now: datetime) -> None:
        self.catalog, self.now = catalog, now
        # On SQLite an atomic job needs the only write lock to run, and we are holding it. So any
        # atomic job that has been claimed is treated as not yet started.
        self._unstarted = atomic if db.vendor().has_one_writer else ()
        self._unmeasured: list[str] = []
        self.let_through = 0

    def lock(self, keys: Iterable[str]) -> None:
        """Add those of the keys that nobody else has locked."""
        for some in db.slices(sorted(set(keys) - self.keys())):
            for row in db.lock_available(db.rows(LimitKey).filter(pk__in=some)):
                self[row.key] = Room(row, self.catalog.by_name.get(limits.name_of(row.key)))
                self._unmeasured.append(row.key)

    def measure(self) -> None:
        """Find the size and the use of the keys that were locked since the last call."""
        real = {key: self[key] for key in self._unmeasured if not limits.is_track(key)}
        self._unmeasured = []
        own_sizes, lines = sizes.of(real), set(real)
        for some in db.slices([key for key, room in real.items() if room.row.sharing]):
            for pk, key, line in engines.current().users(some):
                real[key].users[line] = pk
                lines.add(line)
        for some in db.slices(sorted(lines)):
            for line, id, name, started_at, keys_json in engines.current().in_use(some):
                for key in Filing(line, keys_json).keys if keys_json else (line,):
                    if room := real.get(key):
                        room.active[id.hex] = None if name in self._unstarted else started_at
                        room.lines.add(line)
        for key, size in own_sizes.items():
            if declared := real[key].declared:
                real[key].limit = sizes.apply(declared, size)
        # A job that is no longer in use has started by the time that we read after it.
        if any(room.limit.rate for room in real.values()):
            self.now = db.now()
        for room in real.values():
            if rate := room.limit.rate:
                room.window = rates.Window(room.row, rate, room.active, self.now.timestamp())

    def save(self) -> None:
        changed = [room.row for room in self.values() if self._update(room)]
        # A limit may have just become ordered. A waiting workflow could then block its own
        # children under the same key, so check for deadlocks.
        keys = [key for key, room in self.items() if room.limit.ordered and room.is_resized]
        if keys:
            waiting = db.rows(Job).filter(limit_key__in=keys, state="pending")
            ids = waiting.exclude(waits_for=None).values_list("pk", flat=True)
            requests.deadlock_check(ids, self.now)
        db.update_each(changed, [*_SAVED, "admitted", "idle_at"])
        windows = (room for room in self.values() if room.window and room.window.rewrites_starts)
        db.update_each([room.row for room in windows], ["starts"])
        at = db.stored_instant(self.now)
        new = ((key, room.lines - room.users.keys() - {key}) for key, room in self.items())
        users = [(key, line, at) for key, lines in new for line in lines]
        db.insert_values(LimitUser, "limit_key, line, at", users)
        for some in db.slices([*self._idle_users()]):
            db.rows(LimitUser).filter(pk__in=some).delete()

    def _idle_users(self) -> Iterator[int]:
        for room in self.values():
            if len(idle := room.users.keys() - room.lines) > _SPARE_USERS:
                yield from map(room.users.__getitem__, idle)

    def _update(self, room: Room) -> bool:
        """Change the key's row in memory, and return whether it has to be saved."""
        row, limit, now = room.row, room.limit, self.now
        is_within = len(room.active) <= (limit.at_a_time or math.inf)
        if room.declared:
            row.resized = None if limit.policy == room.declared.policy else limit.policy
            # A key that has more jobs in use than a lowered limit allows keeps its old policy for
            # now. A job that ends then comes back here, instead of passing its room on.
            if is_within or limit.rate:
                row.policy = room.declared.policy
        if row.sharing or row.resized or row.passes_on is not None:
            is_contested = room.waiting and len(room.waiting | room.lines) > 1
            is_joint = limit.ordered and row.sharing
            may_pass_on = is_within and not (limit.rate or is_contested or is_joint)
            # Under an old snapshot, each write of the row slows every later read of it.
            has_settled = row.passes_on is not False or row.idle_at < now + IDLE - _SETTLED
            is_sure = room.knows_who_waits or not row.sharing or limits.is_track(row.key)
            row.passes_on = bool(may_pass_on and (row.passes_on or (is_sure and has_settled)))
        is_same = all(getattr(row, column) == value for column, value in room.stored.items())
        if is_same and not (limit.rate or row.admitted or row.idle_at < now + IDLE / 2):
            return False
        row.admitted = [*row.admitted, *room.admitted] if limit.rate else []
        row.idle_at = now + IDLE + timedelta(seconds=limit.rate.seconds if limit.rate else 0)
        return True


def create_missing(keys: Iterable[str], catalog: Catalog, now: datetime) -> None:
    """Make a `LimitKey` row for each of these keys that has none, if the code has its limit."""
    for some in db.slices(sorted(set(keys))):
        present = set(db.rows(LimitKey).filter(pk__in=some).values_list("pk", flat=True))
        missing = [
            LimitKey(
                key=key, policy=limit.policy, shape=catalog.shapes[limit.name], idle_at=now + IDLE
            )
            for key in some
            if key not in present and (limit := catalog.by_name.get(limits.name_of(key)))
        ]
        db.rows(LimitKey).bulk_create(missing, ignore_conflicts=True)
