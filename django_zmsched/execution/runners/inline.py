"""Calls a handler in the calling thread, on that thread's connections, as tests need."""

import contextvars
from typing import Any

from asgiref.sync import async_to_sync
from django.db import DatabaseError, connections
from django.db.transaction import TransactionManagementError

from ... import clock, compat
from ...store import db
from ..base import Execution
from ..calls import call_async, call_sync


def is_required() -> bool:
    """Whether handlers must run in this thread, to see its open transaction or in-memory SQLite."""
    return db.in_transaction() or db.vendor().is_private(db.connection())


class Inline:
    """The runner for EAGER, and for the test helpers `drain()` and (in a transaction) `tick()`."""

    def start(self, execution: Execution) -> bool:
        return not execution.records_start or execution.record_start()

    def call(self, execution: Execution) -> None:
        own = contextvars.Context()
        own.run(clock.given.set, clock.given.get())
        connection = db.connection()
        savepoint = connection.savepoint()

        def keep_steps() -> None:
            nonlocal savepoint
            savepoint = connection.savepoint()

        execution.after_checkpoint = keep_steps
        execution.callers_blocks = compat.open_blocks(connection)
        if execution.handler.is_async:
            callers = list(connections.all(initialized_only=True))
            own.run(async_to_sync(_call_with), execution, callers)
        else:
            own.run(call_sync, execution)
        if not savepoint:
            return
        # After a failed query, roll back to the savepoint, so the caller's transaction is usable.
        if compat.clear_rollback_flag(connection) or isinstance(execution.error, DatabaseError):
            execution.error = execution.error or TransactionManagementError(
                "the handler caught a failed query inside the caller's transaction, so all its "
                "writes were rolled back; put that query in transaction.atomic()"
            )
            connection.savepoint_rollback(savepoint)
        connection.savepoint_commit(savepoint)

    def clean_up(self, execution: Execution) -> None:
        """Do nothing, since the connections are the caller's."""


async def _call_with(execution: Execution, callers: list[Any]) -> None:
    """Await the handler, giving it the caller's own connection objects.

    Its queries run on those, so anything that it sets on a connection then applies to them.
    """
    for connection in callers:
        connections[connection.alias] = connection
    await call_async(execution)
