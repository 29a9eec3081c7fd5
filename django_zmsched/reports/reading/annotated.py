"""Checks JSON that a person has typed against an annotation, and converts what JSON cannot spell.

The result is still plain data. `declare.loading` later builds any enum, dataclass or set from it.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any, Literal, Self, Union
from uuid import UUID

from ... import compat, payloads
from ...common import values
from ...declare import hints, loading, pydantics
from ...declare.hints import DICTS, LISTS, SETS, is_a, parts
from ...exceptions import InvalidOption, InvalidPayload
from ...payloads import Misfit
from . import dates
from .durations import read_duration


class _Written(float):
    """A number that remembers its digits, so that 19.10 can become exactly that `Decimal`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


_PARSE = payloads.parser(parse_float=_Written)


def decode(text: str, advice: str) -> Any:
    """Parse typed JSON. If it is malformed, the error ends with `advice`."""
    if len(text) > payloads.MAX_BYTES_WITH_NOTES:
        raise InvalidPayload("the JSON is over 1 MiB; store it elsewhere and pass its id")
    try:
        return payloads.decode(text, _PARSE)
    except InvalidPayload as error:
        raise InvalidPayload(f"{error}; {advice}") from None


def read(value: Any, hint: Any) -> Any:
    """Return a value from `decode` as `hint` wants it, or raise `Misfit`."""
    kind, args = parts(hint)
    base = hints.base_of(kind) or pydantics.plain_class(kind)
    if kind is Union:
        return _one_of(value, hint)
    if choices := _choices(kind, args):
        return _chosen(value, choices, hint)
    if hints.is_model(kind):
        return _model(value, kind)
    if hints.is_dataclass(kind) or hints.is_typed_dict(kind):
        return _record(value, kind, args)
    if base in DICTS:
        return _entries(value, hint)
    if base in (*LISTS, *SETS) or hints.is_named_tuple(kind):
        return _items(value, hint)
    if base is NoneType and value is not None:
        raise _not_a(hint, value)
    return _scalar(value, base) if isinstance(base, type) and base in _SCALARS else _plain(value)


def fields(given: dict[str, Any], hint_of: Callable[[str], Any], nullable: Collection[str]) -> Any:
    """Read each entry of a dict. Those in `nullable` default to None, and so may be null."""
    found = {
        name: None if value is None and name in nullable else _part(value, hint_of(name), name)
        for name, value in given.items()
    }
    if isinstance(given, payloads.Noted):
        return payloads.Noted(found, given.note, needed=given.needed)
    return found


def _part(value: Any, hint: Any, place: str | int) -> Any:
    try:
        return read(value, hint)
    except Misfit as misfit:
        raise misfit.inside(place) from None


def _plain(value: Any) -> Any:
    if type(value) in (dict, payloads.Noted):
        return fields(value, lambda name: Any, ())
    if type(value) is list:
        return [*map(_plain, value)]
    return float(value) if isinstance(value, float) else value


def _one_of(value: Any, hint: Any) -> Any:
    converted, misfits = [], []
    for member in hints.members(hint):
        try:
            converted.append(read(value, member))
        except Misfit as misfit:
            misfits += [] if member is NoneType else [misfit]
    # As in an enqueue from code, a value that fits a member as it is stays so.
    if converted:
        return next((each for each in converted if repr(each) == repr(value)), converted[0])
    inner = [each for each in misfits if each.path or len(misfits) == 1]
    raise inner[0] if inner else _not_a(hint, value)


def _choices(kind: Any, args: tuple[Any, ...]) -> list[Any]:
    return [*args] if kind is Literal else [*kind] if is_a(kind, Enum) else []


def _stored(choice: Any) -> Any:
    return choice.value if isinstance(choice, Enum) else choice


def _chosen(value: Any, choices: list[Any], hint: Any) -> Any:
    """Find a value among those of an enum or a `Literal`, or else a name, in any letter case."""
    # `True == 1`, so true would otherwise pass for the choice 1.
    if not isinstance(value, bool):
        with suppress(Misfit):
            loading.load(value, hint, {}, exact=True)
            return _plain(value)
    word = str(value).strip().casefold()
    by_value = [each for each in choices if str(_stored(each)).casefold() == word]
    by_name = [each for each in choices if isinstance(each, Enum) and each.name.casefold() == word]
    if value is not None and len(meant := by_value or by_name) == 1:
        return _stored(meant[0])
    raise _not_a(hint, value)


def _model(value: Any, kind: Any) -> Any:
    # Read the fields ourselves, since pydantic takes "2027" for a time in 1970, and drops a typo.
    if pydantics.is_root(kind):
        value = read(value, pydantics.annotation_of(kind, "root"))
    elif isinstance(value, dict):
        known = {name: each.annotation for name, each in kind.model_fields.items()}
        known |= pydantics.annotations_by_key(kind)
        if not pydantics.reads_other_keys(kind):
            _refuse_unknown(value, known)
        value = fields(value, lambda name: known.get(name, Any), ())
    else:
        value = _plain(value)
    try:
        pydantics.validated(kind, value)
    except Exception as error:  # The model's own validators may raise anything.
        first: Any = error.errors()[0] if hasattr(error, "errors") else {"msg": error, "loc": ()}
        raise Misfit(f"does not fit {kind.__name__}: {first['msg']}", first["loc"]) from None
    return value


def _record(value: Any, kind: Any, args: tuple[Any, ...]) -> Any:
    if not isinstance(value, dict):
        raise _not_a(kind, value)
    known = hints.fields_of(kind, args)
    _refuse_unknown(value, known)
    if missing := _required(kind) - value.keys():
        raise Misfit("is missing", (min(missing),))
    nullable = [name for name in known if getattr(kind, name, ...) is None]
    return fields(value, known.__getitem__, nullable)


def _refuse_unknown(given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    if unknown := given.keys() - known.keys():
        name = min(unknown)
        raise Misfit(f"has no field {dates.quoted(name)}{values.suggestion(name, known)}")


def _required(kind: Any) -> set[str]:
    if hints.is_typed_dict(kind):
        # `__required_keys__` misses a `NotRequired` that is written as a string.
        written = kind.__annotations__
        return {name for name in kind.__required_keys__ if "NotRequired" not in str(written[name])}
    missing = dataclasses.MISSING
    own = [each for each in dataclasses.fields(kind) if each.init]
    return {each.name for each in own if each.default is each.default_factory is missing}


def _entries(value: Any, hint: Any) -> Any:
    if not isinstance(value, dict):
        raise _not_a(hint, value)
    of_keys, of_value = hints.entries_of(*parts(hint))
    found = fields(value, of_value, ())
    if isinstance(found, payloads.Noted):  # Its note says what the keys are.
        return found
    with_keys = {_key(key, of_keys): each for key, each in found.items()}
    if len(with_keys) < len(found):
        raise Misfit("has two keys that mean the same")
    return with_keys


def _key(text: str, hint: Any) -> Any:
    # A key that `loading` can convert stays text, which also an event can carry.
    if loading.read_key(text, hint, exact=True) is not text:
        return text
    try:
        return read(text, hint)
    except Misfit as misfit:
        raise Misfit(f"has a key that {misfit.why}") from None


def _items(value: Any, hint: Any) -> list[Any]:
    kind, args = parts(hint)
    if not (isinstance(value, list) and _may_have(len(value), kind, args)):
        raise _not_a(hint, value)
    each_hint = hints.items_of(kind, args, len(value))
    return [_part(item, each_hint[at], at) for at, item in enumerate(value)]


def _may_have(count: int, kind: Any, args: tuple[Any, ...]) -> bool:
    if hints.is_named_tuple(kind):
        own = compat.signature(kind).parameters.values()
        return sum(each.default is each.empty for each in own) <= count <= len(own)
    return kind is not tuple or not args or args[-1] is ... or count == len(args)


def _number(text: str) -> Decimal:
    # `Decimal` alone would also take NaN and 1_000.
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", text, re.ASCII | re.IGNORECASE):
        raise LookupError
    return Decimal(text)


def _whole_number(text: str) -> int:
    # "1.000" is a thousand in many countries.
    if re.search(r"\.\d{3}$", text) or (number := _number(text)) != int(number):
        raise LookupError
    return int(number)


#: For each type, the JSON values that may stand for it, and a function that reads their text.
_SCALARS: Mapping[type, tuple[Any, Callable[[str], Any]]] = {
    bool: (str, lambda text: {"true": True, "false": False}[text.lower()]),
    int: (str | float, _whole_number),
    float: (str, lambda text: float(_number(text))),
    Decimal: (str | int | float, _number),
    str: (int, str),
    UUID: (str, UUID),
    datetime: (str, dates.read_datetime),
    date: (str, dates.read_date),
    time: (str, dates.read_time),
    timedelta: (str | int | float, read_duration),
}


def _scalar(value: Any, kind: type) -> Any:
    spelled_by, reader = _SCALARS[kind]
    if isinstance(value, bool) and kind is not bool:
        raise _not_a(kind, value)
    if isinstance(value, int | float if kind is float else kind):
        return _plain(value)
    if isinstance(value, spelled_by):
        try:
            return reader(value.text if isinstance(value, _Written) else str(value).strip())
        except InvalidOption as error:
            raise Misfit(f"must be {describe(kind)}: {error}") from None
        except (LookupError, ValueError):
            pass
    raise _not_a(kind, value)


def _not_a(hint: Any, value: Any) -> Misfit:
    is_word = value is None or isinstance(value, bool)
    shown = json.dumps(value) if is_word else dates.quoted(_plain(value))
    return Misfit(f"must be {describe(hint)}, not {shown}")


def describe(hint: Any, levels: int = 3) -> str:
    """Spell an annotation for someone who has to type its JSON: `{id: int, at: datetime}`."""
    kind, args = parts(hint)
    if kind is Union:
        return " | ".join(describe(each, levels) for each in hints.members(hint))
    if choices := _choices(kind, args):
        spelled = [json.dumps(_stored(each), default=str, ensure_ascii=False) for each in choices]
        return " | ".join(spelled if len(spelled) <= 10 else [*spelled[:10], "…"])
    if hints.is_open(kind) or kind in (NoneType, ...):
        return {NoneType: "null", ...: "…"}.get(kind, "any")
    name = str(getattr(kind, "__name__", kind))
    if levels and (own := _fields_of(kind, args)):
        listed = ", ".join(f"{field}: {describe(each, levels - 1)}" for field, each in own.items())
        return f"[{listed}]" if hints.is_named_tuple(kind) else f"{{{listed}}}"
    inner = ", ".join(describe(each, levels - 1) for each in args) if levels else ""
    return f"{name}[{inner}]" if inner else name


def _fields_of(kind: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    if hints.is_model(kind) and not pydantics.is_root(kind):
        return pydantics.annotations_by_key(kind)
    has_fields = hints.is_dataclass(kind) or hints.is_typed_dict(kind) or hints.is_named_tuple(kind)
    return hints.fields_of(kind, args) if has_fields else {}
