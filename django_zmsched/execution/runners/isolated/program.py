"""Starts an isolated job's process as a new Python program, and never by a fork.

A project's imports may start threads and open sockets, which a fork would break or share.
"""

import os
import pickle
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .... import compat
from ....declare.jobspec import JobSpec
from . import platforms

#: This environment variable gives a child process two descriptors: its socket, and our stderr.
DESCRIPTORS = "ZMSCHED_CHILD"
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import boot; boot()"


class Program(NamedTuple):
    command: list[str]
    #: The working directory and environment that the replica had when it started. They are saved
    #: because a handler may change them later.
    directory: str
    environment: Mapping[str, str]
    #: The pickled settings that the child process needs to set Django up, unless it runs manage.py.
    prologue: bytes | None = None

    @classmethod
    def needed_by(
        cls, jobs: Mapping[str, JobSpec], *, same_as_ours: bool = False
    ) -> "Program | None":
        wanted = any(spec.may_be_isolated or spec.handler.adapter.pool for spec in jobs.values())
        if not (wanted and platforms.has_process_groups()):
            return None
        if same_as_ours:  # Rerun our own command, so the child gets all of manage.py's setup.
            return cls([sys.executable, *sys.orig_argv[1:]], os.getcwd(), dict(os.environ))
        # Our process is some other program, such as a test run, which is not safe to run again. So
        # start a plain Python process, and pass it our Django settings.
        module, changed = compat.changed_settings()
        # Pass on the database names too, or under a test runner the child would use the real ones.
        names = {alias: database["NAME"] for alias, database in connections.settings.items()}
        prologue = module, dict(map(_pickled, changed.items())), names
        command = [sys.executable, "-c", _BOOT, *map(os.fspath, sys.path)]
        return cls(command, os.getcwd(), dict(os.environ), pickle.dumps(prologue))


def _pickled(setting: tuple[str, Any]) -> tuple[str, bytes]:
    name, value = setting
    try:
        return name, pickle.dumps(value)
    except Exception as error:
        raise ImproperlyConfigured(
            f"the setting {name} cannot be passed to an isolated job's process: {error}"
        ) from None


def inherited() -> tuple[Connection, int]:
    """Open the child's socket to the replica, and hide it from the handler's subprocesses."""
    channel, stderr = map(int, os.environ.pop(DESCRIPTORS).split())
    os.set_inheritable(channel, False)
    return Connection(channel), stderr


def boot() -> None:
    channel, stderr = inherited()
    module, pickled, names = pickle.loads(channel.recv_bytes())
    changed = {name: pickle.loads(value) for name, value in pickled.items()}
    if module:
        os.environ["DJANGO_SETTINGS_MODULE"] = module
    else:
        settings.configure()
    for name, value in changed.items():
        setattr(settings, name, value)
    for alias, name in names.items():
        settings.DATABASES[alias]["NAME"] = name
    django.setup()
    from .serving import serve

    serve(channel, stderr)
