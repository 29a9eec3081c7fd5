"""Reads annotations, for `shapes` to follow."""

import dataclasses
import inspect
import sys
from collections import abc
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from .. import compat

SETS = (set, frozenset, abc.Set, abc.MutableSet)
LISTS = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
DICTS = (dict, abc.Mapping, abc.MutableMapping)
#: Stands for the parameter that takes `**kwargs`.
OTHERS = "**"


def of_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """By name. It is empty if none of them matters."""
    names = _names_seen_by(function)
    hints = {
        OTHERS if each.kind is each.VAR_KEYWORD else name: _resolved(each.annotation, names)
        for name, each in compat.signature(function).parameters.items()
        if name != "ctx"
    }
    return hints if any(matters(hint) for hint in hints.values()) else {}


def of_result(function: Callable[..., Any]) -> Any:
    """Return its return annotation, or Any if it has none that can be read."""
    hint = compat.signature(function).return_annotation
    return Any if hint is inspect.Signature.empty else _resolved(hint, _names_seen_by(function))


def _names_seen_by(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return _names_around(inner)


def _names_around(defined: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(defined, "__module__", ""))
    return vars(module) if module else {}


def _resolved(hint: Any, names: dict[str, Any]) -> Any:
    """One at a time, so that a name which only the type checker imports spoils no other."""
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": hint}), names)["it"]
    except Exception:
        return Any


def parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Its class or form, and its arguments, from behind any alias."""
    while True:
        if get_origin(hint) is Annotated:
            hint = get_args(hint)[0]
        elif type(hint).__name__ in ("NewType", "TypeAliasType"):
            try:
                hint = getattr(hint, "__supertype__", None) or hint.__value__
            except Exception:  # A `type` statement is evaluated only now.
                hint = Any
        else:
            kind = get_origin(hint) or hint
            return Union if kind is UnionType else kind, get_args(hint)


@cache
def fields_of(kind: Any) -> dict[str, Any]:
    """Of a dataclass, a named tuple or a TypedDict."""
    hints = {
        name: _resolved(hint, {**_names_around(base), base.__name__: base})
        for base in reversed(kind.__mro__)
        for name, hint in compat.annotations(base).items()
    }
    if dataclasses.is_dataclass(kind):
        return {field.name: hints.get(field.name) for field in dataclasses.fields(kind)}
    return {name: hints.get(name) for name in getattr(kind, "_fields", hints)}


def is_a(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def is_typed_dict(kind: Any) -> bool:
    return is_a(kind, dict) and hasattr(kind, "__total__")


def is_named_tuple(kind: Any) -> bool:
    return is_a(kind, tuple) and hasattr(kind, "_fields")


def matters(hint: Any, seen: set[int] | None = None) -> bool:
    """Whether it calls for more than JSON gives back."""
    seen = set() if seen is None else seen
    if id(hint) in seen:  # An alias or a TypedDict may contain itself.
        return False
    seen.add(id(hint))
    kind, args = parts(hint)
    if kind in SETS or is_a(kind, Enum) or is_model(kind) or dataclasses.is_dataclass(kind):
        return True
    if kind is Literal:
        return any(isinstance(each, Enum) for each in args)
    if is_typed_dict(kind) or is_named_tuple(kind):
        return any(matters(each, seen) for each in fields_of(kind).values())
    return kind in (Union, *LISTS, *DICTS) and any(matters(each, seen) for each in args)


def items_of(kind: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """The annotation of each of so many items."""
    if is_named_tuple(kind):
        args = tuple(fields_of(kind).values())
    elif kind is not tuple or not args or args[-1] is ...:
        return [args[0] if args else Any] * count
    return [*args, *[Any] * count][:count]
