"""Finds where a value differs, in type or in content, after being stored and read back."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Any
from uuid import UUID

from django.db.models import Choices
from django.utils.datastructures import MultiValueDict
from django.utils.safestring import SafeString

from .. import compat
from ..encryption import Decrypted
from ..payloads import Noted
from .hints import STORABLE, base_of, is_a, is_dataclass, is_model, real

Place = str | int
_State = dict[str, Any]
#: Tells whether a value may lose its subclass in storage, such as a Counter that becomes a dict.
Waiver = Callable[[Any], bool]
_ABSENT = object()
_SCALARS = frozenset({str, int, float, bool})
#: An instance of a subclass of one of these may always be loaded as the base type. Libraries such
#: as numpy and pendulum return such subclasses where users expect the ordinary type.
_QUANTITIES = (float, Decimal, UUID, date, time, timedelta)
#: This bit of `type.__flags__` marks a class written in C, whose state may not be in attributes.
_IMMUTABLE_TYPE = 1 << 8


class Allow(IntEnum):
    """Says how much a value may change by being stored. Each level includes the lower ones."""

    NOTHING = 0
    #: A tuple may be read back as a list, and certain subclasses as their base type.
    PLAINER = 1
    #: A plain value may come back as the object that it describes, such as a dict as a dataclass.
    CONVERTED = 2


@dataclass(frozen=True)
class Difference:
    path: tuple[Place, ...]
    #: What differs. It gets logged, so it may name types but must never quote a value.
    why: str


def anything(value: Any) -> bool:
    return True


def nothing(value: Any) -> bool:
    return False


def difference(sent: Any, back: Any, allow: Allow, waiver: Waiver = nothing) -> Difference | None:
    return _Comparison(waiver).of(sent, back, allow)


class _Comparison:
    def __init__(self, waiver: Waiver) -> None:
        self._waiver = waiver
        #: The pairs now being compared, so that a circular reference cannot loop forever.
        self._open: set[tuple[int, int]] = set()

    def of(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        if sent is back or (type(sent) in _SCALARS and type(sent) is type(back) and sent == back):
            return None
        sent = compat.evaluated(sent)
        if type(sent) is Noted and allow >= Allow.CONVERTED:
            return None  # It was read from a stored payload, so its types are already recorded.
        if (pair := (id(sent), id(back))) in self._open:
            return None
        self._open.add(pair)
        try:
            if _kind(sent) is _kind(back):
                return self._of_one_type(sent, back, allow)
            return self._of_two_types(sent, back, allow)
        finally:
            self._open.remove(pair)

    def _of_two_types(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        was, now = _kind(sent), _kind(back)
        if allow >= Allow.PLAINER:
            if was is tuple and now is list:
                return self._of_items(sent, back, allow)
            if _is_ordinary_dict(was) and now in (dict, MultiValueDict):
                return self._of_entries(sent, back, allow)
            if self._may_be_plain(sent, now):
                return self._of_contents(sent, back, allow)
        if allow >= Allow.CONVERTED and _is_plain(was):
            if was in (list, tuple) and is_a(now, tuple):
                # Loading a named tuple may append default fields, so compare only the items sent.
                return self._of_items(sent, back[: len(sent)], allow)
            if was in (list, tuple) and now in (set, frozenset):
                return None
            if is_dataclass(now) and isinstance(sent, dict):
                # The constructor may deliberately change a value, so ignore the fields that now
                # differ. For the fields that are still equal, check that their types survived.
                pairs = ((name, each, getattr(back, name, _ABSENT)) for name, each in sent.items())
                equal = (p for p in pairs if not difference(p[1], p[2], allow, anything))
                return self._first(equal, allow)
            if is_a(now, Enum) or is_dataclass(now) or is_model(now):
                return None
        if back is _ABSENT or sent is _ABSENT:
            return Difference((), "would be lost" if back is _ABSENT else "would be added")
        return Difference((), f"is a {was.__name__}, but would come back as {now.__name__}")

    def _may_be_plain(self, sent: Any, now: type) -> bool:
        """Whether `sent` is of a subclass that is allowed to come back as the plain type `now`."""
        was = _kind(sent)
        if was in STORABLE or now not in STORABLE:
            return False
        if not (issubclass(was, now) or (issubclass(was, tuple) and now is list)):
            return False
        is_quantity = issubclass(was, _QUANTITIES) and not issubclass(was, Enum)
        return (
            is_quantity or issubclass(was, Choices | SafeString | Decrypted) or self._waiver(sent)
        )

    def _of_one_type(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        kind = _kind(sent)
        if is_model(kind):
            return self._of_models(sent, back, min(allow, Allow.PLAINER))
        if is_dataclass(kind):
            return self._of_named(_state(sent), _state(back), allow)
        if isinstance(sent, Enum):
            return None if sent == back else _CHANGED
        if kind.__eq__ is object.__eq__:
            found = self._of_named(_state(sent), _state(back), allow)
            return found or (self.of(_hidden(sent), _hidden(back), allow) and _CHANGED)
        if (found := self._of_contents(sent, back, allow)) or not base_of(kind):
            return found
        if isinstance(sent, defaultdict) and sent.default_factory is not back.default_factory:
            found = Difference((), "would lose its default_factory; annotate it as a dict")
        found = found or self._of_named(_state(sent), _state(back), allow)
        return None if found and allow >= Allow.PLAINER and self._waiver(sent) else found

    def _of_contents(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        if isinstance(sent, Mapping):
            return self._of_entries(sent, back, allow)
        if isinstance(sent, list | tuple | deque):
            return self._of_items(sent, back, allow)
        if isinstance(sent, Set):
            return self._of_sets(sent, back, allow)
        return None if _are_equal(sent, back) else _CHANGED

    def _of_models(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        found = self._of_named(_model_state(sent), _model_state(back), allow)
        if not found and sent.model_fields_set != back.model_fields_set:
            return Difference((), "would forget which of its fields were set")
        return found

    def _of_named(self, sent: _State, back: _State, allow: Allow) -> Difference | None:
        pairs = ((name, sent.get(name, _ABSENT), back.get(name, _ABSENT)) for name in sent | back)
        return self._first(pairs, allow)

    def _of_items(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        if len(sent) != len(back):
            return _RESIZED
        return self._first(zip(range(len(sent)), sent, back, strict=True), allow)

    def _of_entries(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        if isinstance(sent, MultiValueDict) and isinstance(back, MultiValueDict):
            sent, back = dict(sent.lists()), dict(back.lists())
        if len(sent) != len(back):
            return _RESIZED
        by_key = {key: (key, each) for key, each in back.items()}
        for at, ((key, each), beside) in enumerate(zip(sent.items(), back.items(), strict=True)):
            key_back, each_back = by_key.get(key, beside)
            is_converted = allow >= Allow.CONVERTED and type(key) is str
            if not is_converted and (found := self.of(key, key_back, allow)):
                return Difference((), f"has a key that {found.why}")
            if found := self.of(each, each_back, allow):
                return Difference((key if type(key) is str else at, *found.path), found.why)
        return None

    def _of_sets(self, sent: Any, back: Any, allow: Allow) -> Difference | None:
        if len(sent) != len(back):
            return _RESIZED
        left = {each: each for each in back}
        # First pair up the items that have an equal item in `back`. The remaining items are tried
        # against everything left, and could otherwise take an item that equals another.
        for each in sorted(sent, key=lambda each: each not in left):
            found: Difference | None = _CHANGED
            for other in [left[each]] if each in left else list(left):
                if not (found := self.of(each, other, allow)):
                    del left[other]
                    break
            if found:
                return Difference((), f"has an item that {found.why}")
        return None

    def _first(self, pairs: Iterable[tuple[Place, Any, Any]], allow: Allow) -> Difference | None:
        for place, sent, back in pairs:
            if found := self.of(sent, back, allow):
                return Difference((place, *found.path), found.why)
        return None


_CHANGED = Difference((), "would come back with another value")
_RESIZED = Difference((), "would come back with another number of items")


def _kind(value: Any) -> Any:
    return dict if type(value) is Noted else real(type(value))


def _is_ordinary_dict(kind: type) -> bool:
    """Whether this is a dict class that, unlike `defaultdict`, does not fill in missing keys."""
    return issubclass(kind, dict) and not hasattr(kind, "__missing__")


def _is_plain(kind: type) -> bool:
    if kind in (set, frozenset):
        return False
    return kind in (*STORABLE, SafeString, Decrypted, type(None)) or _is_ordinary_dict(kind)


def _are_equal(sent: Any, back: Any) -> bool:
    if isinstance(sent, datetime | time):
        # `==` ignores time zones, so compare the local time, the UTC offset and the zone's name.
        readings = {(e.isoformat(), e.fold, getattr(e.tzinfo, "key", None)) for e in (sent, back)}
        return len(readings) == 1
    if isinstance(sent, Decimal):
        return str(sent) == str(back)
    try:
        return bool(sent == back)
    except Exception:  # `==` on a numpy array, for one, gives no single bool.
        return False


def _state(value: Any) -> _State:
    """Return an object's fields, slots and other attributes, but not its cached properties."""
    kind = type(value)
    slots = [name for base in kind.__mro__ for name in _slots(base)]
    names = [each.name for each in fields(value)] if is_dataclass(kind) else []
    names += [name for name in getattr(value, "__dict__", ()) if not _is_cache(kind, name)]
    return {name: getattr(value, name, _ABSENT) for name in names + slots if name[:2] != "__"}


def _hidden(value: Any) -> Any:
    """Return the state that pickle sees in a C object such as a BytesIO, or None if it has none."""
    if any(base.__flags__ & _IMMUTABLE_TYPE for base in type(value).__mro__[:-1]):
        with suppress(Exception):
            return value.__reduce_ex__(4)[1:3]
    return None


def _slots(kind: type) -> Iterable[str]:
    slots = vars(kind).get("__slots__", ())
    return [slots] if isinstance(slots, str) else slots


def _is_cache(kind: type, name: str) -> bool:
    return type(getattr(kind, name, None)).__name__ == "cached_property"


def _model_state(model: Any) -> _State:
    own = {name: each for name, each in vars(model).items() if not _is_cache(type(model), name)}
    return {**(model.model_extra or {}), **own, **(model.__pydantic_private__ or {})}
