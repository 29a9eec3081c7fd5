"""Tells workers that there may be work. Polling finds it anyway; this only makes it quicker."""

import time
from collections.abc import Callable
from contextlib import suppress

from django.db import Error

from .. import compat, conf
from . import db

CHANNEL = "django_zmsched"
#: At most one NOTIFY leaves a process in this long. A worker looks again this long after each.
QUIET = 0.005

#: The workers of this process, which need no database to hear.
local: set[Callable[[], object]] = set()
_sent_at = 0.0


def announce() -> None:
    """After the commit, because a NOTIFY inside a transaction serialises all such commits."""
    connection = db.connection()
    if connection.in_atomic_block:
        if not compat.awaits_commit(connection, _send):
            connection.on_commit(_send)
    elif connection.autocommit:
        _send()


def _send() -> None:
    global _sent_at
    for wake in tuple(local):
        wake()
    if (
        time.monotonic() - _sent_at > QUIET
        and db.vendor().has_notifications
        and conf.settings().listen
    ):
        _sent_at = time.monotonic()
        # The job is committed. An error here must not make the caller think that it is not.
        with suppress(Error):
            db.execute(f"NOTIFY {CHANNEL}")
