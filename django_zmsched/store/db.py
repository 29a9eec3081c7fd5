"""The write alias, its time and its transactions."""

import functools
import math
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, ParamSpec, TypeVar

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections, models, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import TransactionManagementError

from .. import clock, conf, registry
from ..models import Job, Lease

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=models.Model)

#: Rows at a time. With a few more parameters, a statement stays under SQLite's oldest limit.
BATCH = 900
#: Of payloads at a time. A batch ends with the row that takes it past this.
BATCH_BYTES = 4_000_000

NOW = {
    "postgresql": "clock_timestamp()",
    "mysql": "UTC_TIMESTAMP(6)",
    "sqlite": "strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now')",
}


@conf.cached
def alias() -> str:
    if not django_settings.USE_TZ:
        raise ImproperlyConfigured(registry.NEEDS_USE_TZ)
    if problem := zone_problem(connections[name := router.db_for_write(Job)]):
        raise ImproperlyConfigured(problem)
    return name


def zone_problem(link: BaseDatabaseWrapper) -> str:
    """Only PostgreSQL stores instants. The others get wall times in the connection's zone."""
    zone, start = link.timezone, datetime.now(UTC)
    offsets = {(start + timedelta(weeks=n)).astimezone(zone).utcoffset() for n in range(53)}
    if not zone or link.vendor == "postgresql" or len(offsets) == 1:
        return ""
    return (
        f"DATABASES[{link.alias!r}] has the TIME_ZONE {zone}, so it stores local times, which "
        "name two instants when the clocks go back. Remove it, or route django_zmsched to an "
        "alias without it."
    )


def connection() -> BaseDatabaseWrapper:
    return connections[alias()]


def rows(model: type[M]) -> models.QuerySet[M]:
    """Reads go to the write alias too: a lagging copy must not decide anything."""
    return model._default_manager.using(alias())


def unlocked(queryset: models.QuerySet[M]) -> models.QuerySet[M]:
    """Lock the rows that nobody else has locked. Our loops come back for the others."""
    return queryset.select_for_update(skip_locked=True)


def injected_now() -> datetime | None:
    injected = clock.current()
    return None if injected is clock.SYSTEM else injected.now().astimezone(UTC)


def now() -> datetime:
    current: datetime = now_and()[0]
    return current


def now_and(*subqueries: str, params: Sequence[Any] = ()) -> tuple[Any, ...]:
    """The database's time, then some scalar subqueries' instants, in one round trip."""
    injected = injected_now()
    if injected and not subqueries:
        return (injected,)
    link = connection()
    with link.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join([NOW[link.vendor], *subqueries])}", list(params))
        current, *others = cursor.fetchone()
    return injected or _aware(current, UTC), *(_aware(each, link.timezone) for each in others)


def _aware(value: datetime | str | None, zone: tzinfo | None) -> datetime | None:
    if value is None:
        return None
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return (value if value.tzinfo else value.replace(tzinfo=zone)).astimezone(UTC)


class _Turnstile:
    """Leaves gaps between our SQLite transactions. Other writers poll, and would starve."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owed = 0.0
        self._left_at = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            self._owed = max(0.0, self._owed - (time.monotonic() - self._left_at))
            if self._owed > 0.02:
                # A waiting SQLite connection looks every 100 ms at the least.
                time.sleep(min(self._owed, 0.11))
                self._owed = 0
            self._entered_at = time.monotonic()
            try:
                yield
            finally:
                self._left_at = time.monotonic()
                self._owed += (self._left_at - self._entered_at) / 2


_turnstile = _Turnstile()


@contextmanager
def write(*, savepoint: bool = True) -> Iterator[None]:
    """A transaction on the write alias, or a part of the caller's."""
    link = connection()
    outermost = not link.in_atomic_block
    paced = link.vendor == "sqlite" and outermost and hasattr(link, "zmsched_role")
    with _turnstile.turn() if paced else nullcontext(), transaction.atomic(link.alias, savepoint):
        if link.vendor == "sqlite":
            # Write first: a transaction that has read fails at once if another writer came between.
            execute(f"DELETE FROM {Lease._meta.db_table} WHERE 0")
        elif outermost and is_loop(link):
            limit_idling(getattr(link, "zmsched_lease", 0))
        yield


def is_loop(link: BaseDatabaseWrapper) -> bool:
    """Whether this is the private connection of one of our loops."""
    return getattr(link, "zmsched_role", None) == "loop"


def idle_limit_sql(lease: float) -> str:
    milliseconds = min(max(int(lease * 1000), 1), 2**31 - 1)
    return f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', true)"


def limit_idling(lease: float) -> None:
    """Have the server end this transaction, and free its locks, if the process freezes in it."""
    link: Any = connection()
    if link.vendor == "postgresql":
        execute(f"SELECT {idle_limit_sql(lease)}")
    elif link.vendor == "mysql" and hasattr(link, "zmsched_role"):
        # It outlasts the transaction, so a slot undoes it after the handler.
        execute(f"SET SESSION {_idle_timeout(link)} = %s", [math.ceil(lease)])
        link.zmsched_idling_limited = True
        if not link.mysql_is_mariadb:
            link.on_commit(lambda: allow_idling(link), robust=True)


def allow_idling(link: Any) -> None:
    if vars(link).pop("zmsched_idling_limited", False):
        with link.cursor() as cursor:
            cursor.execute(f"SET SESSION {_idle_timeout(link)} = DEFAULT")


def _idle_timeout(link: Any) -> str:
    """MySQL has only the one that also ends an idle connection outside a transaction."""
    return "idle_transaction_timeout" if link.mysql_is_mariadb else "wait_timeout"


def require_transaction(method: str) -> None:
    # A TestCase's own transaction does not count, so that a test fails where production would.
    if all(getattr(block, "_from_testcase", False) for block in connection().atomic_blocks):
        raise TransactionManagementError(
            f"{method} must be called inside transaction.atomic(using={alias()!r}), "
            "together with the effect that it guards"
        )


def execute(sql: str, params: Sequence[Any] = ()) -> int:
    with connection().cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)


def _contended(error: OperationalError) -> bool:
    cause = error.__cause__
    if isinstance(cause, sqlite3.Error):
        return cause.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    # Serialization failure and deadlock; then MySQL's deadlock and lock wait timeout.
    return state in ("40001", "40P01") or error.args[:1] in ((1213,), (1205,))


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Repeat after a deadlock or a busy file, unless the transaction is the caller's."""

    @functools.wraps(function)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + 60
        while True:
            try:
                return function(*args, **kwargs)
            except OperationalError as error:
                ours = connection().autocommit and not connection().in_atomic_block
                if not ours or not _contended(error) or time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0.001, 0.02))

    return attempt


def transactional(function: Callable[P, T]) -> Callable[P, T]:
    return retried(write()(function))


def update_each(instances: Sequence[models.Model], names: Sequence[str]) -> None:
    """Save some fields of locked rows. `bulk_update` spends a millisecond a row on its CASEs."""
    if not instances:
        return
    link, meta = connection(), instances[0]._meta
    quote = link.ops.quote_name
    fields: list[Any] = [*map(meta.get_field, names), meta.pk]
    *changes, where = (f"{quote(field.column)} = %s" for field in fields)
    with link.cursor() as cursor:
        cursor.executemany(
            f"UPDATE {quote(meta.db_table)} SET {', '.join(changes)} WHERE {where}",
            [
                [field.get_db_prep_save(getattr(each, field.attname), link) for field in fields]
                for each in instances
            ],
        )


def distinct(queryset: models.QuerySet[Any], column: str) -> Iterator[Any]:
    """The values of an indexed column, by one seek each instead of a scan."""
    values = queryset.order_by(column).values_list(column, flat=True)
    value = values.first()
    while value is not None:
        yield value
        value = values.filter(**{f"{column}__gt": value}).first()
