"""Holds what `@job` records (`DeclaredJob`), and reads it into checked options (`JobSpec`)."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .. import conf
from ..common import values
from ..exceptions import InvalidPayload
from . import backoff, bulk, limits, templates
from .adapters import UNADAPTED, Adapter
from .backoff import Backoff, Exponential
from .bulk import BulkSpec
from .handlers import Handler
from .limits import Filing, LimitSpec
from .origins import Origin
from .templates import Template

DEDUPE_FOR = timedelta(days=90)
#: A `max_memory` is in megabytes. From this value up it was surely meant as bytes, and is refused.
_BYTES_MEANT = 10_000_000


@dataclass(frozen=True, eq=False)
class JobSpec:
    name: str
    handler: Handler
    aliases: tuple[str, ...] = ()
    queue: str = "default"
    priority: int = 0
    attempts: int = 10
    backoff: Backoff = field(default_factory=Exponential)
    retry_on: tuple[type[BaseException], ...] = (Exception,)
    throws: tuple[type[BaseException], ...] = ()
    expires: timedelta | None = None
    timeout: float | None = None
    atomic: bool = False
    encrypted: bool = False
    dedupe_for: timedelta = DEDUPE_FOR
    #: For how many seconds a done job is kept. None leaves that to the RETENTION setting.
    keep: float | None = None
    on_failure: DeclaredJob | None = None
    limits: tuple[LimitSpec, ...] = ()
    fair_by: Template | None = None
    rerun: bool = True
    #: Whether the job runs in a child process. `isolated_in` overrides this for some queues.
    isolated: bool = False
    isolated_in: Mapping[str, bool] = field(default_factory=dict)
    kill_after: float = 0
    max_memory: int | None = None
    #: Set for a `@bulk_job`. Its `handler` then describes one item.
    bulk: BulkSpec | None = None

    @property
    def may_be_isolated(self) -> bool:
        return self.isolated or any(self.isolated_in.values())

    def is_isolated(self, queue: str) -> bool:
        return self.isolated_in.get(queue, self.isolated)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def fair_key(self, arguments: Mapping[str, Any]) -> str | None:
        """Return the key that `fair_by` makes of the stored arguments. An empty one is no key."""
        if self.fair_by is None:
            return None
        key = self._formatted(partial(self.fair_by.fill, what="fair_by"), arguments)
        return fitted_fair_key(key) or None

    def filing(
        self, arguments: Mapping[str, Any], fair_key: str | None, debounce: str | None
    ) -> Filing:
        """Return where a job waits for its limits. `debounce` is a result of `debounce_limit`."""
        keys = [self._formatted(limit.key_for, arguments) for limit in self.limits]
        return limits.filing(self.limits, keys, fair_key, debounce)

    def _formatted(
        self, make: Callable[[Mapping[str, Any]], str], arguments: Mapping[str, Any]
    ) -> str:
        handler = self.handler
        try:
            return make({**handler.defaults, **arguments})
        except InvalidPayload:
            if not handler.shapes:
                raise
        # A key template such as "{order.id}" fails on raw JSON, so retry with loaded objects.
        return make({**handler.defaults, **handler.loaded(arguments)})


def fitted_fair_key(key: str) -> str:
    return templates.fitted(key, 64)


def debounce_limit(name: str, debounce_key: str | None) -> str | None:
    """Return the limit key that the jobs with this name and debounce key share."""
    return debounce_key and limits.DEBOUNCE.key_of(templates.digest(f"{name}\n{debounce_key}"))


def dotted_path(target: Any) -> str:
    module = getattr(target, "__module__", None)
    return f"{module}.{getattr(target, '__qualname__', type(target).__name__)}"


class DeclaredJob:
    """A function with the options of its `@job`, which are not checked until they are needed.

    Users hold this object, so only `name` is public. We reach the rest through module functions.
    """

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], *, is_bulk: bool = False
    ) -> None:
        self._function, self._is_bulk = function, is_bulk
        self._options = options
        self._origin: Origin | None = None
        self._read_under: conf.Settings | None = None
        self._reading: tuple[JobSpec | None, list[str]] = None, []

    @property
    def name(self) -> str:
        given = self._options.get("name")
        return (isinstance(given, str) and given.strip()) or dotted_path(self._function)

    def _adapter(self) -> Adapter:
        return UNADAPTED


def origin_of(job: DeclaredJob) -> Origin | None:
    return job._origin


def function_of(job: DeclaredJob) -> Callable[..., Any]:
    return job._function


def read(job: DeclaredJob) -> tuple[JobSpec | None, list[str]]:
    """Return the job's checked options (None if any is invalid), and the error messages."""
    if job._read_under is not (settings := conf.settings()):
        problems: list[str] = []
        spec = _read(job, problems)
        job._reading = (None if problems else spec), [f"{job.name}: {each}" for each in problems]
        job._read_under = settings
    return job._reading


def spec_of(job: DeclaredJob) -> JobSpec:
    spec, problems = read(job)
    if spec is None:
        raise ImproperlyConfigured("\n".join(problems))
    return spec


def _failure_job(value: object, what: str) -> DeclaredJob:
    if not isinstance(value, DeclaredJob):
        raise values.refuse(what, "another @job", value)
    try:
        if value._is_bulk:
            raise ValueError("a bulk job takes a list")
        Handler.of(value._function).check({"job_id": None})
    except ValueError as error:
        raise ValueError(f"{what} is enqueued with job_id= alone, but {error}") from None
    return value


def _megabytes(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < _BYTES_MEANT:
        raise values.refuse(what, "a whole number of megabytes", value)
    return value


DEFAULTABLE: dict[str, values.Reader] = {
    "queue": values.queue,
    "priority": values.integer,
    "attempts": values.count,
    "backoff": backoff.read,
    "retry_on": values.errors,
    "timeout": values.optional(values.seconds),
    "atomic": values.flag,
    "dedupe_for": values.span,
    "keep": values.optional(values.pause),
    "isolated": values.flag,
    "encrypted": values.flag,
}
_READERS = DEFAULTABLE | {
    "name": values.optional(values.name),
    "aliases": values.names,
    "on_failure": values.optional(_failure_job),
    "limit": limits.read_all,
    "fair_by": values.optional(templates.read),
    "throws": values.errors,
    "expires": values.optional(values.duration),
    "rerun": values.flag,
    "kill_after": values.optional(values.pause),
    "max_memory": values.optional(_megabytes),
}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a `queue` or `priority` of None, such as from an unset setting, to get the default."""
    return {k: v for k, v in options.items() if v is not None or k not in ("queue", "priority")}


@conf.cached
def defaults() -> tuple[dict[str, Any], list[str]]:
    problems: list[str] = []
    read = values.read_all(_given(conf.settings().job_defaults), DEFAULTABLE, problems)
    # A web server runs no checks, so a misspelt True such as "yes" must not store plain text.
    if conf.settings().job_defaults.get("encrypted"):
        read["encrypted"] = True
    return read, [f"ZMSCHED: JOB_DEFAULTS: {problem}" for problem in problems]


def is_encrypted_by_default() -> bool:
    return bool(defaults()[0].get("encrypted"))


def _read(declared: DeclaredJob, problems: list[str]) -> JobSpec | None:
    readers = _READERS | bulk.READERS if declared._is_bulk else _READERS
    options = values.read_all(_given(declared._options), readers, problems)
    try:
        if inspect.isclass(declared._function):
            raise ValueError("@job goes on a function, not on a class")
        handler = replace(Handler.of(declared._function), adapter=declared._adapter())
        if declared._is_bulk:
            handler = bulk.for_one_item(handler)
            given = {each: options.pop(each) for each in bulk.READERS if each in options}
            options["bulk"] = BulkSpec(**given)
        options["name"] = values.name(declared.name, "name")
    except ValueError as error:
        problems.append(str(error))
        return None
    if queue := conf.route(options["name"]):
        options["queue"] = queue
    if its_limits := options.pop("limit", ()):
        options["limits"] = its_limits
    spec = JobSpec(handler=handler, **(defaults()[0] | options | _isolation(options, problems)))
    if spec.atomic and handler.is_async:
        problems.append(ATOMIC_ASYNC)
    if spec.bulk:
        problems += _unfit_for_bulk(spec, {**options, "limit": its_limits or None})
        return replace(spec, isolated_in={})
    formats = {f"the key of limit {limit.name!r}": limit.key for limit in spec.limits}
    for what, template in {**formats, "fair_by": spec.fair_by}.items():
        if template and handler.accepted is not None:
            problems += [
                f"{what} names {argument!r}, which is not an argument"
                + values.suggestion(argument, handler.accepted)
                for argument in sorted(template.arguments - handler.accepted)
            ]
    return spec


def _unfit_for_bulk(spec: JobSpec, own: Mapping[str, Any]) -> Iterator[str]:
    for option, why in bulk.REFUSED.items():
        if own.get(option) is not None and (option != "rerun" or not spec.rerun):
            yield f"a bulk job cannot have {option}: {why}"
    if spec.isolated:
        yield "a bulk job does not run in a process of its own; give it isolated=False"
    if (queue := conf.settings().queues.get(spec.queue)) and queue.transport:
        yield f"a bulk job cannot be on queue {spec.queue!r}, which relays one job at a time"


def _isolation(own: Mapping[str, Any], problems: list[str]) -> dict[str, Any]:
    """Return the isolation options: the job's own, or else its queue's, or else the default."""
    settings, given = conf.settings(), {**defaults()[0], **own}
    queues = {name: q.isolated for name, q in settings.queues.items() if q.isolated is not None}
    isolated = own.get("isolated", queues.get(given.get("queue", "default"), given.get("isolated")))
    needing = [each for each in ("kill_after", "max_memory") if own.get(each) is not None]
    if not isolated:
        problems += [
            f"{each} needs isolated=True, since no thread can be killed" for each in needing
        ]
    return {
        "isolated": bool(isolated),
        "isolated_in": {} if needing or "isolated" in own else queues,
        "kill_after": settings.grace if own.get("kill_after") is None else own["kill_after"],
    }


ATOMIC_ASYNC = "atomic=True cannot go on async def, since Django's transactions are synchronous"
