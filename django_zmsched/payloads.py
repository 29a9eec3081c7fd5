"""Encodes arguments and results as JSON, with tags for the types that JSON lacks."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from typing import Any, NoReturn
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from django.utils.functional import Promise

from . import compat
from .common.logs import logger
from .common.values import UNSTORABLE
from .exceptions import InvalidPayload

MAX_BYTES = 1024 * 1024
#: The type information stored beside a payload (see `Noted`) does not count towards `MAX_BYTES`.
#: This caps the two together, because a row must fit in one database packet.
MAX_BYTES_WITH_NOTES = 8 * MAX_BYTES
MAX_DEPTH = 64
TAG = "$zmsched"
_PLAIN = {str, int, float, bool, type(None), dict, list, tuple}
_TAGGED = {datetime, date, time, timedelta, Decimal, UUID}


class Noted(dict[str, Any]):
    """A stored dict with a `note`: extra data from which its values' types can be restored.

    Our release 1.1 ignores notes. If that would give wrong values, `needed` is set, and the dict is
    stored in a form that 1.1 cannot read, so that it leaves the job to a newer replica.
    """

    def __init__(
        self, values: Mapping[str, Any], note: Mapping[str, Any], *, needed: bool = False
    ) -> None:
        super().__init__(values)
        self.note, self.needed = note, needed


class Misfit(Exception):
    """A value cannot be stored or loaded. `why` is logged, so it must never quote the value."""

    def __init__(self, why: str, path: tuple[str | int, ...] = ()) -> None:
        self.why, self.path = why, path

    def inside(self, place: str | int) -> "Misfit":
        return Misfit(self.why, (place, *self.path))


class _Flattener:
    """Turns a value into plain JSON types, and stops as soon as it is surely too large."""

    __slots__ = ("room", "subclasses", "with_notes")

    def __init__(self, room: float, *, with_notes: bool = True) -> None:
        self.room, self.with_notes = room, with_notes
        #: The subclasses of dict, str and so on that were met. JSON keeps only their base type.
        self.subclasses: dict[type, None] = {}

    def _noted(self, value: Noted, depth: int) -> Any:
        flat = self.flatten(dict(value), depth)
        if not (value.note and self.with_notes):
            return flat
        try:
            # The note (type information) nests deeper than its value, so allow twice the depth.
            note = _Flattener(math.inf).flatten(value.note, -MAX_DEPTH)
        except Misfit:
            raise Misfit("has a note that cannot be stored") from None
        return {TAG: ["noted" if value.needed else "dict", flat], "note": note}

    def flatten(self, value: Any, depth: int) -> Any:
        if type(value) not in _PLAIN:
            if type(value) is Noted:
                return self._noted(value, depth)
            value = _unwrapped(value)
            if type(value) not in _TAGGED:
                self.subclasses[type(value)] = None
            if isinstance(value, MultiValueDict):
                return self._with_every_value(value, depth)
        is_text = isinstance(value, str)
        self.room -= len(value) + 2 if is_text else 2
        if self.room < -2:
            raise Misfit("takes the payload over 1 MiB; store it elsewhere and pass its id")
        if value is None:
            return None
        if is_text:
            if UNSTORABLE.search(value):
                raise Misfit("contains NUL or a lone surrogate")
        elif isinstance(value, int):
            if value.bit_length() > 14_000:  # Python cannot convert much longer ints to text.
                raise Misfit("is an integer of over 4,000 digits")
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise Misfit("is NaN or infinite")
        elif isinstance(value, (dict, list, tuple)):
            return self._container(value, depth)
        else:
            return _tagged(value)
        return value

    def _with_every_value(self, value: "MultiValueDict[Any, Any]", depth: int) -> Any:
        # A MultiValueDict is stored as a dict of each key's last value, plus the full lists.
        lists = self._container(dict(value.lists()), depth)
        last = [[key, self.flatten(each, depth + 1)] for key, each in value.items()]
        kind = "QueryDict" if isinstance(value, QueryDict) else "MultiValueDict"
        return {TAG: ["dict", last], kind: lists}

    def _container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Misfit(f"is nested over {MAX_DEPTH} levels deep, or contains itself")
        keyed = isinstance(value, dict)
        flat = {}
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            if keyed:
                if not isinstance(place, str):
                    raise Misfit(
                        f"has a key of type {type(place).__name__}; "
                        "keys are strings, unless a job's annotation names their type"
                    )
                self.flatten(place, depth)
            try:
                flat[place] = self.flatten(item, depth + 1)
            except Misfit as misfit:
                raise misfit.inside(place) from None
        if not keyed:
            return list(flat.values())
        return {TAG: ["dict", list(flat.items())]} if TAG in flat else flat


def _is_simple(value: object) -> bool:
    """Whether this is a small dict of ints and short strings, which can go straight to JSON."""
    if type(value) is not dict or len(value) > 20:
        return False
    for name, item in value.items():
        if type(name) is not str or len(name) > 100 or not name.isidentifier():
            return False
        is_id = type(item) is int and item.bit_length() <= 64
        if not (is_id or (type(item) is str and len(item) <= 1000 and item.isprintable())):
            return False
    return True


def _unwrapped(value: Any) -> Any:
    value = compat.evaluated(value)
    if isinstance(value, Promise):
        raise Misfit("is a lazy string, which is not yet in any language; pass str() of it")
    if value.__class__ is not type(value):
        raise Misfit(f"is a proxy ({type(value).__name__}); pass the object that it stands for")
    return value


@cache
def _warn_of_lost_type(kind: type) -> None:
    """Warn, once per class, if a named tuple or a dict with defaults is stored as a plain type."""
    lost = hasattr(kind, "_fields") or (issubclass(kind, dict) and hasattr(kind, "__missing__"))
    if lost and issubclass(kind, dict | tuple):
        plain = "dict" if issubclass(kind, dict) else "list"
        logger.warning("A %s is stored as a plain %s, and read back as one", kind.__name__, plain)


def _tagged(value: object) -> dict[str, list[Any]]:
    if isinstance(value, datetime | time):
        kind = "datetime" if isinstance(value, datetime) else "time"
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return {TAG: [kind, value.isoformat(), zone, value.fold]}
    if isinstance(value, date):
        return {TAG: ["date", value.isoformat()]}
    if isinstance(value, timedelta):
        return {TAG: ["timedelta", value.days, value.seconds, value.microseconds]}
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise Misfit("is NaN or infinite")
        return {TAG: ["decimal", str(value)]}
    if isinstance(value, UUID):
        return {TAG: ["uuid", str(value)]}
    if isinstance(value, Model):
        raise Misfit(f"is a model instance ({type(value).__name__}); pass its primary key")
    why = f"is of type {type(value).__name__}, which JSON cannot hold"
    if isinstance(value, Enum | Set) or is_dataclass(value) or hasattr(value, "model_dump_json"):
        why += "; as a job's argument or result, it needs to be annotated with an imported class"
    raise Misfit(why)


def _zoned(kind: str, text: str, zone: str | None, fold: int) -> datetime | time:
    read = (datetime if kind == "datetime" else time).fromisoformat(text)
    return read.replace(tzinfo=ZoneInfo(zone) if zone else read.tzinfo, fold=fold)


def _missing(why: str) -> NoReturn:
    raise InvalidPayload(why)


_REVIVERS: dict[str, Callable[..., Any]] = {
    "datetime": partial(_zoned, "datetime"),
    "time": partial(_zoned, "time"),
    "date": date.fromisoformat,
    "timedelta": timedelta,
    "decimal": Decimal,
    "uuid": UUID,
    "dict": dict,
    # "typed" wraps a job's result that needs the handler's return annotation to be restored in
    # full. "missing" takes the place of a result that is not available, and raises when it is read.
    "typed": lambda plain, note=None: plain,
    "missing": _missing,
}


def _revive(found: dict[str, Any]) -> Any:
    if TAG not in found:
        return found
    if "MultiValueDict" in found:
        return MultiValueDict(found["MultiValueDict"])
    if "QueryDict" in found:
        query = QueryDict(mutable=True)
        for key, listed in found["QueryDict"].items():
            query.setlist(key, listed)
        return query
    kind, *parts = found[TAG]
    if "note" in found:
        return Noted(parts[0], dict(found["note"]), needed=kind == "noted")
    return _REVIVERS[kind](*parts)


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_Parser = Callable[[str], tuple[Any, int]]


def parser(parse_float: Callable[[str], Any] = float) -> _Parser:
    # `raw_decode` does not skip whitespace, so it is twice as fast as `decode` on small texts.
    return json.JSONDecoder(object_hook=_revive, parse_float=parse_float).raw_decode


_parse = parser()


def refuse(what: str, path: Sequence[str | int], why: str) -> NoReturn:
    """Raise `InvalidPayload`, saying where the bad value is.

    The message gets logged, so `why` must not quote the value.
    """
    steps = [repr(step[:40] if isinstance(step, str) else step) for step in path[:6]]
    where = "".join(f"[{step}]" if at else f" {step}" for at, step in enumerate(steps))
    raise InvalidPayload(f"{what}{where} {why}") from None


def encode(value: object, what: str, limit: float = MAX_BYTES) -> str:
    """Return the value as JSON. A subclass of a plain type is stored as the plain type."""
    if _is_simple(value):
        return _text(value, value, what, limit)
    text = _text(value, _flat(flattener := _Flattener(limit), value, what), what, limit)
    for kind in flattener.subclasses:
        _warn_of_lost_type(kind)
    return text


def encode_exactly(value: object, what: str) -> tuple[str, bool]:
    """Return the value as JSON, and whether decoding that is sure to give back the same types.

    It is not if the value contains a subclass of a type such as dict or str, which is stored as its
    base type. The caller must then check whether that matters.
    """
    if _is_simple(value):
        return _dumps(value), True
    flat = _flat(flattener := _Flattener(MAX_BYTES), value, what)
    return _text(value, flat, what, MAX_BYTES), not flattener.subclasses


def _flat(flattener: _Flattener, value: object, what: str) -> Any:
    try:
        return flattener.flatten(value, 0)
    except Misfit as misfit:
        refuse(what, misfit.path, misfit.why)


def _text(value: object, flat: Any, what: str, limit: float) -> str:
    text = _dumps(flat)
    if len(text) * 4 > limit and (size := len(text.encode())) > limit:
        bare = _flat(_Flattener(limit, with_notes=False), value, what)
        if len(_dumps(bare).encode()) > limit:
            refuse(what, _largest(bare), "takes the payload over 1 MiB")
        if size > MAX_BYTES_WITH_NOTES:
            refuse(what, _largest(bare), "has too many parts; store it elsewhere and pass its id")
    return text


def _largest(flat: Any) -> list[str]:
    """Return the key of a dict's largest entry, as a one-item path for an error message.

    The path is empty if the value is not a plain dict.
    """
    named = flat if isinstance(flat, dict) and TAG not in flat else {}
    return sorted(named, key=lambda name: len(_dumps(named[name])))[-1:]


def decode(text: str, parse: _Parser = _parse) -> Any:
    try:
        value, end = parse(text := str.strip(text))
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        return value
    except InvalidPayload:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        # Other errors might quote the payload, so only the parser's own message is passed on.
        why = error if isinstance(error, json.JSONDecodeError) else type(error).__name__
        raise InvalidPayload(f"the JSON cannot be read ({why})") from None


def same(first: str, second: str) -> bool:
    return len({json.dumps(json.loads(text), sort_keys=True) for text in (first, second)}) == 1


def escaped(text: str) -> str:
    """Return the same JSON in ASCII, which a database takes whatever its character set."""
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":"))
