"""Waits for the project to import a library, so that a project without it never loads it."""

import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after(name: str, then: Callable[[], object]) -> None:
    """Call `then` as soon as the package `name` has been imported, which may be now or never."""
    if sys.modules.get(name):
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, *where: Any, **options: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, *where, **options)) and spec.loader:
                spec.loader = _Loader(spec, spec.loader, self._then)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, real: Loader, then: Callable[[], object]) -> None:
        self._spec, self._real, self._then = spec, real, then

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        self._then()
