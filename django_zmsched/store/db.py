import functools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import chain
from typing import Any, ParamSpec, TypeVar

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections, models, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.functions import Concat
from django.db.models.lookups import Exact
from django.db.transaction import TransactionManagementError

from .. import clock, compat, conf
from ..declare import registry
from ..models import Job
from . import clock_steps, vendors
from .turnstile import Turnstile
from .vendors.state import state_of

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=models.Model)

#: The most rows that one statement handles. Old versions of SQLite allow only 999 parameters.
BATCH = 900
#: A statement takes no more rows once their payloads add up to this many bytes.
BATCH_BYTES = 4_000_000
_turnstile = Turnstile()


@conf.cached
def alias() -> str:
    if not django_settings.USE_TZ:
        raise ImproperlyConfigured(registry.NEEDS_USE_TZ)
    connection = connections[name := router.db_for_write(Job)]
    if problem := vendors.driver_problem(connection) or zone_problem(connection):
        raise ImproperlyConfigured(problem)
    return name


def zone_problem(connection: BaseDatabaseWrapper) -> str:
    """Say why the connection's time zone is unsafe for storing local times, or return ""."""
    zone, start = connection.timezone, datetime.now(UTC)
    offsets = {(start + timedelta(weeks=n)).astimezone(zone).utcoffset() for n in range(53)}
    vendor = vendors.if_supported(connection)
    if not zone or (vendor and vendor.stores_instants) or len(offsets) == 1:
        return ""
    return (
        f"DATABASES[{connection.alias!r}] has the TIME_ZONE {zone}, so it stores local times, "
        "which name two instants when the clocks go back. Remove it, or route django_zmsched to "
        "an alias without it."
    )


def connection() -> BaseDatabaseWrapper:
    return connections[alias()]


def vendor() -> vendors.base.Vendor:
    return vendors.of(connection())


def rows(model: type[M]) -> models.QuerySet[M]:
    """Return a model's rows on the primary database, since a read replica may be out of date."""
    return model._default_manager.using(alias())


def slices(items: Sequence[T], size: int | None = None) -> Iterator[Sequence[T]]:
    size = size or BATCH
    return (items[start : start + size] for start in range(0, len(items), size))


def up_to_bytes(sized: Iterable[Sequence[Any]]) -> list[Any]:
    """Given (item, bytes) pairs, return the first items, until they have reached `BATCH_BYTES`."""
    items, room = [], BATCH_BYTES
    for item, size in sized:
        items.append(item)
        if (room := room - (size or 0)) <= 0:
            break
    return items


def unindexed(column: str) -> Concat:
    """Return a text column in a form that no index has, so that rows are found by other columns.

    An index of running jobs, say, looks empty to PostgreSQL's planner. Yet under an old snapshot it
    has an entry for every job that has run.
    """
    return Concat(column, models.Value(""), output_field=models.CharField())


def still(state: str) -> Exact:
    """Return a filter on the state of rows that are to be found by another column."""
    return Exact(unindexed("state"), state)


def lock_available(queryset: models.QuerySet[M]) -> models.QuerySet[M]:
    """Lock the rows that nobody else has locked, and skip the others without waiting."""
    return queryset.select_for_update(skip_locked=True)


def injected_now() -> datetime | None:
    injected = clock.current()
    return None if injected is clock.SYSTEM else injected.now().astimezone(UTC)


def now() -> datetime:
    current: datetime = now_and()[0]
    return current


def now_and(*subqueries: str, params: Sequence[Any] = ()) -> tuple[Any, ...]:
    """Return the database's time and the instant that each subquery selects, in one round trip."""
    injected = injected_now()
    if injected and not subqueries:
        return (injected,)
    own, asked_at = connection(), time.monotonic()
    its_vendor = vendors.of(own)
    read = its_vendor.row_by_index if subqueries else vendors.base.row
    current, *others = read(own, f"SELECT {', '.join([its_vendor.now, *subqueries])}", params)
    current = _aware(current, UTC)
    if current and in_loop():
        clock_steps.note_reading(asked_at, current, time.monotonic())
    return injected or current, *(_aware(each, own.timezone) for each in others)


def _aware(value: datetime | str | None, zone: tzinfo | None) -> datetime | None:
    if value is None:
        return None
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return (value if value.tzinfo else value.replace(tzinfo=zone)).astimezone(UTC)


@contextmanager
def write(*, savepoint: bool = True) -> Iterator[None]:
    """Open a write transaction on our tables' database, or join the caller's."""
    own: Any = connection()
    its_vendor = vendors.of(own)
    role = None if compat.in_atomic_block(own) else state_of(own).role
    turn = _turnstile.turn() if role and its_vendor.has_one_writer else nullcontext()
    with turn, transaction.atomic(own.alias, savepoint):
        its_vendor.take_write_lock(own)
        if role == "loop":
            its_vendor.limit_idling(own, state_of(own).lease)
        yield


@contextmanager
def rehearsal() -> Iterator[None]:
    """Run the block in a transaction and roll it back, to see whether its writes would succeed."""
    with write():
        yield
        connection().set_rollback(True)


def savepoint_if_needed() -> AbstractContextManager[None]:
    """Guard a statement with a savepoint, if its failure would spoil an open transaction."""
    return transaction.atomic(alias()) if in_transaction() else nullcontext()


def in_transaction() -> bool:
    return compat.in_atomic_block(connection())


def in_loop() -> bool:
    """Whether this thread is one of our background loops, which have private connections."""
    return state_of(connection()).role == "loop"


def require_transaction(method: str) -> None:
    # A TestCase's own transaction does not count, so that a test fails where production would.
    if not compat.in_own_transaction(connection()):
        raise TransactionManagementError(
            f"{method} must be called inside transaction.atomic(using={alias()!r}), "
            "together with the effect that it guards"
        )


def execute(sql: str, params: Sequence[Any] = ()) -> int:
    return vendors.base.execute(connection(), sql, params)


def stored_instant(instant: datetime) -> Any:
    return connection().ops.adapt_datetimefield_value(instant)


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Retry a function after a deadlock or a busy SQLite file, unless inside a transaction."""

    @functools.wraps(function)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + 60
        while True:
            try:
                return function(*args, **kwargs)
            except OperationalError as error:
                ours = compat.commits_at_once(connection())
                contended = vendor().classify(error) == "contention"
                if not (ours and contended) or time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0.001, 0.02))

    return attempt


def transactional(function: Callable[P, T]) -> Callable[P, T]:
    return retried(write()(function))


def update_each(instances: Sequence[models.Model], names: Sequence[str]) -> None:
    """Save these fields of locked rows. Django's `bulk_update` is too slow, at 1 ms a row."""
    if instances:
        vendor().update_each(connection(), instances, [*map(instances[0]._meta.get_field, names)])


def insert_values(model: type[models.Model], columns: str, values: Sequence[Sequence[Any]]) -> None:
    """Insert rows whose values are as the driver takes them. It is quicker than `bulk_create`."""
    width = columns.count(",") + 1
    row = f"({', '.join(['%s'] * width)})"
    for some in slices(values, BATCH // width):
        insert = (
            f"INSERT INTO {model._meta.db_table} ({columns}) VALUES {', '.join([row] * len(some))}"
        )
        execute(insert, [*chain(*some)])


def upsert(row: models.Model, columns: Sequence[str]) -> None:
    """Insert the row, or set these columns of the one that has its primary key."""
    # MySQL finds the conflicting column by itself, and refuses to be told.
    target = ["pk"] if connection().features.supports_update_conflicts_with_target else None
    rows(type(row)).bulk_create(
        [row], update_conflicts=True, update_fields=columns, unique_fields=target
    )


def distinct(queryset: models.QuerySet[Any], column: str, after: Any = None) -> Iterator[Any]:
    """Yield the distinct values of an indexed column, by one seek each instead of a scan."""
    values = queryset.order_by(column).values_list(column, flat=True)
    while True:
        rest = values if after is None else values.filter(**{f"{column}__gt": after})
        if (after := rest.first()) is None:
            return
        yield after
