"""Reports the runs of once-per-cluster schedules to Sentry's cron monitors, as check-ins."""

import hashlib
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from sentry_sdk.crons import capture_checkin

from ..common.logs import logger
from ..declare import registry
from ..declare.schedulespec import CLUSTER, ScheduleSpec
from ..exceptions import Snooze, Waiting
from ..execution import errors
from ..execution.context import Context, JobContext, execution_of
from ..execution.expecting import expects
from ..triggers import dialect
from ..triggers.bounds import TICK

_LONGEST_SLUG = 50
#: The cap on a monitor's run time and margin, as Sentry refuses more. It is also sent for a run
#: without a timeout, since Sentry's default would be only 30 minutes.
_MOST_MINUTES = 7 * 24 * 60
#: Maps each interval schedule's name to the minute in which this process last ran it.
_last_minute: dict[str, float] = {}


@contextmanager
def checked_in(ctx: Context) -> Iterator[None]:
    name = (execution_of(ctx).options.schedule or "") if isinstance(ctx, JobContext) else ctx.name
    spec, instant = registry.project().schedules.get(name), ctx.scheduled_for
    if not (spec and instant and spec.runs == CLUSTER and _is_first_in_its_minute(spec, instant)):
        yield
        return
    slug, config, began, status = slug_of(name), monitor(spec, instant), time.monotonic(), "error"
    if config is None:
        _say_unmonitored(name, slug)
    id = None
    # If the interval is under a minute, every replica may report a run in the same minute. To stay
    # under Sentry's rate limit, report only the end of such a run, and not its start.
    if not _is_quick(spec):
        id = capture_checkin(slug, status="in_progress", monitor_config=config)
    try:
        yield
        status = "ok"
    except BaseException as error:
        if isinstance(errors.gravest(error), Snooze | Waiting) or expects(ctx, error):
            status = "ok"
        raise
    finally:
        capture_checkin(slug, id, status, time.monotonic() - began, config)


@cache
def _say_unmonitored(name: str, slug: str) -> None:
    text = "Sentry cannot express when %s fires. It checks in only if you create the monitor %s."
    logger.warning(text, name, slug)


def _is_quick(spec: ScheduleSpec) -> bool:
    return spec.definition.every is not None and spec.definition.every < timedelta(minutes=1)


def _is_first_in_its_minute(spec: ScheduleSpec, instant: datetime) -> bool:
    """Whether this is the schedule's first run in its minute.

    Only that run is reported, since Sentry accepts at most six check-ins a minute per monitor.
    """
    if spec.definition.cron:
        return instant.second not in dialect.parse(spec.definition.cron).seconds[1:]
    if spec.definition.rrule:
        instant = instant.astimezone(UTC)
        return spec.timing.after(instant.replace(second=0, microsecond=0) - TICK) >= instant
    minute = instant.timestamp() // 60
    repeated, _last_minute[spec.name] = _last_minute.get(spec.name) == minute, minute
    return not (repeated and _is_quick(spec))


def slug_of(name: str) -> str:
    slug = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")
    if len(slug) <= _LONGEST_SLUG and name.isascii() and re.search("[a-z]", slug):
        return slug
    # Keep the end of the name, which says most, and add a hash so that slugs stay unique.
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{slug[9 - _LONGEST_SLUG :].lstrip('-') or 'schedule'}-{digest}"


def monitor(spec: ScheduleSpec, instant: datetime) -> Any:
    """Return the configuration of the schedule's Sentry monitor, or None if it cannot have one.

    The allowed lateness depends on the run that follows `instant`, as the clocks may change first.
    """
    definition, timeout = spec.definition, spec.job.timeout if spec.job else spec.timeout
    if definition.rrule or definition.ends_at:
        return None  # Sentry knows no rules, and would report every instant after an end as missed.
    margin = (definition.tolerance + definition.jitter).total_seconds()
    schedule: dict[str, Any]
    if definition.every:
        every = math.ceil(definition.every.total_seconds() / 60)
        schedule = {"type": "interval", "value": every, "unit": "minute"}
        margin += timeout or 0  # An interval counts from the end of a run, so allow for its length.
    else:
        expression = dialect.parse(definition.cron)
        if expression.says_both and expression.restricts_both_days:
            # We need day of month and day of week to both match, which Sentry cannot express.
            return None
        schedule = {"type": "crontab", "value": _crontab(expression)}
        margin += _moved_by_gap(spec, instant)
    return {
        "schedule": schedule,
        "timezone": definition.time_zone,
        "checkin_margin": _minutes(margin),
        "max_runtime": _minutes(timeout) if timeout else _MOST_MINUTES,
    }


def _crontab(expression: dialect.Expression) -> str:
    """Rewrite a cron expression in Sentry's dialect, which has no seconds."""
    _, minute, hour, day, month, weekday = expression.fields
    # When clocks go back, Sentry expects the repeated hour if the minute or hour starts with `*`.
    # We repeat it only for schedules that cover all 24 hours, so use `*` for just those.
    if len(expression.hours) == 24:
        hour = "*"
    else:
        if minute.startswith("*"):
            minute = ",".join(map(str, expression.minutes))
        if hour.startswith("*"):
            hour = ",".join(map(str, expression.hours))
    if "#" in weekday or weekday.endswith("l"):  # Sentry needs FRI#3 and FRIL as 5#3 and 5L.
        weekday = expression.plain_fields()[5]
    # Sentry does not accept SUN or 0 as the end of a range, so write Sunday as 7 there.
    weekday = re.sub(r"(?<!sun)(?<!0)-(sun|0)\b", "-7", weekday)
    return " ".join([minute, hour, day, month, weekday])


def _moved_by_gap(spec: ScheduleSpec, instant: datetime) -> float:
    """Return the extra seconds of lateness to allow the next run if clocks go forward before it.

    If 02:00 jumps to 03:00, Sentry expects a 02:30 run at 03:00, but we fire it at 03:30.
    """
    following = spec.timing.after(instant).astimezone(UTC)
    before, after = (spec.timing.local(following - timedelta(hours=n)).utcoffset() for n in (2, 0))
    return max(0.0, ((after or timedelta()) - (before or timedelta())).total_seconds())


def _minutes(seconds: float) -> int:
    return min(math.ceil(seconds / 60), _MOST_MINUTES)
