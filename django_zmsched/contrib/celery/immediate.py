"""Stores a job so that a rollback of the caller's transaction does not take it away."""

from fnmatch import fnmatchcase
from functools import partial

from django.db import Error

from ... import compat, conf
from ...common.logs import logger
from ...declare.prepared import Prepared
from ...enqueueing import middleware
from ...models import Job
from ...store import connections, db, eager
from ...store.jobs import inserts
from . import waiting
from .adoption import Adoption

#: Their base classes take a lock in `apply_async`, which only the task's run lets go of.
_LOCKING = ("celery_once", "celery_singleton")


def applies(adoption: Adoption, name: str) -> bool:
    """Whether this task is sent in a transaction that it has to survive."""
    bases = type(adoption.app.tasks.get(name)).__mro__
    locks = any(each.__module__.partition(".")[0] in _LOCKING for each in bases)
    if not (locks or any(fnmatchcase(name, pattern) for pattern in adoption.immediate)):
        return False
    # With EAGER it runs before the caller goes on, and must not run again after a rollback.
    return compat.in_own_transaction(db.connection()) and not eager.is_on()


def store(prepared: Prepared, task_id: str) -> None:
    prepared, callers = middleware.outgoing(prepared), db.connection()
    # Another connection would wait for the caller's lock on SQLite, and would outlive a test.
    if db.vendor().has_one_writer or compat.test_blocks(callers):
        inserts.insert(prepared)
        waiting.note_sent(task_id)
        compat.after_transaction(callers, partial(_store_if_rolled_back, prepared))
    else:
        with connections.brief(conf.settings().lease):
            inserts.insert(prepared)


def _store_if_rolled_back(prepared: Prepared) -> None:
    try:
        if not db.rows(Job).filter(pk=prepared.id).exists():
            inserts.insert(prepared)
    except Error:  # Raising it would hide the error that caused the rollback.
        logger.exception("Task %s was rolled back, and could not be stored again", prepared.name)
