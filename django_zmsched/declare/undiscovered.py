"""Names the jobs and schedules that are declared, but that no replica would find."""

import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from django.apps import apps

from . import origins
from .registry import Registry

_IMPORTS_US = re.compile(rb"^\s*(from|import) django_zmsched\b", re.MULTILINE)
_DECORATED = re.compile(rb"^\s*@(django_zmsched\.)?(job|cron|interval|rrule)\b", re.MULTILINE)


class Miss(NamedTuple):
    what: str
    remedy: str


def find(registry: Registry) -> list[Miss]:
    return list(dict.fromkeys([*_declared(registry), *_never_imported()]))


def _declared(registry: Registry) -> Iterator[Miss]:
    for origin in origins.noted():
        if origin in registry.origins:
            continue
        importer = origin.declared_in
        is_ours = importer in registry.modules or origins.is_project_code(importer)
        module_name = importer if is_ours else origin.module_name
        what = f"The {origin.kind} {origin.name} in {module_name} will never run"
        if module_name in registry.modules:
            yield Miss(
                f"{what}, because no name in that module refers to it.",
                "Give it a name of its own there, as with globals()[name] = function in a loop or "
                "a factory; a list is not searched. A decorator above it needs functools.wraps.",
            )
        else:
            yield Miss(f"{what}, because discovery does not reach it.", _add(module_name))


def _never_imported() -> Iterator[Miss]:
    """Find declarations in modules that nothing has imported yet, such as one used by views.

    The source is searched as text, since importing it might have side effects.
    """
    installed = [sysconfig.get_path(each) for each in ("purelib", "platlib")]
    for app in apps.get_app_configs():
        if app.name == "django_zmsched" or any(map(Path(app.path).is_relative_to, installed)):
            continue
        for name, path in _modules(app.name, Path(app.path)):
            if name in sys.modules or not origins.is_project_code(name):
                continue
            source = path.read_bytes()
            if _IMPORTS_US.search(source) and _DECORATED.search(source):
                what = f"The jobs or schedules in {name} will never run"
                yield Miss(f"{what}, because nothing imports it.", _add(name))


def _modules(package: str, folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.glob("*.py")):
        if path.is_file():
            yield package if path.stem == "__init__" else f"{package}.{path.stem}", path
    for marker in sorted(folder.glob("*/__init__.py")):
        if marker.parent.name != "migrations":
            yield from _modules(f"{package}.{marker.parent.name}", marker.parent)


def _add(module_name: str) -> str:
    return f"Add {module_name!r} to ZMSCHED['MODULES'] beside 'tasks', or import it from tasks.py."
