"""Describes the indexes of waiting rows that a replica can keep bookmarks in."""

from dataclasses import dataclass

from django.db.models import Model

from ...models import AdmissionRequest, InboxItem, Job, LimitUser, Schedule


@dataclass(frozen=True, eq=False)
class WaitingIndex:
    """An index of the rows that match `where`, sorted by the `lane` columns and then by `time`."""

    model: type[Model]
    where: str
    lane: tuple[str, ...]
    time: str
    #: Whether the index sorts rows of the same time by their job's id.
    by_id: bool = False
    #: Whether a row may well stay while those behind it go, as a long job does among short ones.
    has_stragglers: bool = False

    @property
    def table(self) -> str:
        return self.model._meta.db_table


@dataclass(frozen=True, eq=False)
class Shelf:
    """Some indexes that one thread needs together, and so looks at in one statement."""

    indexes: tuple[WaitingIndex, ...]
    #: Whether to follow only the limit keys that are asked for, since there may be millions.
    on_demand: bool = False


_PENDING, _AT = "state = 'pending'", "next_attempt_at"

READY = WaitingIndex(
    Job, f"{_PENDING} AND stage = 'ready'", ("queue", "name", "priority"), _AT, True
)
#: Its lanes begin with the fair key, so that a look can trim only the keys that need it.
IN_TURN = WaitingIndex(
    Job, f"{_PENDING} AND stage = 'turn'", ("fair_key", "queue", "name", "priority"), _AT, True
)
LATER = WaitingIndex(Job, f"{_PENDING} AND stage = 'later'", ("queue", "priority"), _AT, True)
EXPIRING = WaitingIndex(
    Job, f"{_PENDING} AND expires_at IS NOT NULL", (), "expires_at", has_stragglers=True
)
PUBLISHED = WaitingIndex(Job, "state = 'published'", (), _AT)
AWAITED = WaitingIndex(Job, "awaited_at IS NOT NULL AND finished_at IS NOT NULL", (), "awaited_at")
_LIMITED = "limit_key IS NOT NULL"
HELD = WaitingIndex(
    Job, f"{_LIMITED} AND {_PENDING} AND stage = 'held'", ("limit_key", "priority"), _AT, True
)
#: The jobs that count against their limits.
IN_USE = WaitingIndex(
    Job,
    f"{_LIMITED} AND state IN ('pending', 'published', 'running') "
    "AND (state <> 'pending' OR stage IN ('ready', 'turn'))",
    ("limit_key", "state", "stage", "priority"),
    _AT,
    by_id=True,
    has_stragglers=True,
)
BLOCKED = WaitingIndex(
    Job,
    f"blocked_by IS NOT NULL AND {_PENDING} AND stage = 'held'",
    ("blocked_by", "priority"),
    "blocked_at",
    by_id=True,
)
USERS = WaitingIndex(LimitUser, "true", ("limit_key",), "at", has_stragglers=True)
ORDERED = WaitingIndex(Job, f"{_LIMITED} AND {_PENDING}", ("limit_key",), "due_at", True)
REQUESTS = WaitingIndex(AdmissionRequest, "true", ("limit_name",), "at")
NOTICES = WaitingIndex(InboxItem, "notice_at IS NOT NULL", (), "notice_at")
FIRING = WaitingIndex(Schedule, "fire_at IS NOT NULL", (), "fire_at")

FOR_CLAIMS = Shelf((READY,))
FOR_TURNS = Shelf((IN_TURN,))
FOR_HOUSEKEEPING = Shelf((LATER, EXPIRING, PUBLISHED, AWAITED, REQUESTS, NOTICES))
FOR_JOBS_IN_USE = Shelf((IN_USE,), on_demand=True)
#: By whether the limit is ordered: the jobs that wait for it.
FOR_WAITING_JOBS = {False: Shelf((HELD,), on_demand=True), True: Shelf((ORDERED,), on_demand=True)}
FOR_BLOCKED_JOBS = Shelf((BLOCKED,), on_demand=True)
FOR_USERS = Shelf((USERS,), on_demand=True)
FOR_RELAY = Shelf((PUBLISHED,))
FOR_SCHEDULES = Shelf((FIRING,))
