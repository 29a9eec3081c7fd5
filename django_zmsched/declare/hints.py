"""Reads type annotations, which decide how arguments and results are stored and loaded."""

import dataclasses
import inspect
import sys
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from functools import cache, partial
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)
from uuid import UUID

from django.utils.datastructures import MultiValueDict

from .. import compat

SETS = (set, frozenset, abc.Set, abc.MutableSet)
LISTS = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
DICTS = (dict, abc.Mapping, abc.MutableMapping)
#: The classes whose instances can be stored, apart from None.
STORABLE = (
    *(bool, int, float, str, Decimal, UUID, datetime, date, time, timedelta),
    *(list, tuple, set, frozenset, dict),
)
#: In a dict that maps parameter names to annotations, this key stands for `**kwargs`.
OTHERS = "**"
#: The most types to visit in one annotation, since a generic alias can nest itself without end.
_MOST_VISITED = 2000


class Need(IntEnum):
    """Says how much conversion an annotation needs after JSON is decoded."""

    NOTHING = 0
    #: The data must be reshaped: into a tuple, a dict with non-string keys, or a subclass.
    FORM = 1
    #: An object has to be built: an enum, a dataclass, a pydantic model or a set.
    OBJECTS = 2


def of_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    names = names_seen_by(function)
    return {
        OTHERS if each.kind is each.VAR_KEYWORD else name: _resolved(each.annotation, names)
        for name, each in compat.signature(function).parameters.items()
        if name != "ctx"
    }


def of_result(function: Callable[..., Any]) -> Any:
    return _resolved(compat.signature(function).return_annotation, names_seen_by(function))


def written_in(function: Callable[..., Any], annotation: str) -> Any:
    """Evaluate the text of an annotation that stands in this function's body."""
    return _resolved(annotation, names_seen_by(function))


def names_seen_by(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return _names_around(inner)


def _names_around(defined: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(defined, "__module__", ""))
    variables = {each.__name__: each for each in getattr(defined, "__type_params__", ())}
    return (vars(module) if module else {}) | variables


def _names_inside(kind: type) -> dict[str, Any]:
    """Return the namespace in which to evaluate a class's string annotations.

    Class attributes are included only if they are types. Otherwise, in a field such as
    `date: date = None`, the annotation `date` would evaluate to the field's default, None.
    """
    types = {
        name: each
        for base in reversed(kind.__mro__)
        for name, each in vars(base).items()
        if isinstance(each, type) or get_origin(each) or _is_alias(each)
    }
    return {**_names_around(kind), kind.__name__: kind, **types}


def _resolved(hint: Any, names: dict[str, Any]) -> Any:
    """Evaluate one annotation, or return Any if that fails, as for a TYPE_CHECKING import."""
    if hint is inspect.Signature.empty:
        return Any
    try:
        # Pass an empty dict as the locals. Without it, `typing` may reuse what the same string
        # annotation evaluated to in another module.
        return get_type_hints(SimpleNamespace(__annotations__={"it": hint}), names, {})["it"]
    except Exception:
        return Any


def _is_alias(hint: Any) -> bool:
    return type(hint).__name__ == "TypeAliasType"


def parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Split an annotation into its class and its arguments, looking through any alias."""
    while type(hint) is not type:
        kind, args = get_origin(hint) or hint, get_args(hint)
        if args and (kind is Annotated or kind is Final):
            hint = args[0]
        elif type(hint).__name__ == "NewType":
            hint = hint.__supertype__
        elif _is_alias(kind):
            hint = _filled(_meaning(kind), dict(zip(kind.__type_params__, args, strict=False)))
        else:
            return Union if kind is UnionType else real(kind), args
    return hint, ()


def real(kind: Any) -> Any:
    """Return the class, or the real one if it is freezegun's stand-in for a date class."""
    return kind.__base__ if getattr(kind, "__module__", "") == "freezegun.api" else kind


@cache
def _meaning(alias: Any) -> Any:
    try:
        return _resolved(alias.__value__, _names_around(alias))
    except Exception:  # The value of `type X = ...` is evaluated lazily, so it can fail here.
        return Any


def _filled(hint: Any, variables: Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and get_origin(hint) and (own := getattr(hint, "__parameters__", ())):
        try:
            return hint[tuple(variables.get(each, each) for each in own)]
        except TypeError:
            return hint
    return hint


def members(hint: Any) -> list[Any]:
    """Return the members of a union, flattened, or `[hint]` if it is not a union."""
    kind, args = parts(hint)
    return [each for arg in args for each in members(arg)] if kind is Union else [hint]


def label(hint: Any, levels: int = 4) -> str:
    """Return a name for a union's member that is the same in every process and Python version."""
    kind, args = parts(hint)
    if kind is Union:
        return "|".join(sorted(label(each, levels) for each in members(hint)))
    name = str(getattr(kind, "__name__", "..."))
    if kind is Literal:
        return f"{name}[{','.join(sorted({type(each).__name__ for each in args}))}]"
    inner = [label(each, levels - 1) for each in args] if levels else []
    return f"{name}[{','.join(inner)}]" if inner else name


def fields_of(kind: Any, args: tuple[Any, ...] = ()) -> dict[str, Any]:
    try:
        return _fields_of(kind, args)
    except TypeError:  # The cache needs hashable arguments, and `Annotated` may not be.
        return _fields_of.__wrapped__(kind, args)


@cache
def _fields_of(kind: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    variables = dict(_variables(kind, args))
    hints = {
        name: _filled(_resolved(hint, _names_inside(base)), variables.get(base, {}))
        for base in reversed(kind.__mro__)
        for name, hint in compat.annotations(base).items()
    }
    if dataclasses.is_dataclass(kind):
        return {field.name: hints.get(field.name, Any) for field in dataclasses.fields(kind)}
    return {name: hints.get(name, Any) for name in getattr(kind, "_fields", hints)}


def _variables(kind: Any, args: tuple[Any, ...]) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Yield the class and each of its bases, with what its type variables stand for."""
    own = dict(zip(getattr(kind, "__parameters__", ()), args, strict=False))
    yield kind, own
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        if isinstance(origin := get_origin(base) or base, type):
            yield from _variables(origin, tuple(_filled(each, own) for each in get_args(base)))


def is_a(kind: Any, base: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def is_dataclass(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def has_own_constructor(kind: Any) -> bool:
    """Whether constructing this dataclass runs the user's code, such as `__post_init__`."""
    code = getattr(kind.__init__, "__code__", None)
    return hasattr(kind, "__post_init__") or code is None or code.co_filename != "<string>"


def is_typed_dict(kind: Any) -> bool:
    return is_a(kind, dict) and hasattr(kind, "__total__")


def is_named_tuple(kind: Any) -> bool:
    return is_a(kind, tuple) and hasattr(kind, "_fields")


def is_open(kind: Any) -> bool:
    """Whether this annotation, such as Any or a type variable, allows a value of any class."""
    return kind in (Any, object, abc.Hashable) or isinstance(kind, TypeVar)


def base_of(kind: Any) -> Any:
    """Return the storable class that `kind` extends, such as `dict` for `Counter`, or None."""
    if not is_a(kind, STORABLE) or kind in STORABLE or is_a(kind, Enum | MultiValueDict):
        return None
    if is_typed_dict(kind) or is_named_tuple(kind):
        return None
    return next(each for each in kind.__mro__ if each in STORABLE)


def need(hint: Any) -> Need:
    try:
        return _need(hint)
    except TypeError:  # The cache needs a hashable argument, and `Annotated` may not be.
        return _need.__wrapped__(hint)


@cache
def _need(hint: Any) -> Need:
    found, waiting = Need.NOTHING, [hint]
    seen: list[Any] = []
    while waiting and len(seen) < _MOST_VISITED:
        if (each := waiting.pop(0)) in seen:  # Skip repeats: a type may be recursive.
            continue
        seen.append(each)
        kind, args = parts(each)
        is_set = is_a(kind, set | frozenset) or kind in SETS
        if is_set or is_a(kind, Enum) or is_model(kind) or is_dataclass(kind):
            return Need.OBJECTS
        if kind is Literal and any(isinstance(arg, Enum) for arg in args):
            return Need.OBJECTS
        if is_a(kind, tuple) or base_of(kind) or (kind in DICTS and _has_typed_keys(args)):
            found = Need.FORM
        if is_typed_dict(kind) or is_named_tuple(kind):
            waiting += fields_of(kind, args).values()
        elif kind in (Union, *LISTS, *DICTS) or base_of(kind):
            waiting += args
    return found


def _has_typed_keys(args: tuple[Any, ...]) -> bool:
    kinds = [parts(each)[0] for each in members(args[0])] if len(args) == 2 else []
    return any(kind is not str and not is_open(kind) for kind in kinds)


def items_of(kind: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """Return the annotation of each item in a list, tuple or set that has `count` items."""
    if is_named_tuple(kind):
        args = tuple(fields_of(kind, args).values())
    elif not is_a(kind, tuple) or not args or args[-1] is ...:
        return [args[0] if args else Any] * count
    return [*args, *[Any] * count][:count]


def entries_of(kind: Any, args: tuple[Any, ...]) -> tuple[Any, Callable[[Any], Any]]:
    """Return the annotation of a dict's keys, and a function giving a key's value annotation."""
    if is_typed_dict(kind):
        fields = fields_of(kind, args)
        return str, lambda key: fields.get(key, Any)
    if len(args) == 2:
        return args[0], lambda key: args[1]
    return args[0] if args and kind not in DICTS else Any, lambda key: Any
