"""Makes jobs that a limit holds back claimable, as far as the limit allows.

Jobs that share a limit key, such as one tenant's, are let through while that key's `LimitKey` row
is locked. `rooms` counts what is in use, and `sharing` has the keys that several lines use. On
PostgreSQL, the statement that completes a job may also let the next one through; see
`engines.postgres.results`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from ...common.logs import logger
from ...declare import limits
from ...declare.limits import LimitSpec
from ...models import AdmissionRequest, Job, LimitKey
from .. import db, engines, faults, lines, requests, wakeups
from ..bookmarks import indexes, looks
from ..jobs import damage
from .catalog import Catalog
from .rooms import IDLE, SOON, Rooms, create_missing
from .sharing import Sharing

#: How many of a limit's keys (groups of jobs, such as tenants) are checked in one pass.
KEYS = 500
#: How many jobs of one limit are let through in one pass, shared evenly among its keys.
_JOBS = 5000
#: After an error, so many of the lines that wait for the same key are searched for damage.
_SUSPECTS = 50


class Checked(NamedTuple):
    """How many of a limit's keys a pass has checked, and how many jobs it has let through."""

    keys: int
    jobs: int = 0


def admit(
    now: datetime, catalog: Catalog, resting: Collection[str] = (), atomic: Collection[str] = ()
) -> dict[str, Checked]:
    """Make waiting jobs claimable, as far as their limits allow.

    It checks the limit keys that have a due `AdmissionRequest`, except under the limits named in
    `resting`. `atomic` has the names of the atomic jobs. Returns what it has done, by each
    limit's name.
    """
    known = catalog.by_name
    return {
        name: _admit_or_repair(keys, known[name], catalog, atomic, now)
        for name, keys in _requested(now, known.keys() - set(resting)).items()
    }


def _requested(now: datetime, names: Collection[str]) -> dict[str, list[str]]:
    due = db.rows(AdmissionRequest).filter(at__lte=now).values_list("limit_name", "limit_key")
    marks = looks.last_look(indexes.FOR_HOUSEKEEPING)
    asked = [] if marks else list(due.order_by("at")[:KEYS])
    if marks or len(asked) == KEYS:
        # There may be more requests. Read each limit's requests separately, so that a limit with
        # very many cannot crowd out the others.
        every = names if marks else db.distinct(db.rows(AdmissionRequest), "limit_name")
        asked = [
            request
            for name in every
            if name in names
            for request in due.filter(_requests_of(name)).order_by("at", "pk")[: 4 * KEYS]
        ]
    keys: dict[str, list[str]] = defaultdict(list)
    for name, key in dict.fromkeys(asked):
        if name in names and len(keys[name]) < KEYS:
            keys[name].append(key)
    return keys


def _requests_of(name: str) -> Q:
    return Q(looks.past_the_dead(indexes.REQUESTS, [name]), limit_name=name)


def _admit_or_repair(
    keys: list[str], limit: LimitSpec, catalog: Catalog, atomic: Collection[str], now: datetime
) -> Checked:
    db.retried(create_missing)(keys, catalog, now)
    parts: list[Checked] = []

    @db.retried
    def check(some: Sequence[str]) -> None:
        parts.append(_admit(some, limit, Rooms(catalog, atomic, now)))

    for key, error in faults.isolate(keys, check):
        if not faults.is_bad_row(error):
            raise error
        with looks.forgotten_on_error():
            _repair(key, limit, check, error, now)
        parts.append(Checked(1))
    return Checked(sum(each.keys for each in parts), sum(each.jobs for each in parts))


@db.transactional
def _repair(
    key: str,
    limit: LimitSpec,
    check: Callable[[Sequence[str]], None],
    error: Exception,
    now: datetime,
) -> None:
    """Recover from an error in letting one limit key's jobs through.

    If a job's row is damaged, mark that job dead. If none is and the error recurs, reset the key's
    `LimitKey` row.
    """
    held = db.rows(Job).filter(state="pending", stage="held")

    def rehearse(ids: Sequence[UUID]) -> None:
        with db.rehearsal():
            lines.heads(db.rows(Job).filter(pk__in=ids), len(ids))
            engines.PORTABLE.make_ready(ids)

    suspects, keys = lines.lock_first(key, limit.ordered, db.BATCH), {key}
    for keys_json in held.filter(pk__in=suspects[:1]).values_list("limit_keys_json", flat=True):
        keys.update(limits.Filing(key, keys_json).keys)
    with faults.suppress_unless_outage(), db.savepoint_if_needed():
        keys.update(db.rows(LimitKey).values_list("needs", flat=True).get(pk=key) or ())
    for each in keys:
        for line in {*lines.blocked(each).values_list("limit_key", flat=True)[:_SUSPECTS]} - {key}:
            suspects += lines.lock_first(line, False, db.BATCH)
    damaged = [each for some in db.slices(suspects) for each in faults.isolate(some, rehearse)]
    ends = [
        damage.set_aside(held, id, "admitted by its limit", why, partial(rehearse, [id]))
        for id, why in damaged
    ]
    if not damaged:
        if not faults.isolate([key], check):
            return  # Nothing is damaged: a second try has worked.
        logger.error("A key of limit %s is reset: %s", limit.name, faults.summary(error))
        for each in keys:
            _reset(each, now)
    if "dead" not in ends:
        # No damaged job was marked dead, so the error may recur. Wait a second before checking this
        # key again.
        _consume_requests([key], limit.name, now)
        _look_again({key: 1}, now, consumed=[key])


def _reset(key: str, now: datetime) -> None:
    row = db.rows(LimitKey).filter(pk=key)
    for policy, resized in db.lock_available(row).values_list("policy", "resized"):
        # The lost start times may have used up the rate, so assume that they did.
        rate = LimitSpec.from_policy(key, resized or policy).rate
        starts = [now.timestamp()] * rate.starts if rate else []
        row.update(admitted=[], starts=starts, idle_at=now + IDLE)


@looks.forgotten_on_error()
@db.write()
def _admit(keys: Sequence[str], limit: LimitSpec, rooms: Rooms) -> Checked:
    """Let waiting jobs through under those of these limit keys that it can lock."""
    rooms.lock(keys)
    if not (locked := [*rooms]):
        return Checked(0)
    # Delete the requests before reading the jobs and the sizes. If one changes too late for us to
    # see it, the request made with that change then survives, and the key is checked again.
    _consume_requests(locked, limit.name, rooms.now)
    shared = {key for key in locked if limits.is_track(key) or rooms[key].row.sharing}
    alone = [key for key in locked if key not in shared]
    again = _admit_alone(alone, limit, rooms) if alone else {}
    if limit.ordered:  # A first job that has stayed may need room under other keys too.
        shared |= {key for key in again if rooms[key].left > 0}
    if shared:
        again = {key: again[key] for key in again.keys() - shared}
        again |= Sharing(rooms, _JOBS).admit(shared)
    if rooms.let_through:
        wakeups.announce(only_ready=True)
    _look_again(again, rooms.now, consumed=locked)
    rooms.save()
    return Checked(len(locked), rooms.let_through)


def _admit_alone(keys: Sequence[str], limit: LimitSpec, rooms: Rooms) -> dict[str, float]:
    """Let jobs through under keys that only their own lines use. Returns when to check again."""
    rooms.measure()
    most = min(db.BATCH, _JOBS // len(keys))
    wanted = {key: int(min(most, rooms[key].left)) for key in keys}
    free = {key: room for key, room in wanted.items() if room > 0}
    admitted = engines.current().admit(free, ordered=limit.ordered) if free else {}
    # A job that ends requests a new check of its limit key. So request one here only if this pass
    # may have left out jobs that the limit allows, or if a rate will allow more as time passes.
    again = {}
    for key in keys:
        rooms[key].admitted += admitted.get(key, ())
        rooms.let_through += (count := len(rooms[key].admitted))
        if count == most or count < wanted[key]:
            again[key] = SOON
        elif (seconds := rooms[key].seconds_until_room()) is not None:
            again[key] = seconds
    return {key: again[key] for key in engines.current().holding(again, ordered=limit.ordered)}


def _consume_requests(keys: Collection[str], name: str, asked_by: datetime) -> None:
    own = _requests(keys, name)
    if looks.are_in_use():
        own = own.filter(at__lte=asked_by)
    # Delete by id. On MySQL, a DELETE by `limit_key` would wait for any transaction that has
    # inserted a request for that key and not yet committed.
    ids = list(own.values_list("pk", flat=True))
    for some in db.slices(ids):
        db.rows(AdmissionRequest).filter(pk__in=some).delete()


def _requests(keys: Collection[str], name: str) -> QuerySet[AdmissionRequest]:
    """Find the requests of these keys, which are all of the limit `name`."""
    if not looks.are_in_use():
        return db.rows(AdmissionRequest).filter(limit_key__in=keys)
    # The index by key has no bookmarks, so go by their times.
    every = db.rows(AdmissionRequest).filter(_requests_of(name))
    return every.alias(key=db.unindexed("limit_key")).filter(key__in=keys)


def _look_again(seconds: Mapping[str, float], now: datetime, consumed: Collection[str]) -> None:
    """Request later checks, except for a key that has a request in time."""
    times = {key: now + timedelta(seconds=wait) for key, wait in seconds.items()}
    # By bookmarks, even the keys whose requests were consumed keep those for later.
    have_none, doubtful = set() if looks.are_in_use() else set(consumed), defaultdict(list)
    for key in (key for key, wait in seconds.items() if wait and key not in have_none):
        doubtful[limits.name_of(key)].append(key)
    in_time = {
        key
        for name, keys in doubtful.items()
        for some in db.slices(keys)
        for key, at in _requests(some, name).filter(at__gt=now).values_list("limit_key", "at")
        if at <= times[key] + timedelta(milliseconds=1)
    }
    requests.admission_at({key: at for key, at in times.items() if key not in in_time})
