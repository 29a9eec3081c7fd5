"""Holds every use of a private name of Django or asgiref, or of a connection's inner state.

Each use has a test, to catch upgrades. Elsewhere, only `store.vendors` looks inside a connection.
"""

import gettext
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.conf import global_settings, settings
from django.core.cache.backends.redis import RedisCache
from django.db import connections
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.utils import autoreload, translation
from django.utils.functional import LazyObject, empty
from django.utils.translation import trans_real


def new_connection(alias: str) -> Any:
    """Return an unopened connection, whose settings can change without affecting other threads."""
    connection: Any = connections.create_connection(alias)
    options = dict(connection.settings_dict["OPTIONS"])
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return connection


def discard(connection: Any) -> None:
    """Close a connection in whatever state, so that its next use opens a new one."""
    if connection.settings_dict["OPTIONS"].get("pool"):
        with suppress(Exception):  # Django's close() alone would put it back in the pool.
            connection.connection.close()
    with suppress(Exception):
        connection.close()
    connection.connection = None
    connection.in_atomic_block = connection.needs_rollback = False
    connection.closed_in_transaction = False
    connection.savepoint_ids, connection.atomic_blocks, connection.run_on_commit = [], [], []


def close_cache(cache: Any) -> None:
    """Close a cache's connections. Its next use opens new ones."""
    cache.close()
    # Django's Redis backend ignores `close()`. It has a client once it has been used.
    if isinstance(cache, RedisCache) and (client := vars(cache).get("_cache")):
        for pool in client._pools.values():
            pool.disconnect(inuse_connections=False)


def around_connect(connection: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    connection.connect = partial(wrapper, connection.connect)


def wrap_statements(connection: Any, wrapper: Callable[..., Any]) -> None:
    """Install `wrapper` as `execute_wrapper()` does, but for as long as the connection lives."""
    connection.execute_wrappers.insert(0, wrapper)


class _UnpatchedCursor(CursorWrapper):
    def execute(self, sql: Any, params: Any = None) -> Any:
        own: Any = self
        return own._execute_with_wrappers(sql, params, False, own._execute)

    def executemany(self, sql: Any, param_list: Any) -> Any:
        own: Any = self
        return own._execute_with_wrappers(sql, param_list, True, own._executemany)


class _UnpatchedDebugCursor(CursorDebugWrapper, _UnpatchedCursor):
    pass


def hide_from_tracers(connection: Any) -> None:
    """Bypass Sentry's patch of Django's cursor, or Sentry would trace all our polling queries."""
    connection.make_cursor = partial(_UnpatchedCursor, db=connection)
    connection.make_debug_cursor = partial(_UnpatchedDebugCursor, db=connection)


def untraced(cursor: Any) -> Any:
    """Return a wrapper of the same cursor whose statements Sentry does not see."""
    kind = _UnpatchedDebugCursor if isinstance(cursor, CursorDebugWrapper) else _UnpatchedCursor
    return kind(cursor.cursor, cursor.db)


def share_between_threads(connection: Any) -> None:
    connection.inc_thread_sharing()


def evaluated(value: Any) -> Any:
    """Return the object behind a lazy object. Any other value is returned as it is."""
    while issubclass(type(value), LazyObject):
        if value._wrapped is empty:
            value._setup()
        value = value._wrapped
    return value


def stand_in(current: Callable[[], Any]) -> Any:
    """Return a proxy like `SimpleLazyObject`, except that it calls `current` at every use."""
    return type("StandIn", (LazyObject,), {"_wrapped": property(lambda _: current())})()


def forget_queries(connection: Any) -> None:
    """Clear the query log, which under DEBUG would hold the last 9,000 queries in memory."""
    connection.queries_log.clear()


def is_past_max_age(connection: Any, monotonic_now: float) -> bool:
    return bool(connection.settings_dict["CONN_MAX_AGE"] and monotonic_now >= connection.close_at)


def had_errors(connection: Any) -> bool:
    """Whether the connection has had a database error, other than a data or integrity error."""
    return bool(connection.errors_occurred)


def fetch_iterators_whole(connection: Any) -> None:
    connection.features.can_use_chunked_reads = False


def in_atomic_block(connection: Any) -> bool:
    return bool(connection.in_atomic_block)


def commits_at_once(connection: Any) -> bool:
    """Whether each statement commits immediately. This check does not open the connection."""
    return bool(connection.autocommit and not connection.in_atomic_block)


def has_usual_autocommit(connection: Any) -> bool:
    return bool(connection.autocommit == connection.settings_dict["AUTOCOMMIT"])


def driver(connection: Any) -> Any:
    return connection.connection


def pool_size(connection: Any) -> int:
    return int(connection.pool.max_size)


def drop_from_pool(connection: Any) -> None:
    """Close the driver's connection, so that Django's pool replaces it."""
    connection.connection.close()
    connection.pool.putconn(connection.connection)
    connection.connection = None


def in_own_transaction(connection: Any) -> bool:
    """Whether an `atomic()` block is open, not counting those that Django's TestCase opens."""
    return not all(block._from_testcase for block in connection.atomic_blocks)


def testcase_blocks(connection: Any) -> int:
    return sum(block._from_testcase for block in connection.atomic_blocks)


class _TransactionEnd:
    """Wraps a method of the connection, so as to run callbacks when a transaction ends.

    The method is the last one that the outermost `atomic()` block calls on exit.
    """

    def __init__(self, connection: Any, method: str) -> None:
        self._connection, self._method = connection, method
        self._real, self._depth = getattr(connection, method), testcase_blocks(connection)
        self.callbacks: list[Callable[[], object]] = []

    def __call__(self, *args: Any, **options: Any) -> None:
        depth = open_blocks(self._connection)
        if depth <= self._depth:
            delattr(self._connection, self._method)
        self._real(*args, **options)
        for callback in self.callbacks if depth == self._depth else ():
            callback()


def after_transaction(connection: Any, callback: Callable[[], object]) -> None:
    """Call `callback` after the transaction commits or rolls back, ignoring TestCase's blocks."""
    method = "savepoint_commit" if testcase_blocks(connection) else "set_autocommit"
    if not isinstance(getattr(connection, method), _TransactionEnd):
        setattr(connection, method, _TransactionEnd(connection, method))
    getattr(connection, method).callbacks.append(callback)


def open_blocks(connection: Any) -> int:
    return len(connection.atomic_blocks)


def commits_on_exit(connection: Any) -> bool:
    """Whether leaving the current `atomic()` block will commit the transaction."""
    return len(connection.atomic_blocks) == 1 and bool(connection.commit_on_exit)


def awaits_commit(connection: Any, hook: Callable[[], object]) -> bool:
    return hook in commit_hooks(connection)


def clear_rollback_flag(connection: Any) -> bool:
    """Clear `needs_rollback`, even outside `atomic()`, and return whether it was set."""
    was_set, connection.needs_rollback = connection.needs_rollback, False
    return bool(was_set)


def sql_of(queryset: Any) -> tuple[str, tuple[Any, ...]]:
    sql, params = queryset.query.get_compiler(queryset.db).as_sql()
    return sql, tuple(params)


class SyncCalls:
    """Runs an asyncio task's `sync_to_async` calls on `executor`.

    The same goes for any asyncio tasks that it starts.
    """

    def __init__(self, executor: Executor) -> None:
        self._context = ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[self._context] = executor

    def adopt_task(self) -> None:
        SyncToAsync.thread_sensitive_context.set(self._context)


@contextmanager
def untranslated() -> Iterator[None]:
    """Turn translation off, but keep the language prefix that `reverse()` puts in URLs.

    Django's `translation.override(None)` would lose that prefix.
    """
    language, nothing = translation.get_language(), gettext.NullTranslations()
    vars(nothing)["to_language"] = lambda: language
    active = vars(trans_real)["_active"]
    outer = getattr(active, "value", None)
    try:
        with translation.override(language):
            active.value = nothing
            yield
    finally:
        if outer:  # `override` has turned translation on, even if the caller had turned it off.
            active.value = outer


def own_command_line() -> list[str]:
    """Return the arguments that start this program again."""
    return [os.fspath(each) for each in autoreload.get_child_arguments()]


def changed_settings() -> tuple[str | None, dict[str, Any]]:
    """Return the settings module's name, and the settings that were changed at run time."""
    layers = [evaluated(settings)]
    while hasattr(layers[0], "default_settings"):
        layers.insert(0, layers[0].default_settings)
    module = getattr(layers[0], "SETTINGS_MODULE", None)
    original = vars(global_settings) | (vars(import_module(module)) if module else {})
    current = {name: value for each in layers for name, value in vars(each).items()}
    return module, {
        name: value
        for name, value in current.items()
        if name.isupper() and name != "SETTINGS_MODULE" and original.get(name, empty) is not value
    }


def wait_for_code_change(main_thread: Any) -> None:
    with suppress(SystemExit):  # That is how Django's reloader says that a file changed.
        autoreload.StatReloader().run(main_thread)


def owns_process(command: object) -> bool:
    """Whether a management command was started from the command line, not by `call_command`."""
    return bool(getattr(command, "_called_from_command_line", False))


def commit_hooks(connection: Any) -> list[Callable[[], object]]:
    return [hook for _, hook, _ in connection.run_on_commit]


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Like `inspect.signature`, but on Python 3.14+ an undefined name in a hint is no error."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, **_lenient("annotation_format")
    )


def annotations(cls: type) -> dict[str, Any]:
    return inspect.get_annotations(cls, **_lenient("format"))


def _lenient(option: str) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return {option: Format.FORWARDREF}
    return {}
