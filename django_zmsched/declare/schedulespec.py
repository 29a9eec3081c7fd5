"""Holds what the schedule decorators record, and reads it into a checked `ScheduleSpec`."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from .. import payloads
from ..common import values
from ..exceptions import InvalidOption, InvalidPayload, InvalidSchedule
from ..triggers import bounds, cron, dialect, rules, timing
from ..triggers.recurrence import Recurrence
from .definition import CALENDAR_FIELDS, OVERLAPS, Definition
from .handlers import Handler
from .jobspec import ATOMIC_ASYNC, JobSpec
from .origins import Origin

CLUSTER, REPLICA = "once-per-cluster", "once-per-replica"
TRIGGERS = ("cron", "every", "rrule")
LONGEST_INTERVAL = timedelta(milliseconds=2**31 - 1)
#: The name of the attribute in which the decorators record schedules on their target.
MARK = "_zmsched_schedules"


class Declaration(NamedTuple):
    kind: str
    trigger: object
    options: Mapping[str, Any]
    origin: Origin | None = None


@dataclass(frozen=True, eq=False)
class ScheduleSpec:
    name: str
    runs: str
    definition: Definition
    aliases: tuple[str, ...] = ()
    #: A schedule declared on a @job has `job`, which it enqueues. Otherwise it calls `handler`.
    job: JobSpec | None = None
    handler: Handler | None = None
    #: If the handler is a method, this returns it bound to the registry's instance of the class.
    bind: Callable[[], Callable[..., Any]] | None = None
    timeout: float | None = 300
    atomic: bool = False
    zone_given: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @cached_property
    def timing(self) -> timing.Timing:
        return self.definition.timing(self.name)

    @cached_property
    def fingerprint(self) -> str:
        # Unused calendar fields are left out, so that both releases fire a schedule in a rollout.
        fields = asdict(self.definition).items()
        used = {name: v for name, v in fields if v is not None or name not in CALENDAR_FIELDS}
        described = json.dumps([self.name, used], default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:20]


def _cron(value: object, what: str) -> str:
    dialect.parse(value)
    # Normalise case and spaces, so that changing only those does not redefine the schedule.
    text = " ".join(str(value).split())
    return text.lower() if text.startswith("@") else text.upper()


def _new_cron(value: object, what: str) -> str:
    dialect.parse_new(value)
    return _cron(value, what)


def _defining(job: object) -> dict[str, values.Reader]:
    takes_any = isinstance(job, JobSpec) and job.handler.adapter.takes_any_interval
    return {**DEFINING, "every": _any_interval} if takes_any else DEFINING


def _any_interval(value: object, what: str) -> timedelta:
    return values.duration(value, "the interval")


def _every(value: object, what: str) -> timedelta:
    if (every := _any_interval(value, what)) > LONGEST_INTERVAL:
        raise InvalidOption(
            "the interval is over 2,147,483,647 ms (24.8 days); use @cron, cron= or a rule"
        )
    return every


def read_payload(value: object, what: str) -> dict[str, Any]:
    """Read a payload as a dict. A `Noted` dict is not copied, as that would drop its type data."""
    return value if isinstance(value, payloads.Noted) else values.mapping(value, what)


DEFINING: dict[str, values.Reader] = {
    "cron": _cron,
    "every": _every,
    "rrule": lambda value, what: rules.parse(value).text,
    "starts_at": values.optional(bounds.read),
    "ends_at": values.optional(bounds.read),
    "time_zone": lambda value, what: str(cron.zone(value)),
    "tolerance": values.duration,
    "catch_up": values.choice("none", "latest", "all"),
    "jitter": values.span,
    "enabled": values.flag,
    "payload": values.optional(read_payload),
    "expires": values.optional(values.duration),
    "overlap": values.optional(values.choice(*OVERLAPS)),
    "queue": values.optional(values.queue),
    "priority": values.optional(values.integer),
}
_OF_THE_JOB = ("payload", "queue", "priority")
_RUNNING: dict[str, values.Reader] = {
    "runs": values.choice(CLUSTER, REPLICA),
    "name": values.optional(values.name),
    "aliases": values.names,
    "timeout": values.optional(values.seconds),
    "atomic": values.flag,
}


def define(options: Mapping[str, Any], job: JobSpec | None, problems: list[str]) -> Definition:
    """Build a `Definition` from options that the readers in `DEFINING` have checked."""
    options = dict(options)
    if "every" in options:
        problems += [
            f"{option} does not apply to an interval, which has no fixed instants; use @cron"
            for option in ("time_zone", "catch_up")
            if options.get(option, "none") != "none"
        ]
    try:
        options |= read_bounds(options)
    except ValueError as error:
        problems.append(str(error))
    payload, queue, priority = (options.pop(each, None) for each in _OF_THE_JOB)
    if job is None:
        if payload is not None or options.get("expires"):
            problems.append("payload and expires need a durable schedule: put it over @job")
        if queue or priority is not None or options.get("overlap") not in (None, "skip"):
            problems.append("overlap, queue and priority need a durable schedule: put it over @job")
        return Definition(**options)
    try:
        options["payload_json"] = payload_json(job, payload)
    except InvalidPayload as error:
        problems.append(str(error))
    options |= {"own_queue": queue, "queue": queue or job.queue, "own_priority": priority}
    options["priority"] = job.priority if priority is None else priority
    return Definition(job_name=job.name, **options)


def read_bounds(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Definition` that follow from the bounds, the zone and the rule."""
    zone = cron.zone(options.get("time_zone", "UTC"))
    start = options.get("starts_at") and bounds.start(options["starts_at"], zone)
    end = options.get("ends_at") and bounds.end(options["ends_at"], zone)
    found: dict[str, Any] = {}
    if "rrule" in options:
        if not start:
            raise InvalidSchedule("a rule needs starts_at, which is its DTSTART")
        given, freq = options["starts_at"], rules.parse(options["rrule"]).freq
        counts_days = freq in ("WEEKLY", "MONTHLY", "YEARLY")
        if counts_days and given.day != start.day and "time_zone" not in options:
            raise InvalidSchedule(
                f"starts_at ({given}) is on another day in UTC, in which the rule would be read; "
                "say which zone you mean as time_zone=..."
            )
        rule = Recurrence(options["rrule"], start, zone)
        start = rule.start
        found = {"dtstart": f"{start:%Y-%m-%dT%H:%M:%S}", "count_ends_at": rule.count_ends_at}
    if start and end and end < start:
        raise InvalidSchedule(f"ends_at ({options['ends_at']}) is before starts_at ({start})")
    return {**found, "starts_at": start and start.astimezone(UTC), "ends_at": end}


def stored(job: JobSpec, given: Mapping[str, Any]) -> Definition:
    """Return the definition for `job.schedule()`. An option of None counts as not given."""
    given = {option: value for option, value in given.items() if value is not None}
    if len(given.keys() & TRIGGERS) != 1:
        raise InvalidSchedule("a schedule takes either cron, every or rrule")
    options = values.read_all(given, {k: v for k, v in _defining(job).items() if k != "enabled"})
    payload_json(job, options.get("payload"))
    problems: list[str] = []
    definition = define(options, job, problems)
    if problems:
        raise InvalidSchedule("; ".join(problems))
    return definition


def payload_json(job: JobSpec, payload: dict[str, Any] | None) -> str:
    try:
        job.handler.check(arguments := payload or {})
        encoded = job.handler.encode(job.name, arguments)[0]
        stored = payloads.decode(encoded)
        job.filing(stored, job.fair_key(stored), None)
        return encoded
    except InvalidPayload as error:
        raise InvalidPayload(f"the payload does not fit {job.name}: {error}") from None


def read(
    declared: Declaration,
    name: str,
    target: JobSpec | Handler | None,
    bind: Callable[[], Callable[..., Any]] | None,
    problems: list[str],
) -> ScheduleSpec | None:
    """Return the checked schedule, or None after adding its errors to `problems`.

    `target` is None if the job or handler is itself invalid. The options are checked all the same.
    """
    given = {**declared.options, declared.kind: declared.trigger}
    if given.get("time_zone", "") is None:
        del given["time_zone"]
    readers = {**_defining(target), **_RUNNING, "cron": _new_cron}
    options = values.read_all(given, readers, problems)
    if others := [each for each in TRIGGERS if each in declared.options]:
        problems.append(f"{others[0]} is no option; a schedule has only its decorator's timing")
    if "starts_at" in given.keys() - options.keys():
        options.pop("rrule", None)  # Its start was refused, so do not also report it as missing.
    if "runs" not in given:
        problems.append(f"runs is missing; it has no default, so say {CLUSTER!r} or {REPLICA!r}")
    if target is None:
        return None
    running = {option: options.pop(option) for option in _RUNNING if option in options}
    running |= {"name": name, "zone_given": "time_zone" in given}
    job, handler = (target, None) if isinstance(target, JobSpec) else (None, target)
    definition = define(options, job, problems)
    if job and name == job.name:  # A schedule named after its job shares the job's aliases.
        running["aliases"] = tuple(dict.fromkeys([*running.get("aliases", ()), *job.aliases]))
    if handler is None:
        if running.get("runs") == REPLICA:
            problems.append(f"a schedule over @job enqueues one job, so runs must be {CLUSTER!r}")
        problems += [f"{each} goes on the @job" for each in ("timeout", "atomic") if each in given]
    else:
        if handler.required:
            needed = ", ".join(sorted(handler.required))
            problems.append(f"the handler cannot be called: a schedule passes no {needed}")
        if running.get("atomic") and handler.is_async:
            problems.append(ATOMIC_ASYNC)
    if problems:
        return None
    return ScheduleSpec(definition=definition, job=job, handler=handler, bind=bind, **running)
