"""Moves django-celery-beat's rows into stored schedules and dated jobs."""

import json
import shlex
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import schedules
from django.apps import apps
from django.conf import settings
from django.db import router, transaction
from django.utils import timezone

from ...declare import registry, schedulespec
from ...declare.definition import Definition
from ...declare.jobspec import JobSpec
from ...declare.prepared import prepare
from ...declare.schedulespec import ScheduleSpec
from ...models import Run, Schedule
from ...store import db
from ...store.jobs import inserts
from ...store.schedules import cursors, definitions
from . import beat, disabled_rows, messages, options
from .adoption import Adoption, adoptions
from .tasks import CeleryAdapter


class Move(NamedTuple):
    name: str
    #: What became of the row. These outcomes mean that it has moved:
    #: - "schedule" or "job": it became a stored schedule, or a job with a due date.
    #: - "covered": it is not needed, since its schedule is declared in code.
    #: - "paused": as for "covered", but the row was disabled, so that schedule is now paused.
    #: These mean that it has not:
    #: - "left": there was nothing to move, for example because the row is disabled or expired.
    #: - "stuck": an error prevented the move.
    #: - "firing": the row is disabled, but its schedule in code has fired since, and stays on.
    outcome: str
    text: str

    @property
    def has_moved(self) -> bool:
        return self.outcome not in ("left", "stuck", "firing")


def move_all(*, dry_run: bool) -> Iterator[Move]:
    if not apps.is_installed("django_celery_beat"):
        raise ValueError("django_celery_beat is not in INSTALLED_APPS, so there is nothing to read")
    found = registry.load(None)
    if not adoptions:
        raise ValueError("no Celery app is adopted; call adopt(app) where the app is made")
    model = disabled_rows.model()
    if router.db_for_write(model) != db.alias():
        raise ValueError("django-celery-beat's rows are in another database than the jobs")
    adoption = list(adoptions.values())[-1]
    in_code = beat.entries(adoption, []) if adoption.beat else {}
    rows = model.objects.using(db.alias())
    for pk, name in list(rows.order_by("name").values_list("pk", "name")):
        try:
            # Lock the row, so that a concurrent `import-beat` waits and then finds it disabled.
            with db.write():
                [row] = rows.filter(pk=pk).select_for_update()
                if name in in_code:  # Beat has copied this row from `beat_schedule`.
                    move = _hand_over(row, found.schedules[beat.shown_name(name, in_code[name])])
                else:
                    move = _Row(row, adoption, found.jobs.get(row.task)).move()
                if move.has_moved:
                    rows.filter(pk=pk).update(enabled=False, description=row.description)
                    disabled_rows.model("PeriodicTasks").update_changed()
                transaction.set_rollback(dry_run, using=db.alias())
        except (ValueError, TypeError, schedules.ParseException) as error:
            move = Move(name, "stuck", str(error))
        yield move


def _hand_over(row: Any, spec: ScheduleSpec) -> Move:
    """Let the schedule declared in code replace this row, and pause it if the row is disabled."""
    if disabled_rows.MARK in row.description:
        return Move(row.name, "left", "its schedule in the code has taken over")
    row.description = f"{row.description}\n{disabled_rows.MARK}".lstrip()
    if row.enabled:
        return Move(row.name, "covered", "it needs no row")
    definitions.create(spec)
    fired = db.rows(Run).filter(name=spec.name, outcome="enqueued", manual=False)
    is_on = db.rows(Schedule).filter(name=spec.name, paused=False).exists()
    if is_on and fired.filter(scheduled_for__gt=row.date_changed).exists():
        # The schedule has fired since the row was disabled. In release 1.1, `import-beat` itself
        # disabled such rows, so nobody may have meant to stop this schedule. Do not pause it.
        remedy = f"if that is wrong, run: manage.py zmsched pause {shlex.quote(spec.name)}"
        text = f"it is disabled, but its schedule has fired since; {remedy}"
        return Move(row.name, "firing", text)
    cursors.set_paused(spec.name, True)
    return Move(row.name, "paused", "it is disabled, so its schedule in the code is paused")


class _Row:
    def __init__(self, row: Any, adoption: Adoption, spec: JobSpec | None) -> None:
        self._row, self._app, self._spec, self._now = row, adoption.app, spec, db.now()

    def move(self) -> Move:
        row, spec = self._row, self._spec
        if not row.enabled:
            return Move(row.name, "left", "it is disabled")
        if row.name == beat.CLEANUP:
            return Move(row.name, "covered", "it needs no row")
        if row.expires and row.expires <= self._now:
            return Move(row.name, "left", f"it expired at {_shown(row.expires)}")
        if row.one_off and row.total_run_count:
            return Move(row.name, "left", "it has had its one run")
        if spec is None:
            raise ValueError(f"{row.task!r} is neither an adopted task nor a job")
        payload, expires = self._payload(spec), row.expires or row.expire_seconds or None
        if row.clocked:
            first = max(filter(None, [row.clocked.clocked_time, row.start_time]))
        else:
            given = {**self._timing(), "payload": payload, "expires": row.expire_seconds or None}
            if not isinstance(spec.handler.adapter, CeleryAdapter):
                given["ends_at"] = row.expires  # A task's message carries that date itself.
            definition = schedulespec.stored(spec, given)
            first = self._first_instant(definition)
            if definition.ends_at and first > definition.ends_at:
                return Move(row.name, "left", f"it ends at {_shown(row.expires)}, before it is due")
        if row.clocked or row.one_off:
            dated = {"due_at": first} | ({"expires": options.expiry(expires)} if expires else {})
            inserts.insert(inserts.unattended(prepare(spec.name, spec, payload, dated)))
            return Move(row.name, "job", f"{spec.name} at {_shown(first)}")
        stored = definitions.store(spec, row.name, definition, first=first)
        text = f"{spec.name}, {definition.timing(stored.name)}, first at {_shown(first)}"
        has_expiry = row.expires and not definition.ends_at
        ends = f"; its jobs expire from {_shown(row.expires)} on" if has_expiry else ""
        return Move(row.name, "schedule", text + ends)

    def _payload(self, spec: JobSpec) -> dict[str, Any]:
        row = self._row
        args, kwargs = self._json("args", list), self._json("kwargs", dict)
        headers = self._json("headers", dict)
        route = {each: getattr(row, each) or None for each in ("queue", "exchange", "routing_key")}
        if not isinstance(spec.handler.adapter, CeleryAdapter):
            queue = options.destination(self._app, route)
            if any(route.values()) and options.our_queue(self._app, queue) != spec.queue:
                raise ValueError(f"its queue, {queue!r}, is not that of the job {spec.name}")
            return spec.handler.by_name(tuple(args), kwargs)
        given = {**route, "priority": row.priority, "expires": row.expires}
        given["headers"] = {**headers, "periodic_task_name": row.name}
        return messages.unsent(args, kwargs, given)

    def _json(self, field: str, kind: type) -> Any:
        try:
            value = json.loads(getattr(self._row, field) or "null")
        except ValueError as error:
            raise ValueError(f"its {field} are not JSON ({error})") from None
        if not isinstance(value, kind | None):
            raise ValueError(f"its {field} are not a {kind.__name__}")
        return value or kind()

    def _timing(self) -> dict[str, Any]:
        row = self._row
        if row.interval:
            return beat.timing_of(self._app, row.interval.schedule.run_every)
        if not row.crontab:
            why = "solar schedules are not supported" if row.solar else "it has no schedule"
            raise ValueError(why)
        has_zone = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
        zone = row.crontab.timezone if has_zone else self._app.timezone
        return beat.of_crontab(self._app, row.crontab.schedule, zone)

    def _first_instant(self, definition: Definition) -> datetime:
        """Return the first firing time, counted from the last run so none is lost or repeated."""
        row, timing = self._row, definition.timing("")
        start: datetime | None = row.start_time
        if start and start > self._now:
            return start if definition.every else timing.after(start - timedelta(seconds=1))
        return timing.after(row.last_run_at or self._now)


def _shown(instant: datetime) -> str:
    return timezone.localtime(instant).isoformat(" ", "seconds")
