"""Writes schedules' definitions to their rows, whether from the code or created at run time."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from django.db.models import Q

from ...common.logs import logger
from ...declare.definition import CALENDAR_FIELDS, Definition
from ...declare.jobspec import JobSpec
from ...declare.schedulespec import ScheduleSpec
from ...models import Replica, Run, Schedule
from ...models.schedules import CALENDAR, IN_CODE, STORED
from ...triggers import dialect
from ...triggers.bounds import END
from ...triggers.timing import Skip
from .. import db, encrypting
from . import cursors, predecessors, runs


class _Deploy:
    """Compares the schedules that the live replicas declare with those in the table."""

    def __init__(self) -> None:
        live = db.rows(Replica).filter(expires_at__gt=db.now()).order_by("id")
        #: For each live replica, oldest first: the hash of each schedule's definition, by name.
        self._declared: list[dict[str, str]] = [
            serves.get("schedules", {}) for serves in live.values_list("serves", flat=True)
        ]
        self._holding = dict(ChainMap(*reversed(self._declared)))
        coded = db.rows(Schedule).filter(IN_CODE)
        columns = ("name", "fingerprint", "aliases", "next_at", *CALENDAR_FIELDS)
        self.rows: dict[str, Any] = {
            row.name: row for row in coded.values_list(*columns, named=True)
        }
        self._renamed = [row for row in self.rows.values() if row.aliases]

    def holds(self, spec: ScheduleSpec) -> bool:
        """Whether this definition of the schedule is the one that belongs in the table.

        It is if, for its name and for each alias, the newest live replica that declares that name
        has the same definition.
        """
        return all(self._holding.get(name) == spec.fingerprint for name in spec.names)

    def written(self, spec: ScheduleSpec) -> bool:
        return spec.name in self.rows and self.rows[spec.name].fingerprint == spec.fingerprint

    def outdated(self, spec: ScheduleSpec) -> bool:
        if not self.written(spec) or self.rows_of(spec) != {spec.name}:
            return True
        row = self.rows[spec.name]
        # After a rollback, release 1.1 has written its fingerprint and left these as they were.
        if any(getattr(row, each) != getattr(spec.definition, each) for each in CALENDAR_FIELDS):
            return True
        return not set(spec.aliases) <= set(row.aliases)

    def rows_of(self, spec: ScheduleSpec) -> set[str]:
        """Return the names of this schedule's rows, including one that newer code has renamed.

        If the renamed row were missed, a second row would be made and each instant would fire
        twice.
        """
        renamed = (row.name for row in self._renamed if spec.name in row.aliases)
        own = self.rows.keys() & spec.names
        return own or {name for name in renamed if not self._apart(name, spec.name)}

    def _apart(self, name: str, alias: str) -> bool:
        """Whether a live replica declares the schedule `name` without `alias` as a former name.

        If so, `alias` is free to be the name of a separate schedule.
        """
        return any(name in each and each.get(alias) != each[name] for each in self._declared)


def sync(specs: Sequence[ScheduleSpec], since: datetime | None) -> dict[str, datetime]:
    """Write each schedule to the table, unless a newer replica defines it differently.

    Returns `next_at` by name, for those of `specs` whose definition is now the stored one.
    """
    deploy = _Deploy()
    changed = [spec for spec in specs if deploy.holds(spec) and deploy.outdated(spec)]
    for some in db.slices(changed, 200):
        _write(some, since)
    deploy = _Deploy() if changed else deploy
    return {spec.name: deploy.rows[spec.name].next_at for spec in specs if deploy.written(spec)}


@db.transactional
def _write(specs: Sequence[ScheduleSpec], since: datetime | None) -> None:
    now, deploy = db.now(), _Deploy()
    wanted = [name for spec in specs for name in (spec.name, *deploy.rows_of(spec))]
    rows = {row.name: row for row in db.lock_available(db.rows(Schedule).filter(name__in=wanted))}
    # Look again under the locks: a newer replica may have started and written meanwhile.
    deploy, fresh = _Deploy(), {}
    for spec in specs:
        names = deploy.rows_of(spec) | (rows.keys() & {spec.name})
        if not deploy.holds(spec) or names - rows.keys():
            continue
        # A run under the old name holds that name's lease. Rename later, or runs could overlap.
        if runs.active().filter(name__in=names - {spec.name}).exists():
            continue
        if found := [rows.pop(name) for name in names]:
            if any(each.stored for each in found):
                logger.warning("Schedule %s was stored, and is now the code's", spec.name)
            row = _merged(found, spec.name)
            known_as = {*names, *spec.aliases, *(name for each in found for name in each.aliases)}
            row.aliases = sorted(known_as - {spec.name})
            _redefine(row, _as_stored(spec), spec.fingerprint, now)
        else:
            fresh[spec.names] = row = _new(
                spec.name, _as_stored(spec), spec.fingerprint, since or now
            )
            row.aliases = sorted(spec.aliases)
            row.paused = bool(spec.job and spec.job.handler.adapter.starts_paused(spec.name))
    _insert(fresh)


def _as_stored(spec: ScheduleSpec) -> Definition:
    return encrypting.schedule(spec.definition, bool(spec.job and spec.job.encrypted))


def create(spec: ScheduleSpec) -> None:
    """Create the row for a schedule that is declared in the code, unless it has one.

    This is for callers that need the row before any replica has started and written it.
    """
    _insert({spec.names: _new(spec.name, _as_stored(spec), spec.fingerprint, db.now())})


def _insert(rows: Mapping[tuple[str, ...], Schedule]) -> None:
    """Insert new rows, each given by all its names, unless they exist.

    A schedule that has been deleted and comes back goes on from its history: it waits for what it
    had left unfinished, and fires no instant that is on record.
    """
    by_name = {name: row for names, row in rows.items() for name in names}
    if on_record := predecessors.latest_instants(by_name):
        predecessors.take_up_unfinished(by_name)
    for name, latest in on_record.items():
        if latest and (row := by_name[name]).next_at <= latest:
            row.next_at = row.definition.timing(row.name).after(latest)
            _aim(row)
    db.rows(Schedule).bulk_create(rows.values(), ignore_conflicts=True)


def _merged(rows: list[Schedule], name: str) -> Schedule:
    """Merge a renamed schedule's rows into one, keeping the latest `next_at` and all their runs."""
    kept = max(rows, key=lambda row: row.next_at)
    if old := [row.name for row in rows if row.name != name]:
        db.rows(Schedule).filter(pk__in=[row.pk for row in rows if row is not kept]).delete()
        db.rows(Run).filter(name__in=old).update(name=name)
        kept.name, kept.paused = name, any(row.paused for row in rows)
        if len(rows) > 1:
            predecessors.take_up_unfinished({name: kept})
    return kept


def _new(
    name: str,
    definition: Definition,
    fingerprint: str,
    now: datetime,
    first: datetime | None = None,
) -> Schedule:
    row = Schedule(name=name, fingerprint=fingerprint, **asdict(definition))
    row.next_at = first or definition.timing(name).first(now)
    _aim(row)
    return row


def _aim(row: Schedule) -> None:
    row.fire_at = row.next_at + row.definition.timing(row.name).offset if row.enabled else None


def _wind_up(row: Schedule, new: Definition | None, now: datetime) -> None:
    """Account for the due instants of a definition that is being replaced or, for None, removed."""
    goes_on = new is not None and new.enabled
    catches_up = goes_on and new and _keeps_late(row.definition) and _keeps_late(new)
    skip_as = "paused" if row.paused else "" if catches_up else "missed"
    cursors.account(row, now, skip_as, changed=True)
    # An end that is moved into the past also ends what was owed for the time after it.
    kept = [at for at in row.owed_instants if goes_on and new and at <= (new.ends_at or END)]
    gone = sorted({*row.owed_instants} - {*kept})
    dropped = [Skip("missed", at, at, 1, "redefined") for at in gone]
    runs.record([runs.skipped(row.name, skip, None, now) for skip in dropped])
    row.owed_instants = kept


def _keeps_late(definition: Definition) -> bool:
    return definition.catch_up != "none" or (definition.overlap == "wait" and not definition.every)


def _keeps_cursor(row: Schedule, new: Definition, now: datetime) -> bool:
    """Whether the new definition agrees with the old on the next instant and on all that are due.

    So moving the end loses no due instant, and keeps an interval's cadence.
    """
    if row.error or not new.same_pattern(row.definition):
        return False
    if new.starts_at != row.starts_at:
        if new.every and new.starts_at and new.starts_at > now:
            return False
        has_started = (row.starts_at or now) <= now
        if not (has_started and (new.starts_at or row.next_at) <= row.next_at < END):
            return False
    if new.ends_at == row.ends_at:
        return True
    sooner = min(filter(None, (row.ends_at, new.ends_at)))
    endless = replace(new, ends_at=None).timing(row.name)
    return bool(row.next_at <= sooner and endless.after(sooner) > now)


def _new_cursor(row: Schedule, new: Definition, now: datetime) -> datetime:
    timing = new.timing(row.name)
    history = db.rows(Run).filter(name=row.name, manual=False).order_by("-scheduled_for")
    recorded = history.values_list("scheduled_for", "through").first() or ()
    latest = max([*filter(None, recorded), *row.owed_instants], default=None)
    # Start after what is recorded or owed, so that nothing fires twice if the clock went back.
    if latest and latest >= now:
        return timing.after(latest)
    # An interval whose end is moved keeps its cadence, unless its next run would have passed.
    if latest and new.every and new.same_pattern(row.definition) and timing.after(latest) > now:
        return timing.after(latest)
    return timing.first(now)


def _redefine(row: Schedule, definition: Definition, fingerprint: str, now: datetime) -> None:
    if not _keeps_cursor(row, definition, now):
        _wind_up(row, definition, now)
        row.next_at = _new_cursor(row, definition, now)
    has_line = row.owed and (row.keeps_owed or row.overlap == "wait")
    is_allowed = definition.overlap == "allow" and not definition.every
    row.keeps_owed = bool(has_line and is_allowed) or None
    for field, value in asdict(definition).items():
        setattr(row, field, value)
    row.fingerprint, row.error, was = fingerprint, "", row.fire_at
    _aim(row)
    if (row.run_requested or (row.owed and not row.paused)) and row.fire_at:
        row.fire_at = min(now, was or now)
    elif row.fire_at and was:
        # The jitter delay depends on the schedule's name and `jitter`, so changing either can move
        # `fire_at` earlier. Do not let that move it into the past, or further into it.
        row.fire_at = max(row.fire_at, min(was, now))
    row.save(using=db.alias())


def stored_name(job_name: str, key: str) -> str:
    return f"{job_name}:{key}"


def _stored(job_names: Collection[str], key: str) -> Q:
    names = [stored_name(each, key) for each in job_names]
    return Q(name__in=names, job_name__in=job_names, fingerprint__in=STORED)


def _stored_fingerprint(of: Definition) -> str:
    return "" if all(getattr(of, each) is None for each in CALENDAR_FIELDS) else CALENDAR


@db.transactional
def store(
    job: JobSpec, key: str, definition: Definition, first: datetime | None = None
) -> Schedule:
    """Create or update a schedule that is defined at run time, and not in the code.

    `first` sets the first instant of a new schedule, for one imported from another scheduler.
    """
    job_names, name = job.names, stored_name(job.name, key)
    existing = db.rows(Schedule).filter(_stored(job_names, key)).select_for_update()
    # The time is read under the lock, since the schedule may fire while we wait for that.
    found, now, fingerprint = list(existing), db.now(), _stored_fingerprint(definition)
    if definition.cron and all(row.cron != definition.cron for row in found):
        dialect.parse_new(definition.cron)
    stored = found[0].payload_json if found else ""
    definition = encrypting.schedule(definition, job.encrypted, stored)
    if not found:
        names = tuple(stored_name(each, key) for each in job_names)
        # Of two callers that create it at once, the second waits here and then updates it.
        _insert({names: _new(name, definition, fingerprint, now, first)})
        if not (found := list(existing.all())):
            raise ValueError(f"{name} is taken, by the code or by another job; choose another")
    row = _merged(found, name)
    if row.definition != definition or row.error or len(job_names) > 1:
        _redefine(row, definition, fingerprint, now)
    return row


@db.transactional
def remove(job_names: Collection[str], key: str) -> bool:
    """Delete a stored schedule, and record the instants that were due. False if there was none."""
    found = list(db.rows(Schedule).filter(_stored(job_names, key)).select_for_update())
    for row in found:
        _wind_up(row, None, db.now())
        row.delete()
    return bool(found)
