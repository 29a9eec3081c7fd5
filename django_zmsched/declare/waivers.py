"""Finds the values that may lose their subclass in storage, as their annotation allows it.

A `Counter` passed for `dict[str, int]` may arrive as a dict, since the handler expects no more.
Passed for `Any`, it may not.
"""

from collections.abc import Iterable, Iterator, Set
from functools import cache
from typing import Any

from .. import compat
from . import hints, pydantics
from .comparing import Waiver
from .hints import DICTS, LISTS, SETS, STORABLE, is_a, parts

_Annotated = tuple[Any, Any]


def of(annotated: Iterable[_Annotated]) -> Waiver:
    """Given (value, annotation) pairs, return a test of whether a value may lose its subclass."""

    @cache
    def waived() -> set[int]:
        found, seen, waiting = set(), {}, list(annotated)
        while waiting:
            value, hint = waiting.pop()
            if (pair := (id(value := compat.evaluated(value)), id(hint))) in seen:
                continue
            seen[pair] = value, hint  # Holding both keeps their ids from being reused.
            for kind, args in map(parts, hints.members(hint)):
                if _is_plain_type_of(kind, value):
                    found.add(id(value))
                waiting += _parts(value, kind, args)
        return found

    return lambda value: id(value) in waived()


def _is_plain_type_of(kind: Any, value: Any) -> bool:
    if kind in DICTS or hints.is_typed_dict(kind):
        return isinstance(value, dict)
    if kind in (*LISTS, *SETS):
        return isinstance(value, list | tuple | Set)
    return kind in STORABLE and isinstance(value, int | float if kind is float else kind)


def _parts(value: Any, kind: Any, args: tuple[Any, ...]) -> Iterator[_Annotated]:
    if hints.is_model(kind) and type(value) is kind:
        for name, each in pydantics.values_of(value).items():
            yield each, pydantics.annotation_of(kind, name)
    elif hints.is_dataclass(kind) and type(value) is kind:
        for name, hint in hints.fields_of(kind, args).items():
            yield getattr(value, name, None), hint
    elif hints.is_dataclass(kind) and isinstance(value, dict):
        yield from ((value.get(name), hint) for name, hint in hints.fields_of(kind, args).items())
    elif isinstance(value, dict) and (kind in DICTS or is_a(kind, dict)):
        of_keys, of_value = hints.entries_of(kind, args)
        for key, each in value.items():
            yield from ((key, of_keys), (each, of_value(key)))
    elif isinstance(value, list | tuple | Set) and (kind in (*LISTS, *SETS) or type(value) is kind):
        yield from zip(value, hints.items_of(kind, args, len(value)), strict=True)
