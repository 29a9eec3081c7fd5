"""Holds what `@cron` and `@interval` record, and reads it into a checked `ScheduleSpec`."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .. import payloads
from ..common import values
from ..exceptions import InvalidOption, InvalidPayload, InvalidSchedule
from ..triggers import cron, dialect, timing
from .handlers import Handler
from .jobspec import ATOMIC_ASYNC, JobSpec
from .origins import Origin

CLUSTER, REPLICA = "once-per-cluster", "once-per-replica"
LONGEST_INTERVAL = timedelta(milliseconds=2**31 - 1)
#: The name of the attribute in which `@cron` and `@interval` record schedules on their target.
MARK = "_zmsched_schedules"


class Declaration(NamedTuple):
    kind: str
    trigger: object
    options: Mapping[str, Any]
    origin: Origin | None = None


@dataclass(frozen=True)
class Definition:
    """The part of a schedule that replicas must agree on. Each field is a column of `Schedule`."""

    cron: str = ""
    every: timedelta | None = None
    time_zone: str = "UTC"
    tolerance: timedelta = timedelta(seconds=60)
    catch_up: str = "none"
    jitter: timedelta = timedelta()
    enabled: bool = True
    job_name: str = ""
    #: Copied from the job, so that a replica without the job's code can still enqueue it.
    queue: str = "default"
    priority: int = 0
    payload_json: str = "{}"
    expires: timedelta | None = None

    def timing(self, name: str) -> timing.Timing:
        every = self.every and values.duration(self.every, "the interval")
        trigger = every or _trigger(self.cron, self.time_zone)
        offset = timing.offset(name, self.jitter)
        return timing.Timing(trigger, self.tolerance, self.catch_up, offset)

    def same_instants(self, other: "Definition") -> bool:
        fields = ("cron", "every", "time_zone", "enabled")
        return all(getattr(self, each) == getattr(other, each) for each in fields)


_trigger = lru_cache(maxsize=1024)(cron.Calendar)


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
        described = json.dumps([self.name, asdict(self.definition)], default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:20]


def _cron(value: object, what: str) -> str:
    dialect.parse(value)
    # Normalise case and spaces, so that changing only those does not redefine the schedule.
    text = " ".join(str(value).split())
    return text.lower() if text.startswith("@") else text.upper()


def _defining(job: object) -> dict[str, values.Reader]:
    takes_any = isinstance(job, JobSpec) and job.handler.adapter.takes_any_interval
    return {**DEFINING, "every": _any_interval} if takes_any else DEFINING


def _any_interval(value: object, what: str) -> timedelta:
    return values.duration(value, "the interval")


def _every(value: object, what: str) -> timedelta:
    if (every := _any_interval(value, what)) > LONGEST_INTERVAL:
        raise InvalidOption(
            "the interval is over 2,147,483,647 ms (24.8 days); use @cron, or cron=, instead"
        )
    return every


def read_payload(value: object, what: str) -> dict[str, Any]:
    """Read a payload as a dict. A `Noted` dict is not copied, as that would drop its type data."""
    return value if isinstance(value, payloads.Noted) else values.mapping(value, what)


DEFINING: dict[str, values.Reader] = {
    "cron": _cron,
    "every": _every,
    "time_zone": lambda value, what: str(cron.zone(value)),
    "tolerance": values.duration,
    "catch_up": values.choice("none", "latest", "all"),
    "jitter": values.span,
    "enabled": values.flag,
    "payload": values.optional(read_payload),
    "expires": values.optional(values.duration),
}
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
    payload = options.pop("payload", None)
    if job is None:
        if payload is not None or options.get("expires"):
            problems.append("payload and expires need a durable schedule: put it over @job")
        return Definition(**options)
    try:
        options["payload_json"] = payload_json(job, payload)
    except InvalidPayload as error:
        problems.append(str(error))
    return Definition(job_name=job.name, queue=job.queue, priority=job.priority, **options)


def stored(job: JobSpec, given: Mapping[str, Any]) -> Definition:
    """Return the definition for `job.schedule()`. An option of None counts as not given."""
    given = {option: value for option, value in given.items() if value is not None}
    if ("cron" in given) == ("every" in given):
        raise InvalidSchedule("a schedule takes either cron or every")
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
    options = values.read_all(given, _defining(target) | _RUNNING, problems)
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
