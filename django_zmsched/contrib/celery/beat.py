"""Turns beat's entries into schedules that enqueue a job when beat would have sent the task."""

import hashlib
from collections.abc import Collection, Mapping
from datetime import timedelta, tzinfo
from typing import Any, NamedTuple

from celery import Celery, schedules
from kombu.exceptions import EncodeError

from ...exceptions import InvalidSchedule
from ...triggers import cron, dialect
from . import internals, messages, options
from .adoption import Adoption

CLEANUP = "celery.backend_cleanup"


class BeatEntry(NamedTuple):
    task: str
    #: Our schedule options for the entry: `cron` or `every`, `payload`, and so on.
    options: dict[str, Any]
    #: The entry as it is written in `beat_schedule`.
    given: Mapping[str, Any]


def entries(adoption: Adoption, warnings: list[str]) -> dict[str, BeatEntry]:
    app, found = adoption.app, {}
    given = dict(app.conf.beat_schedule or {})
    # Add the daily task that deletes expired results, as Celery beat does.
    if app.conf.result_expires and not app.backend.supports_autoexpire:
        daily = {"schedule": schedules.crontab(0, 4), "options": {"expires": 12 * 3600}}
        given.setdefault(CLEANUP, {"task": CLEANUP, **daily})
    for name, entry in given.items():
        try:
            if adoption.takes(task := entry["task"]) and task not in app.tasks:
                raise InvalidSchedule(f"the app has no task {task!r}")
            timing = timing_of(app, entry["schedule"], relative=entry.get("relative", False))
            found[name] = BeatEntry(task, {**timing, "payload": _payload(app, entry)}, entry)
        except (ValueError, TypeError, KeyError, EncodeError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            warnings.append(f"Beat's entry {name!r} will not fire: {why}.")
    return found


def _payload(app: Celery, entry: Mapping[str, Any]) -> dict[str, Any]:
    args, kwargs, given = (entry.get(each) or {} for each in ("args", "kwargs", "options"))
    task, arguments = app.tasks.get(entry["task"]), [*args, *kwargs.values()]
    serializer = given.get("serializer") or (task.serializer if task else app.conf.task_serializer)
    if arguments and (serializer != "json" or any(map(internals.is_lazy, arguments))):
        return messages.unsent([], {messages.ENTRY: True}, given)
    return messages.unsent(args, kwargs, given)


def shown_name(name: str, entry: BeatEntry) -> str:
    """Return the name of the schedule for a beat entry.

    Celery names an unnamed entry after its call, as in "add(1, 2)". Such a name is replaced by the
    task's name and a hash, so that the arguments are not shown.
    """
    if f"{entry.task.rpartition('.')[2]}(" in name and not name.endswith(f"{entry.task}()"):
        name = f"{entry.task}#{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return options.shortened(name.strip(), 200)


def timing_of(app: Celery, given: Any, *, relative: bool = False) -> dict[str, Any]:
    if type(given) is schedules.schedule and given.nowfun is None:
        given, relative = given.run_every, given.relative
    if isinstance(given, int | float | timedelta):
        if relative:
            raise InvalidSchedule("relative=True is not supported; use a crontab")
        every = given if isinstance(given, timedelta) else timedelta(seconds=given)
        return {"every": every}
    if type(given) is schedules.crontab:
        # Use the time zone of the entry's `nowfun`, if it has one, instead of the app's.
        return of_crontab(app, given, given.nowfun().tzinfo if given.nowfun else app.timezone)
    raise InvalidSchedule(f"{type(given).__name__} schedules are not supported")


def of_crontab(app: Celery, given: Any, zone: tzinfo | str | None) -> dict[str, Any]:
    minute, hour = _field(given.minute, 0, 59), _field(given.hour, 0, 23)
    day, month = _field(given.day_of_month, 1, 31), _field(given.month_of_year, 1, 12)
    weekday = _field(given.day_of_week, 0, 6)
    # Celery needs day of month and day of week to both match, which our cron writes as `+`.
    both = "+" * ("*" not in (day, weekday))
    dialect.parse(expression := f"{minute} {hour} {day} {month} {both}{weekday}")
    timing = {"cron": expression, "time_zone": str(cron.zone(str(zone)))}
    if deadline := app.conf.beat_cron_starting_deadline:
        return {**timing, "tolerance": deadline}
    return {**timing, "catch_up": "latest"}


def _field(chosen: Collection[int], low: int, high: int) -> str:
    """Write a set of numbers as a cron field, as briefly as a person would."""
    size = high + 1 - low
    for step in (each for each in range(1, size // 2 + 1) if not size % each and low == 0):
        if set(chosen) == set(range(low, high + 1, step)):
            return "*" if step == 1 else f"*/{step}"
    if len(chosen) == size:
        return "*"
    firsts = sorted(each for each in chosen if each - 1 not in chosen)
    lasts = sorted(each for each in chosen if each + 1 not in chosen)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
