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
#: A process sends at most one NOTIFY of a kind in this many seconds. To make up for those that are
#: dropped, a worker checks for jobs a second time after each one that it receives.
QUIET = 0.005

#: Callbacks that wake this process's own workers without a NOTIFY. Each is passed `only_ready`.
local: set[Callable[[bool], object]] = set()
_sent_at = {False: 0.0, True: 0.0}
_RANDOM = secrets.token_hex(8)


def announce(*, only_ready: bool = False) -> None:
    """Wake the workers after the commit, since a NOTIFY before it would serialize commits.

    Pass `only_ready` if there are jobs to claim, but nothing new for housekeeping.
    """
    connection, send = db.connection(), _SEND[only_ready]
    if compat.in_atomic_block(connection):
        if not compat.awaits_commit(connection, send):
            connection.on_commit(send)
    elif compat.commits_at_once(connection):
        send()


def read(payloads: Iterable[str]) -> set[bool]:
    """Return the `only_ready` flags in these NOTIFY payloads, ignoring this process's own."""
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
