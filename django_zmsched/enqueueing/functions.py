"""Defines `@job` and `@bulk_job`. The store is imported late, as Django may not be set up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from types import GenericAlias
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async

from ..common import values
from ..common.values import Duration
from ..declare import origins, registry, schedulespec
from ..declare.backoff import Backoff
from ..declare.decorators import TimingOptions
from ..declare.jobspec import DeclaredJob, spec_of
from ..declare.prepared import Options, Prepared, Result, prepare, read_options
from ..exceptions import InvalidPayload
from .limits import Limit

if TYPE_CHECKING:
    from ..execution.context import JobContext
    from ..models import Job, Schedule

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _CommonOptions(TypedDict, total=False):
    name: str
    aliases: Sequence[str]
    queue: str | None
    priority: int | None
    attempts: int
    backoff: Backoff
    retry_on: values.Errors
    throws: values.Errors
    expires: Duration | None
    timeout: Duration | None
    atomic: bool
    encrypted: bool
    dedupe_for: Duration
    keep: Duration | None
    on_failure: DeclaredJob | None


class JobOptions(_CommonOptions, total=False):
    limit: Limit | Sequence[Limit] | None
    fair_by: str | None
    isolated: bool
    kill_after: Duration | None
    max_memory: int | None
    rerun: bool


class BulkOptions(_CommonOptions, total=False):
    size: int
    wait: Duration
    group_by: str | None
    isolated: Literal[False]


class Enqueuer(Generic[P, Result]):
    """A job plus the options from `using()`. `Result` is the return type of the job's function."""

    def __init__(self, job: DeclaredJob, options: Mapping[str, Any]) -> None:
        self._job = job
        self._using = options

    def using(self, **options: Unpack[Options]) -> Enqueuer[P, Result]:
        return Enqueuer(self._job, read_options(options, self._using))

    @overload
    def prepare(
        self: Enqueuer[P, Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Prepared[R]: ...
    @overload
    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared[Result]: ...
    def prepare(self, /, *args: Any, **kwargs: Any) -> Prepared:
        """Check the arguments, and return a job for `enqueue_many` or `batch` to store."""
        spec = spec_of(self._job)
        registry.expect(self._job)
        try:
            arguments = spec.handler.by_name(args, kwargs)
        except InvalidPayload as error:
            raise InvalidPayload(f"{spec.name}: {error}") from None
        prepared = prepare(spec.name, spec, arguments, self._using)
        if args and spec.handler.wrapper:
            prepared.options = prepared.options._replace(positional=len(args))
        return prepared

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        """Store the job, in the caller's transaction."""
        from . import api

        return api.submit(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        return await sync_to_async(self.enqueue)(*args, **kwargs)


class JobFunction(DeclaredJob, Enqueuer[P, Result], Generic[P, F, Result]):
    """A function that `@job` has decorated. `P` is its parameters without `ctx`."""

    if TYPE_CHECKING:
        __call__: F
    else:
        # Let users write `JobFunction[P, F]` without `Result`, which `Generic` would refuse.
        __class_getitem__ = classmethod(GenericAlias)

        def __call__(self, /, *args, **kwargs):
            return self._function(*args, **kwargs)

    def __init__(self, function: F, options: Mapping[str, Any], *, is_bulk: bool = False) -> None:
        functools.update_wrapper(self, function)
        DeclaredJob.__init__(self, function, options, is_bulk=is_bulk)
        Enqueuer.__init__(self, self, {})
        self._origin = origins.note("job", self.name, function)
        if iscoroutinefunction(function):
            markcoroutinefunction(self)

    def __repr__(self) -> str:
        return f"<job {self.name}>"

    def find(self, dedupe_key: str) -> Job | None:
        from ..store.jobs import operations

        return operations.find(spec_of(self).names, values.key(dedupe_key, "dedupe_key"))

    async def afind(self, dedupe_key: str) -> Job | None:
        return await sync_to_async(self.find)(dedupe_key)

    def move(self, dedupe_key: str, *, due_at: datetime) -> bool:
        """Reschedule the job with this dedupe key. Returns False if it is missing or finished."""
        from ..store.jobs import keys, operations

        key, due_at = values.key(dedupe_key, "dedupe_key"), values.instant(due_at, "due_at")
        return bool(operations.move(keys.holder(spec_of(self).names, key), due_at))

    async def amove(self, dedupe_key: str, *, due_at: datetime) -> bool:
        return await sync_to_async(self.move)(dedupe_key, due_at=due_at)

    def cancel(self, dedupe_key: str) -> bool:
        """Cancel the job with this dedupe key. Returns False if it is missing or finished."""
        from ..store.jobs import keys
        from . import api

        return api.cancel(keys.holder(spec_of(self).names, values.key(dedupe_key, "dedupe_key")))

    async def acancel(self, dedupe_key: str) -> bool:
        return await sync_to_async(self.cancel)(dedupe_key)

    def send(
        self, key: str, name: str, value: object = None, dedupe_key: str | None = None
    ) -> bool:
        """Send an event to the job whose dedupe key is `key`.

        Returns False if there is no such job, or if it has finished.
        """
        from ..store.jobs import keys
        from . import api

        holder = keys.holder(spec_of(self).names, values.key(key, "the job's key"))
        return api.send(holder, name, value, dedupe_key)

    async def asend(
        self, key: str, name: str, value: object = None, dedupe_key: str | None = None
    ) -> bool:
        return await sync_to_async(self.send)(key, name, value, dedupe_key)

    def schedule(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        rrule: str | None = None,
        **options: Unpack[TimingOptions],
    ) -> Schedule:
        """Create or update a schedule for this job that is stored in the database, not in code."""
        from ..store.schedules import definitions

        name = values.name(name, "name")
        given = {"cron": cron, "every": every, "rrule": rrule, **options}
        definition = schedulespec.stored(spec_of(self), given)
        registry.expect(self)
        return definitions.store(spec_of(self), name, definition)

    async def aschedule(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        rrule: str | None = None,
        **options: Unpack[TimingOptions],
    ) -> Schedule:
        return await sync_to_async(self.schedule)(
            name, cron=cron, every=every, rrule=rrule, **options
        )

    def unschedule(self, name: str) -> bool:
        """Remove a stored schedule. Returns False if there is none of this name."""
        from ..store.schedules import definitions

        return definitions.remove(spec_of(self).names, values.name(name, "name"))

    async def aunschedule(self, name: str) -> bool:
        return await sync_to_async(self.unschedule)(name)


class _JobDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[JobContext, P], R], /
    ) -> JobFunction[P, Callable[Concatenate[JobContext, P], R], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> JobFunction[P, Callable[P, R], R]: ...


@overload
def job(
    function: Callable[Concatenate[JobContext, P], R], /, **options: Unpack[JobOptions]
) -> JobFunction[P, Callable[Concatenate[JobContext, P], R], R]: ...
@overload
def job(
    function: Callable[P, R], /, **options: Unpack[JobOptions]
) -> JobFunction[P, Callable[P, R], R]: ...
@overload
def job(**options: Unpack[JobOptions]) -> _JobDecorator: ...
def job(function: Any = None, /, **options: Any) -> Any:
    """Declare a function as a job."""
    if function is None:
        return lambda function: job(function, **options)
    if not callable(function):
        raise TypeError(f"@job takes its options by name, as in @job(name={function!r})")
    return JobFunction(function, options)


class _BulkDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[JobContext, list[T]], R], /
    ) -> JobFunction[[T], Callable[[JobContext, list[T]], R], Any]: ...
    @overload
    def __call__(
        self, function: Callable[[list[T]], R], /
    ) -> JobFunction[[T], Callable[[list[T]], R], Any]: ...


@overload
def bulk_job(
    function: Callable[[JobContext, list[T]], R], /, **options: Unpack[BulkOptions]
) -> JobFunction[[T], Callable[[JobContext, list[T]], R], Any]: ...
@overload
def bulk_job(
    function: Callable[[list[T]], R], /, **options: Unpack[BulkOptions]
) -> JobFunction[[T], Callable[[list[T]], R], Any]: ...
@overload
def bulk_job(**options: Unpack[BulkOptions]) -> _BulkDecorator: ...
def bulk_job(function: Any = None, /, **options: Any) -> Any:
    """Declare a function that takes a list of items. Each item is enqueued as a job of its own."""
    if function is None:
        return lambda function: bulk_job(function, **options)
    if not callable(function):
        raise TypeError(f"@bulk_job takes its options by name, as in @bulk_job(size={function!r})")
    return JobFunction(function, options, is_bulk=True)
