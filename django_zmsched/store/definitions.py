"""Writes definitions into schedules' rows: those of the code, and stored ones."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import datetime

from django.db.models import Q

from ..models import Replica, Run, Schedule
from ..schedulespec import Definition, ScheduleSpec
from . import db, runs, schedules


def _holding() -> dict[str, str]:
    """By name or alias, the fingerprint of the live replica that started last."""
    holding: dict[str, str] = {}
    live = db.rows(Replica).filter(expires_at__gt=db.now()).order_by("id")
    for serves in live.values_list("serves", flat=True):
        holding |= serves.get("schedules", {})
    return holding


def sync(specs: Sequence[ScheduleSpec], since: datetime | None) -> dict[str, datetime]:
    """Write those definitions that hold. Returns the next instant of each that is now in force."""
    holding = _holding()
    ours = [spec for spec in specs if holding.get(spec.name) == spec.fingerprint]
    rows = _coded()
    changed = [
        spec
        for spec in ours
        if rows.get(spec.name, [None])[0] != spec.fingerprint or rows.keys() & spec.aliases
    ]
    for start in range(0, len(changed), 200):
        _write(changed[start : start + 200], since)
    rows = _coded() if changed else rows
    return {
        spec.name: rows[spec.name][1]
        for spec in specs
        if rows.get(spec.name, [None])[0] == spec.fingerprint
    }


def _coded() -> dict[str, tuple[str, datetime]]:
    coded = db.rows(Schedule).filter(fingerprint__gt="")
    return {row[0]: row[1:] for row in coded.values_list("name", "fingerprint", "next_at")}


@db.transactional
def _write(specs: Sequence[ScheduleSpec], since: datetime | None) -> None:
    now = db.now()
    named = db.rows(Schedule).filter(name__in=[n for s in specs for n in (s.name, *s.aliases)])
    rows = {row.name: row for row in db.unlocked(named)}
    locked_elsewhere = set(named.values_list("name", flat=True)) - rows.keys()
    # Asked again under the locks: a newer replica may have started, and written, since.
    holding = _holding()
    fresh = []
    for spec in specs:
        names = {spec.name, *spec.aliases}
        if holding.get(spec.name) != spec.fingerprint or names & locked_elsewhere:
            continue
        # A run under an old name holds the lease of that name; wait for it, or the two overlap.
        if spec.aliases and runs.active().filter(name__in=spec.aliases).exists():
            continue
        if found := [rows[name] for name in names if name in rows]:
            _redefine(_merged(found, spec.name), spec.definition, spec.fingerprint, now)
        else:
            fresh.append(_new(spec.name, spec.definition, spec.fingerprint, since or now))
    db.rows(Schedule).bulk_create(fresh, ignore_conflicts=True)


def _merged(rows: list[Schedule], name: str) -> Schedule:
    """One row under `name`, with the cursor that is furthest on and all the history."""
    kept = max(rows, key=lambda row: row.next_at)
    if old := [row.name for row in rows if row.name != name]:
        db.rows(Schedule).filter(pk__in=[row.pk for row in rows if row is not kept]).delete()
        db.rows(Run).filter(name__in=old).update(name=name)
        kept.name, kept.paused = name, any(row.paused for row in rows)
    return kept


def _new(name: str, definition: Definition, fingerprint: str, now: datetime) -> Schedule:
    row = Schedule(name=name, fingerprint=fingerprint, **asdict(definition))
    row.next_at = definition.timing(name).after(now)
    _aim(row)
    return row


def _aim(row: Schedule) -> None:
    row.fire_at = row.next_at + row.definition.timing(row.name).offset if row.enabled else None


def _redefine(row: Schedule, definition: Definition, fingerprint: str, now: datetime) -> None:
    if row.error or not definition.same_instants(row.definition):
        schedules.pass_over(row, "paused" if row.paused else "missed", now)
        # The cursor never goes back, even if the database's clock does.
        history = db.rows(Run).filter(name=row.name, manual=False).order_by("-scheduled_for")
        latest = history.values_list("scheduled_for", "through").first() or ()
        row.next_at = definition.timing(row.name).after(max([now, *filter(None, latest)]))
    for field, value in asdict(definition).items():
        setattr(row, field, value)
    row.fingerprint, row.error = fingerprint, ""
    _aim(row)
    if row.run_requested and row.fire_at:
        row.fire_at = now
    row.save(using=db.alias())


def stored_name(job_name: str, key: str) -> str:
    return f"{job_name}:{key}"


def _stored(job_names: Collection[str], key: str) -> Q:
    return Q(name__in=[stored_name(each, key) for each in job_names], fingerprint="")


@db.transactional
def store(job_names: Sequence[str], key: str, definition: Definition) -> Schedule:
    """Create or update a stored schedule. The job's present name is the first of `job_names`."""
    name, now = stored_name(job_names[0], key), db.now()
    existing = db.rows(Schedule).filter(_stored(job_names, key)).select_for_update()
    if not (found := list(existing)):
        # Of two callers that create it at once, the second waits here and then updates it.
        db.rows(Schedule).bulk_create([_new(name, definition, "", now)], ignore_conflicts=True)
        if not (found := list(existing.all())):
            raise ValueError(f"{name} is the name of a schedule in the code; choose another")
    row = _merged(found, name)
    if row.definition != definition or row.error or len(job_names) > 1:
        _redefine(row, definition, "", now)
    return row


@db.transactional
def remove(job_names: Collection[str], key: str) -> bool:
    return bool(db.rows(Schedule).filter(_stored(job_names, key)).delete()[0])
