"""Makes the Celery message for a job that has none, because a schedule or `enqueue()` made it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from zoneinfo import ZoneInfo

from celery import Celery, schedules

from ...exceptions import GiveUp
from ...execution.context import JobContext
from ...models import Schedule
from ...store import db
from ...store.schedules import definitions
from . import internals, messages


def send(
    app: Celery, ctx: JobContext, payload: Mapping[str, Any], entry: Mapping[str, Any] | None
) -> None:
    """Send the task through `apply_async`, so that overrides of it and publish signals still run.

    `entry` is the entry of `beat_schedule` that fired the job, if any.
    """
    args, kwargs = messages.arguments(payload)
    given = {**payload.get(messages.OPTIONS, {}), "task_id": str(ctx.job_id)}
    if messages.ENTRY in payload:
        if entry is None:
            raise GiveUp("its arguments were those of a beat entry that the code no longer has")
        args, kwargs = entry.get("args") or [], entry.get("kwargs") or {}
    if entry := entry or _entry_of_row(app, ctx, given):
        call = {"task": ctx.name, "args": args, "kwargs": kwargs, "options": given}
        internals.apply_in_beat(app, name=entry["name"], schedule=entry["schedule"], **call)
    elif task := app.tasks.get(ctx.name):
        task.apply_async(args, kwargs, **given)
    else:
        app.send_task(ctx.name, args, kwargs, **given)


def _entry_of_row(app: Celery, ctx: JobContext, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Rebuild the beat entry of a job that comes from a django-celery-beat row, or return None."""
    if not (name := (given.get("headers") or {}).get("periodic_task_name")):
        return None
    row = db.rows(Schedule).filter(name=definitions.stored_name(ctx.name, name)).first()
    schedule = schedules.schedule(row.every, app=app) if row and row.every else None
    if row and row.cron:
        # If the cron expression was edited into one Celery cannot parse, leave `schedule` unset.
        with suppress(ValueError, schedules.ParseException):
            minute, hour, day, month, weekday = row.cron.lower().replace("+", "").split()
            schedule = schedules.crontab(minute, hour, weekday, day, month, app=app)
            schedule.tz = ZoneInfo(row.time_zone)
    return {"name": name, "schedule": schedule}
