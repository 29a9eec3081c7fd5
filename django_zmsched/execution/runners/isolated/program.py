"""How a child is started: as a new program, and never by a fork.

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

#: This variable gives a child the descriptors of its channel and of the replica's standard error.
DESCRIPTORS = "ZMSCHED_CHILD"
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import boot; boot()"


class Program(NamedTuple):
    command: list[str]
    #: These two are from the replica's start, whatever a handler has changed since.
    directory: str
    environment: Mapping[str, str]
    #: What the child needs before it can set Django up.
    prologue: bytes | None = None

    @classmethod
    def needed_by(
        cls, jobs: Mapping[str, JobSpec], *, same_as_ours: bool = False
    ) -> "Program | None":
        wanted = any(spec.may_be_isolated or spec.handler.adapter.pool for spec in jobs.values())
        if not (wanted and platforms.has_process_groups()):
            return None
        if same_as_ours:  # Under `runscheduler`, all that `manage.py` does must hold in a child.
            return cls([sys.executable, *sys.orig_argv[1:]], os.getcwd(), dict(os.environ))
        # Any other program, such as a test run, must not start again. The child gets its settings.
        module, changed = compat.changed_settings()
        # A test runner renames databases in place. Without the names, a child would use real ones.
        names = {alias: connections[alias].settings_dict["NAME"] for alias in connections}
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
    """Take over a child's descriptors, and hide them from the processes that a handler starts."""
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
