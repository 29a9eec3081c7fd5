"""`@job`, `@cron` and `@interval`. They only record, and work before Django is set up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo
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

from . import djangotasks, registry, schedulespec, values
from .backoff import Backoff
from .context import JobContext
from .exceptions import InvalidPayload
from .jobspec import DeclaredJob
from .limits import Limit
from .prepared import Options, Prepared, prepare, read_options
from .schedulespec import MARK, Declaration
from .values import Duration

if TYPE_CHECKING:
    from .models import Job, Schedule

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class JobOptions(TypedDict, total=False):
    name: str
    aliases: Sequence[str]
    queue: str
    priority: int
    attempts: int
    backoff: Backoff
    retry_on: type[BaseException] | tuple[type[BaseException], ...]
    timeout: Duration | None
    atomic: bool
    dedupe_for: Duration
    on_failure: DeclaredJob | None
    limit: Limit | None


class TimingOptions(TypedDict, total=False):
    time_zone: str | tzinfo | None
    tolerance: Duration
    catch_up: Literal["none", "latest", "all"]
    jitter: Duration
    payload: Mapping[str, Any] | None
    expires: Duration | None


class ScheduleOptions(TimingOptions, total=False):
    runs: Literal["once-per-cluster", "once-per-replica"]
    name: str
    aliases: Sequence[str]
    timeout: Duration | None
    atomic: bool
    enabled: bool


class Enqueuer(Generic[P]):
    """A job together with options for enqueueing it."""

    def __init__(self, job: DeclaredJob, options: Mapping[str, Any]) -> None:
        self._job = job
        self._using = options

    def using(self, **options: Unpack[Options]) -> Enqueuer[P]:
        return Enqueuer(self._job, read_options(options, self._using))

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared:
        """Check the arguments, for `enqueue_many` or `batch` to store."""
        spec = self._job._spec
        registry.expect(self._job)
        try:
            arguments = spec.handler.by_name(args, kwargs)
        except InvalidPayload as error:
            raise InvalidPayload(f"{spec.name}: {error}") from None
        return prepare(spec.name, spec, arguments, self._using)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        """Store the job, in the caller's transaction."""
        from . import enqueueing

        return enqueueing.submit(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        return await sync_to_async(self.enqueue)(*args, **kwargs)


class JobFunction(DeclaredJob, Enqueuer[P], Generic[P, F]):
    """What `@job` makes of a function. `P` is its parameters without `ctx`."""

    if TYPE_CHECKING:
        __call__: F
    else:

        def __call__(self, /, *args, **kwargs):
            return self._function(*args, **kwargs)

    def __init__(self, function: F, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function)
        DeclaredJob.__init__(self, function, options)
        Enqueuer.__init__(self, self, {})
        if iscoroutinefunction(function):
            markcoroutinefunction(self)

    def __repr__(self) -> str:
        return f"<job {self.name}>"

    def find(self, dedupe_key: str) -> Job | None:
        from .store import ledger

        return ledger.find(self._spec.names, values.key(dedupe_key, "dedupe_key"))

    def move(self, dedupe_key: str, *, due_at: datetime) -> bool:
        """Give the job with this key a new date. False if there is none, or it has finished."""
        from .store import keys, ledger

        key, due_at = values.key(dedupe_key, "dedupe_key"), values.instant(due_at, "due_at")
        return bool(ledger.move(keys.holder(self._spec.names, key), due_at))

    def cancel(self, dedupe_key: str) -> bool:
        """Cancel the job with this key. False if there is none, or it has finished."""
        from .store import keys, ledger

        key = values.key(dedupe_key, "dedupe_key")
        return bool(ledger.cancel(keys.holder(self._spec.names, key)))

    def schedule(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        **options: Unpack[TimingOptions],
    ) -> Schedule:
        """Create or update a schedule of this job that lives in the database."""
        from .store import definitions

        name = values.name(name, "name")
        definition = schedulespec.stored(self._spec, {"cron": cron, "every": every, **options})
        registry.expect(self)
        return definitions.store(self._spec.names, name, definition)

    def unschedule(self, name: str) -> bool:
        """Remove a stored schedule. False if there is none."""
        from .store import definitions

        return definitions.remove(self._spec.names, values.name(name, "name"))


class _JobDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[JobContext, P], R], /
    ) -> JobFunction[P, Callable[Concatenate[JobContext, P], R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> JobFunction[P, Callable[P, R]]: ...


@overload
def job(
    function: Callable[Concatenate[JobContext, P], R], /, **options: Unpack[JobOptions]
) -> JobFunction[P, Callable[Concatenate[JobContext, P], R]]: ...
@overload
def job(
    function: Callable[P, R], /, **options: Unpack[JobOptions]
) -> JobFunction[P, Callable[P, R]]: ...
@overload
def job(**options: Unpack[JobOptions]) -> _JobDecorator: ...
def job(function: Any = None, /, **options: Any) -> Any:
    """Declare a function as a job."""
    if function is None:
        return lambda function: job(function, **options)
    if not callable(function):
        raise TypeError(f"@job takes its options by name, as in @job(name={function!r})")
    return JobFunction(function, options)


def cron(expression: str, **options: Unpack[ScheduleOptions]) -> Callable[[T], T]:
    """Run a function, a method or a class's `run` at the instants of a cron expression."""
    return _declare("@cron", Declaration("cron", expression, options))


def interval(every: Duration, **options: Unpack[ScheduleOptions]) -> Callable[[T], T]:
    """Run a function, a method or a class's `run` again, `every` so long after each run ends."""
    return _declare("@interval", Declaration("every", every, options))


def _declare(decorator: str, declaration: Declaration) -> Callable[[T], T]:
    if callable(declaration.trigger):
        raise TypeError(f"{decorator} needs arguments: when to run, and runs=...")

    def record(target: T) -> T:
        holder = djangotasks.function_of(target) or target  # A task itself is frozen.
        setattr(holder, MARK, (declaration, *vars(holder).get(MARK, ())))
        return target

    return record
