"""Enums, dataclasses, pydantic models and sets, to plain values and back, as annotations say.

The class always comes from the annotation. A row holds none, so it cannot have one imported.
"""

import dataclasses
import inspect
import json
import sys
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache, partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from .. import compat, payloads
from ..common.logs import logger
from ..exceptions import InvalidPayload

_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_LISTS = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)
#: Stands for the parameter that takes `**kwargs`.
_OTHERS = "**"


class _Misfit(Exception):
    """Its text never quotes a value, since it reaches logs."""


def of_parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations that call for more than JSON gives back."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names = _names_around(inner)
    hints = {
        _OTHERS if each.kind is each.VAR_KEYWORD else name: _resolved(each.annotation, names)
        for name, each in compat.signature(function).parameters.items()
        if name != "ctx"
    }
    return hints if any(_matters(hint, set()) for hint in hints.values()) else {}


def dump_all(hints: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    dumped = dict(arguments)
    for name, hint in _shaped(hints, arguments):
        with _blaming(name):
            dumped[name] = _dump(arguments[name], hint)
    return dumped


def load_all(
    hints: Mapping[str, Any], arguments: Mapping[str, Any], *, strict: bool
) -> dict[str, Any]:
    """Unless `strict`, an argument that does not fit is left as it is stored."""
    loaded = dict(arguments)
    for name, hint in _shaped(hints, arguments):
        try:
            with _blaming(name):
                loaded[name] = _load(arguments[name], hint, exact=False)
        except InvalidPayload:
            if strict:
                raise
    return loaded


def fits(job: str, hints: Mapping[str, Any], given: Mapping[str, Any], payload_json: str) -> bool:
    """Release 1.0 read no annotation. What it would have stored gets a warning, and no error."""
    try:
        load_all(hints, payloads.decode(payload_json), strict=True)
    except InvalidPayload as misfit:
        try:
            payloads.encode(given, "argument")
        except InvalidPayload:
            raise misfit from None
        _warn(f"{job}: {misfit}")
        return False
    return True


@cache
def _warn(misfit: str) -> None:
    logger.warning("%s, so the handler gets it as plain JSON", misfit)


def _shaped(hints: Mapping[str, Any], arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name in arguments:
        if _matters(hint := hints.get(name, hints.get(_OTHERS)), set()):
            yield name, hint


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except _Misfit as misfit:
        raise InvalidPayload(f"argument {name!r} {misfit}") from None
    except RecursionError:
        raise InvalidPayload(f"argument {name!r} is nested too deep, or contains itself") from None


def _names_around(defined: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(defined, "__module__", ""))
    return vars(module) if module else {}


def _resolved(hint: Any, names: dict[str, Any]) -> Any:
    """One at a time, so that a name which only the type checker imports spoils no other."""
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": hint}), names)["it"]
    except Exception:
        return Any


def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Its class or form, and its arguments, from behind any alias."""
    while True:
        if get_origin(hint) is Annotated:
            hint = get_args(hint)[0]
        elif type(hint).__name__ in ("NewType", "TypeAliasType"):
            hint = getattr(hint, "__supertype__", None) or hint.__value__
        else:
            kind = get_origin(hint) or hint
            return Union if kind is UnionType else kind, get_args(hint)


@cache
def _fields(kind: Any) -> dict[str, Any]:
    """Of a dataclass, a named tuple or a TypedDict."""
    hints = {
        name: _resolved(hint, {**_names_around(base), base.__name__: base})
        for base in reversed(kind.__mro__)
        for name, hint in compat.annotations(base).items()
    }
    if dataclasses.is_dataclass(kind):
        return {field.name: hints.get(field.name) for field in dataclasses.fields(kind)}
    return {name: hints.get(name) for name in getattr(kind, "_fields", hints)}


def _is(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def _is_typed_dict(kind: Any) -> bool:
    return _is(kind, dict) and hasattr(kind, "__total__")


def _is_named_tuple(kind: Any) -> bool:
    return _is(kind, tuple) and hasattr(kind, "_fields")


def _matters(hint: Any, seen: set[int]) -> bool:
    if id(hint) in seen:  # An alias or a TypedDict may contain itself.
        return False
    seen.add(id(hint))
    kind, args = _parts(hint)
    if kind in _SETS or _is(kind, Enum) or _is_model(kind) or dataclasses.is_dataclass(kind):
        return True
    if kind is Literal:
        return any(isinstance(each, Enum) for each in args)
    if _is_typed_dict(kind) or _is_named_tuple(kind):
        return any(_matters(each, seen) for each in _fields(kind).values())
    return kind in (Union, *_LISTS, *_DICTS) and any(_matters(each, seen) for each in args)


def _items(kind: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """The annotation of each of so many items."""
    if _is_named_tuple(kind):
        args = tuple(_fields(kind).values())
    elif kind is not tuple or not args or args[-1] is ...:
        return [args[0] if args else Any] * count
    return [*args, *[Any] * count][:count]


def _dump(value: Any, hint: Any) -> Any:
    """What is not as annotated is left for `payloads` to take or to refuse."""
    kind, args = _parts(hint)
    if kind is Union:
        return _dump_one_of(value, args)
    if isinstance(value, Enum) and (kind is Literal or kind is type(value)):
        return value.value
    if (_is_model(kind) or dataclasses.is_dataclass(kind)) and isinstance(value, kind):
        if type(value) is not kind:
            raise _Misfit(f"is a {type(value).__name__}, but would come back as {kind.__name__}")
        if _is_model(kind):
            return _dump_model(value)
        fields = _fields(_parts(hint)[0])
        return {name: _dump(getattr(value, name), each) for name, each in fields.items()}
    if kind in _SETS and isinstance(value, abc.Set):
        # Sorted, so that `replace` sees equal sets as equal arguments.
        return sorted(map(_dump, value, _items(kind, args, len(value))), key=repr)
    if (kind in (*_LISTS, *_SETS) or _is_named_tuple(kind)) and isinstance(value, list | tuple):
        return list(map(_dump, value, _items(kind, args, len(value))))
    if _is_typed_dict(kind) and isinstance(value, dict):
        return {key: _dump(each, _fields(kind).get(key)) for key, each in value.items()}
    if kind in _DICTS and args and isinstance(value, dict):
        return {_dump_key(key, args[0]): _dump(each, args[1]) for key, each in value.items()}
    return value


def _dump_key(key: Any, hint: Any) -> Any:
    return str(key.value) if isinstance(key, Enum) and type(key) is _parts(hint)[0] else key


def _dump_one_of(value: Any, hints: tuple[Any, ...]) -> Any:
    """Nothing stored says which member it was, so it must be the first that fits."""
    mistaken = None
    for hint in sorted(hints, key=lambda each: _parts(each)[0] is not type(value)):
        if (dumped := _dump(value, hint)) is not value:
            with suppress(_Misfit):
                if (loaded := _load_one_of(dumped, hints)) == value or (
                    dataclasses.is_dataclass(value) and type(loaded) is type(value)
                ):
                    return dumped
                mistaken = loaded
            if isinstance(value, list | tuple | dict):
                return dumped
    if mistaken is not None:
        names = type(value).__name__, type(mistaken).__name__
        raise _Misfit("is a {}, which once stored could not be told from a {}".format(*names))
    return value


def _dump_model(model: Any) -> Any:
    for by_alias in (True, False):
        with suppress(Exception):
            text = model.model_dump_json(by_alias=by_alias, round_trip=True)
            if vars(type(model).model_validate_json(text)) == vars(model):
                return json.loads(text)
    raise _Misfit(
        f"is a {type(model).__name__} that its own JSON does not give back whole, "
        "as when a field is secret or excluded"
    )


def _load(value: Any, hint: Any, *, exact: bool) -> Any:
    """`exact` is for a member of a union, where plain types decide too."""
    kind, args = _parts(hint)
    load = partial(_load, exact=exact)
    if value is None and not exact and not _is(kind, Enum):
        return None
    if kind is Union:
        return _load_one_of(value, args) if exact or _matters(hint, set()) else value
    if kind is Literal:
        for each in args:
            if (each.value if isinstance(each, Enum) else each) == value:
                return each
        if exact or _matters(hint, set()):
            raise _Misfit("is none of the values that its annotation lists")
    elif _is(kind, Enum):
        return _load_member(value, kind, exact=exact)
    elif _is_model(kind):
        return _made(kind, lambda: kind.model_validate_json(json.dumps(value, default=str)))
    elif dataclasses.is_dataclass(kind):
        return _made(kind, lambda: _load_dataclass(value, kind, load))
    elif isinstance(value, list) and (kind in (*_LISTS, *_SETS) or _is_named_tuple(kind)):
        items = list(map(load, value, _items(kind, args, len(value))))
        if _is_named_tuple(kind):
            return _made(kind, lambda: kind(*items))
        whole = kind if kind in (tuple, frozenset) else set if kind in _SETS else list
        return _made(whole, lambda: whole(items))
    elif isinstance(value, dict) and _is_typed_dict(kind):
        return {key: load(each, _fields(kind).get(key, Any)) for key, each in value.items()}
    elif isinstance(value, dict) and kind in _DICTS and args:
        return {_load_key(key, args[0]): load(each, args[1]) for key, each in value.items()}
    elif kind in _SETS or (exact and not _may_be(value, kind)):
        raise _Misfit(f"is not a {getattr(kind, '__name__', kind)}")
    return value


def _may_be(value: Any, kind: Any) -> bool:
    try:
        return isinstance(value, int | float if kind is float else kind)
    except TypeError:  # Any, a type variable, a protocol.
        return not _is_typed_dict(kind)


def _load_one_of(value: Any, hints: tuple[Any, ...]) -> Any:
    if value is None and NoneType in hints:
        return None
    misfits = []
    for exact in (True, False):
        for hint in sorted(hints, key=lambda each: not _matters(each, set())):
            try:
                if exact or _matters(hint, set()):
                    return _load(value, hint, exact=exact)
            except _Misfit as misfit:
                misfits.append(misfit)
    raise misfits[0]


def _load_member(value: Any, kind: Any, *, exact: bool) -> Any:
    try:
        return kind(tuple(value) if isinstance(value, list) and _holds_tuples(kind) else value)
    except Exception:
        if value is None and not exact:
            return None
        raise _Misfit(f"is no member of {kind.__name__}") from None


def _holds_tuples(kind: type[Enum]) -> bool:
    return any(isinstance(member.value, tuple) for member in kind)


def _load_key(key: str, hint: Any) -> Any:
    if not _is(kind := _parts(hint)[0], Enum):
        return key
    for member in kind:
        if str(member.value) == key:
            return member
    raise _Misfit(f"has a key that is no member of {kind.__name__}")


def _load_dataclass(value: Any, kind: Any, load: Callable[[Any, Any], Any]) -> Any:
    given = {name: load(each, _fields(kind)[name]) for name, each in value.items()}
    later = [each.name for each in dataclasses.fields(kind) if not each.init and each.name in given]
    made = kind(**{name: each for name, each in given.items() if name not in later})
    for name in later:
        object.__setattr__(made, name, given[name])
    return made


def _made(kind: Any, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (_Misfit, RecursionError):
        raise
    except Exception as error:
        raise _Misfit(f"does not make a {kind.__name__} ({type(error).__name__})") from None
