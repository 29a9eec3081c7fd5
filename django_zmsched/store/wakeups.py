"""Tells workers that there may be work. Polling finds it anyway; this only makes it quicker."""

import time
from collections.abc import Callable
from contextlib import suppress

from django.db import Error

from . import db

CHANNEL = "django_zmsched"
#: At most one NOTIFY leaves a process in this long. A worker looks again this long after each.
QUIET = 0.005

#: The workers of this process, which need no database to hear.
local: set[Callable[[], object]] = set()
_sent_at = 0.0


def announce() -> None:
    """After the commit, because a NOTIFY inside a transaction serialises all such commits."""
    link = db.connection()
    if link.in_atomic_block:
        if not any(hook[1] is _send for hook in link.run_on_commit):
            link.on_commit(_send)
    elif link.autocommit:
        _send()


def _send() -> None:
    global _sent_at
    for wake in tuple(local):
        wake()
    if time.monotonic() - _sent_at > QUIET and db.connection().vendor == "postgresql":
        _sent_at = time.monotonic()
        # The job is committed. An error here must not make the caller think that it is not.
        with suppress(Error):
            db.execute(f"NOTIFY {CHANNEL}")
