"""Enums, dataclasses, pydantic models and sets, to plain values and back, as annotations say.

The class always comes from the annotation. A row holds none, so it cannot have one imported.
"""

import dataclasses
import json
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from enum import Enum
from functools import cache, partial
from types import NoneType
from typing import Any, Literal, Union

from .. import payloads
from ..common.logs import logger
from ..exceptions import InvalidPayload
from .hints import (
    DICTS,
    LISTS,
    OTHERS,
    SETS,
    fields_of,
    is_a,
    is_model,
    is_named_tuple,
    is_typed_dict,
    items_of,
    matters,
    parts,
)


class _Misfit(Exception):
    """Its text never quotes a value, since it reaches logs."""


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
        if matters(hint := hints.get(name, hints.get(OTHERS))):
            yield name, hint


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except _Misfit as misfit:
        raise InvalidPayload(f"argument {name!r} {misfit}") from None
    except RecursionError:
        raise InvalidPayload(f"argument {name!r} is nested too deep, or contains itself") from None


def _dump(value: Any, hint: Any) -> Any:
    """What is not as annotated is left for `payloads` to take or to refuse."""
    kind, args = parts(hint)
    if kind is Union:
        return _dump_one_of(value, args)
    if isinstance(value, Enum) and (kind is Literal or kind is type(value)):
        return value.value
    if (is_model(kind) or dataclasses.is_dataclass(kind)) and isinstance(value, kind):
        if type(value) is not kind:
            raise _Misfit(f"is a {type(value).__name__}, but would come back as {kind.__name__}")
        if is_model(kind):
            return _dump_model(value)
        if hasattr(value, "__post_init__"):
            _check_post_init(value)
        fields = fields_of(parts(hint)[0])
        return {name: _dump(getattr(value, name), each) for name, each in fields.items()}
    if kind in SETS and isinstance(value, abc.Set):
        # Sorted, so that `replace` sees equal sets as equal arguments.
        return sorted(map(_dump, value, items_of(kind, args, len(value))), key=repr)
    if (kind in (*LISTS, *SETS) or is_named_tuple(kind)) and isinstance(value, list | tuple):
        return list(map(_dump, value, items_of(kind, args, len(value))))
    if is_typed_dict(kind) and isinstance(value, dict):
        return {key: _dump(each, fields_of(kind).get(key)) for key, each in value.items()}
    if kind in DICTS and len(args) == 2 and isinstance(value, dict):
        return {_dump_key(key, args[0]): _dump(each, args[1]) for key, each in value.items()}
    return value


def _dump_key(key: Any, hint: Any) -> Any:
    return str(key.value) if isinstance(key, Enum) and type(key) is parts(hint)[0] else key


def _dump_one_of(value: Any, hints: tuple[Any, ...]) -> Any:
    """Nothing stored says which member it was, so it must be the first that fits."""
    mistaken = None
    for hint in sorted(hints, key=lambda each: parts(each)[0] is not type(value)):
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


def _check_post_init(value: Any) -> None:
    """It runs again when the object is read, and would scale a price, say, a second time."""
    given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    copies = {k: copy(v) if isinstance(v, list | dict | set) else v for k, v in given.items()}
    again = _made(type(value), lambda: type(value)(**copies))
    for name, each in given.items():
        if (remade := getattr(again, name)) is not each and remade != each:
            raise _Misfit(f"is a {type(value).__name__} whose __post_init__ would change {name}")


def _with_sets_sorted(dumped: Any, value: Any) -> Any:
    """pydantic lists a set in the order of its hashes, which differs from process to process."""
    if is_model(type(value)):
        if getattr(value, "__pydantic_root_model__", False):
            return _with_sets_sorted(dumped, value.root)
        fields = type(value).model_fields
        aliased = {f.serialization_alias: getattr(value, name) for name, f in fields.items()}
        value = vars(value) | aliased
    elif dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, dict) and isinstance(dumped, dict):
        value = dict(zip(dumped, value.values(), strict=False))  # Its keys may have been respelt.
    if isinstance(dumped, dict) and isinstance(value, dict):
        return {key: _with_sets_sorted(each, value.get(key)) for key, each in dumped.items()}
    is_listed = isinstance(dumped, list) and isinstance(value, list | tuple | abc.Set)
    if is_listed and len(dumped) == len(value):
        items = list(map(_with_sets_sorted, dumped, value))
        return sorted(items, key=repr) if isinstance(value, abc.Set) else items
    return dumped


def _dump_model(model: Any) -> Any:
    for by_alias in (True, False):
        with suppress(Exception):
            text = model.model_dump_json(by_alias=by_alias, round_trip=True)
            if vars(type(model).model_validate_json(text)) == vars(model):
                return _with_sets_sorted(json.loads(text), model)
    raise _Misfit(
        f"is a {type(model).__name__} that its own JSON does not give back whole, "
        "as when a field is secret or excluded"
    )


def _load(value: Any, hint: Any, *, exact: bool) -> Any:
    """`exact` is for a member of a union, where plain types decide too."""
    kind, args = parts(hint)
    load = partial(_load, exact=exact)
    if value is None and not exact and not is_a(kind, Enum):
        return None
    if kind is Union:
        return _load_one_of(value, args) if exact or matters(hint) else value
    if kind is Literal:
        for each in args:
            if (each.value if isinstance(each, Enum) else each) == value:
                return each
        if exact or matters(hint):
            raise _Misfit("is none of the values that its annotation lists")
    elif is_a(kind, Enum):
        return _load_member(value, kind, exact=exact)
    elif is_model(kind):
        return _made(kind, lambda: kind.model_validate_json(json.dumps(value, default=str)))
    elif dataclasses.is_dataclass(kind):
        return _made(kind, lambda: _load_dataclass(value, kind, load))
    elif isinstance(value, list) and (kind in (*LISTS, *SETS) or is_named_tuple(kind)):
        items = list(map(load, value, items_of(kind, args, len(value))))
        if is_named_tuple(kind):
            return _made(kind, lambda: kind(*items))
        whole = kind if kind in (tuple, frozenset) else set if kind in SETS else list
        return _made(whole, lambda: whole(items))
    elif isinstance(value, dict) and is_typed_dict(kind):
        return {key: load(each, fields_of(kind).get(key, Any)) for key, each in value.items()}
    elif isinstance(value, dict) and kind in DICTS and len(args) == 2:
        return {_load_key(key, args[0]): load(each, args[1]) for key, each in value.items()}
    elif kind in SETS or (exact and not _may_be(value, kind)):
        raise _Misfit(f"is not a {getattr(kind, '__name__', kind)}")
    return value


def _may_be(value: Any, kind: Any) -> bool:
    try:
        return isinstance(value, int | float if kind is float else kind)
    except TypeError:  # Any, a type variable, a protocol.
        return not is_typed_dict(kind)


def _load_one_of(value: Any, hints: tuple[Any, ...]) -> Any:
    if value is None and NoneType in hints:
        return None
    misfits = []
    for exact in (True, False):
        for hint in sorted(hints, key=lambda each: not matters(each)):
            try:
                if exact or matters(hint):
                    return _load(value, hint, exact=exact)
            except _Misfit as misfit:
                misfits.append(misfit)
    raise misfits[0]


def _load_member(value: Any, kind: Any, *, exact: bool) -> Any:
    if exact and isinstance(value, bool) and not any(each.value is value for each in kind):
        raise _Misfit(f"is no member of {kind.__name__}")  # Although True == 1.
    try:
        return kind(tuple(value) if isinstance(value, list) and _holds_tuples(kind) else value)
    except Exception:
        if value is None and not exact:
            return None
        raise _Misfit(f"is no member of {kind.__name__}") from None


def _holds_tuples(kind: type[Enum]) -> bool:
    return any(isinstance(member.value, tuple) for member in kind)


def _load_key(key: str, hint: Any) -> Any:
    if not is_a(kind := parts(hint)[0], Enum):
        return key
    for member in kind:
        if str(member.value) == key:
            return member
    raise _Misfit(f"has a key that is no member of {kind.__name__}")


def _load_dataclass(value: Any, kind: Any, load: Callable[[Any, Any], Any]) -> Any:
    given = {name: load(each, fields_of(kind)[name]) for name, each in value.items()}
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
