"""Stores a job so that a rollback of the caller's transaction does not take it away."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from django.db import Error

from ... import compat, conf
from ...common.logs import logger
from ...declare.prepared import Prepared
from ...models import Job
from ...store import connections, db
from .adoption import Adoption
from .messages import TaskMessage
from .options import UNLOCK

#: These packages take a lock in `apply_async` that only the task's run releases. Their tasks must
#: therefore survive a rollback, or the lock would stay held.
_LOCKING = ("celery_once", "celery_singleton")


def applies(adoption: Adoption, message: TaskMessage) -> bool:
    """Whether a message is sent inside a transaction, and has to survive its rollback."""
    # With EAGER the task runs at once, and must not run again after a rollback.
    if conf.settings().eager or not compat.in_own_transaction(db.connection()):
        return False
    name = message.headers["task"]
    bases = type(adoption.app.tasks.get(name)).__mro__
    if any(each.__module__.partition(".")[0] in _LOCKING for each in bases):
        return True
    names = [name, *_bodies(message)] if adoption.immediate else []
    return any(fnmatchcase(each, pattern) for pattern in adoption.immediate for each in names)


def _bodies(message: TaskMessage) -> Iterator[str]:
    """Yield the task names of the chord callbacks that wait for this message's task."""
    last_of_chain = (message.canvas.get("chain") or [{}])[0]
    body = message.canvas.get("chord") or last_of_chain.get("options", {}).get("chord")
    body = message.args[1] if message.headers["task"] == UNLOCK else body
    while body:
        yield body["task"]
        body = body["options"].get("chord")


def store(prepared: Prepared, insert: Callable[[], object]) -> None:
    callers = db.connection()
    # A second connection would block on SQLite, and its write would outlive a TestCase. There,
    # insert in the caller's transaction, and insert again afterwards if that rolled back.
    if db.vendor().has_one_writer or compat.testcase_blocks(callers):
        compat.after_transaction(callers, partial(_store_if_missing, prepared, insert))
        # Ignore a database error: the caller's transaction may be broken already, and the callback
        # above inserts the job after the rollback.
        with suppress(Error), db.savepoint_if_needed():
            insert()
    else:
        with connections.brief(conf.settings().lease):
            insert()


def _store_if_missing(prepared: Prepared, insert: Callable[[], object]) -> None:
    try:
        if not db.rows(Job).filter(pk=prepared.id).exists():
            insert()
    except Error:  # Raising would hide the error that caused the rollback.
        logger.exception("Task %s could not be stored after its transaction", prepared.name)
