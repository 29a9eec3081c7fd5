"""Remembers where jobs and schedules were declared, so that a check can name undiscovered ones."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType

from django.apps import apps

from .. import conf


@dataclass(frozen=True, eq=False)
class Origin:
    """Records one use of `@job`, `@cron`, `@interval` or `@rrule`."""

    kind: str
    name: str
    module_name: str
    module: ModuleType | None
    #: The module whose import ran the decorator. The function may come from another module.
    declared_in: str


#: Declarations are recorded in `_early` while Django is being set up, and in `_later` afterwards.
_early: list[Origin] = []
_later: list[Origin] = []
#: Declarations made outside the apps while we search for jobs. A change of settings clears them.
_during_discovery: Callable[[], list[Origin]] = conf.cached(list)
_discovering: ContextVar[bool] = ContextVar("zmsched_discovering", default=False)


def note(kind: str, name: str, target: object) -> Origin:
    module_name = str(getattr(target, "__module__", ""))
    declared_in = _importing() or module_name
    origin = Origin(kind, name, module_name, sys.modules.get(module_name), declared_in)
    if not apps.ready:
        _early.append(origin)
    elif is_project_code(module_name):
        _later.append(origin)
    elif _discovering.get():
        _during_discovery().append(origin)
    # Otherwise a test or script declared it, for its own scheduler, so it is not recorded.
    return origin


def _importing() -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


@contextmanager
def discovering() -> Iterator[None]:
    previous = _discovering.set(True)
    try:
        yield
    finally:
        _discovering.reset(previous)


def is_project_code(module_name: str) -> bool:
    parts = module_name.split(".")
    is_test = any(p in ("test", "tests", "conftest") or p.startswith("test_") for p in parts)
    return not is_test and apps.get_containing_app_config(module_name) is not None


def noted() -> list[Origin]:
    """Return the recorded declarations, except those of unloaded modules and removed apps."""
    later = [each for each in _later if is_project_code(each.module_name)]
    every = [*_early, *later, *_during_discovery()]
    return [each for each in every if sys.modules.get(each.module_name) is each.module]
