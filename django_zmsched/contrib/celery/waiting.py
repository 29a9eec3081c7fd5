"""Waits for a Celery result, and raises if the caller's open transaction makes the wait endless."""

import time
from collections.abc import Callable
from typing import Any

from celery import exceptions, states
from django.db.transaction import TransactionManagementError

from ... import compat
from ...store import db
from . import task_states

_INTERVAL = 0.05


def wait(
    read: Callable[[str], Any], task_id: str, timeout: float | None, on_interval: Any = None
) -> Any:
    """Poll until a task is ready. Celery's own loop ignores query time and overruns the timeout."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        meta = read(task_id)
        # Call `on_interval` even if the task is ready. Celery uses it to raise the error of an
        # earlier task in the chain, and that error takes priority over this task's result.
        if on_interval:
            on_interval()
        if meta["status"] in states.READY_STATES:
            return meta
        if deadline is None and _is_uncommitted(task_id):
            raise TransactionManagementError(
                f"get() would wait for ever: task {task_id} cannot start until this transaction "
                "commits; wait after the commit or, in a test, call drain() first"
            )
        left = _INTERVAL if deadline is None else deadline - time.monotonic()
        if left <= 0:
            raise exceptions.TimeoutError("The operation timed out.")
        time.sleep(min(left, _INTERVAL))


class _Sent(set[str]):
    """Holds the ids of the tasks sent in the current transaction.

    It is registered as a commit hook that does nothing, so that Django discards it when the
    transaction ends.
    """

    def __call__(self) -> None:
        pass


def note_sent(task_id: str) -> None:
    if compat.in_atomic_block(connection := db.connection()):
        if (sent := _sent()) is None:
            connection.on_commit(sent := _Sent())
        sent.add(task_id)


def _sent() -> _Sent | None:
    hooks = compat.commit_hooks(db.connection())
    return next((each for each in hooks if isinstance(each, _Sent)), None)


def _is_uncommitted(task_id: str) -> bool:
    """Whether the task cannot start until the current transaction commits.

    That is so if it was sent in this transaction. A task that has no job counts too, since it may
    be a later step of a chain that was sent in this transaction.
    """
    sent = _sent()
    return sent is not None and (task_id in sent or task_states.newest_job(task_id) is None)
