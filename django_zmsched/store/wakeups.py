"""Tells workers that there may be work. Polling finds it anyway; this only makes it quicker."""

import os
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from django.db import Error

from .. import compat, conf
from . import db

CHANNEL = "django_zmsched"
#: A process sends at most one NOTIFY for each value of `only_ready` in this many seconds, and drops
#: the rest. To make up for that, a worker checks for jobs twice after each NOTIFY it receives.
QUIET = 0.005

#: Callbacks that wake this process's own workers without a NOTIFY. Each is passed `only_ready`.
local: set[Callable[[bool], object]] = set()
_sent_at = {False: 0.0, True: 0.0}
_RANDOM = secrets.token_hex(8)


def announce(*, only_ready: bool = False) -> None:
    """Wake the workers once the current transaction has committed.

    The NOTIFY is not sent inside the transaction, since PostgreSQL commits transactions that
    contain one only one at a time. Pass `only_ready` if there are jobs to claim, but nothing new
    for housekeeping.
    """
    connection, send = db.connection(), _SEND[only_ready]
    if compat.in_atomic_block(connection):
        if not compat.awaits_commit(connection, send):
            connection.on_commit(send)
    elif compat.commits_at_once(connection):
        send()


def read(payloads: Iterable[str]) -> set[bool]:
    """Read the NOTIFY payloads that other processes have sent, and ignore our own.

    In the result, True means that there are only jobs to claim, and False any other kind of work.
    """
    return {each.startswith("ready ") for each in payloads if not each.endswith(_sender())}


def _sender() -> str:
    return f"{_RANDOM}-{os.getpid()}"


def tell_local(only_ready: bool) -> None:
    for wake in tuple(local):
        wake(only_ready)


def _send(only_ready: bool) -> None:
    tell_local(only_ready)
    if (
        time.monotonic() - _sent_at[only_ready] > QUIET
        and db.vendor().has_notifications
        and conf.settings().listen
    ):
        _sent_at[only_ready] = time.monotonic()
        # The job is committed. An error here must not make the caller think that it is not.
        with suppress(Error):
            db.execute(f"NOTIFY {CHANNEL}, '{'ready' if only_ready else 'any'} {_sender()}'")


_SEND = {only_ready: partial(_send, only_ready) for only_ready in (False, True)}
