"""Rebuilds a value from decoded JSON, by its annotation and any stored type data (its "note").

The class always comes from the annotation, so a stored row can never cause an import.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from enum import Enum
from types import NoneType
from typing import Any, Literal, Union
from uuid import UUID

from django.utils.datastructures import MultiValueDict

from ..payloads import Misfit
from . import hints, notes, pydantics
from .comparing import Allow, anything, difference
from .hints import DICTS, LISTS, SETS, Need, is_a, need, parts
from .notes import Note

#: Parsers for dict keys of these types, so that hand-written JSON can give such keys as strings.
_KEY_READERS: dict[Any, Callable[[str], Any]] = {int: int, UUID: UUID, date: date.fromisoformat}
_UNION_ORDER = (Need.OBJECTS, Need.NOTHING, Need.FORM)


def load(value: Any, hint: Any, note: Note, *, exact: bool = False) -> Any:
    """Rebuild a value of type `hint` from decoded JSON, or raise `Misfit`.

    A value that needs no conversion is checked against `hint` only if `exact` is set.
    """
    if not exact and not need(hint):
        return value
    value, note = notes.detached(value, note)
    if notes.AS_IS in note:
        return value
    kind, args = parts(hint)
    if kind is Union:
        return _one_of(value, hints.members(hint), note, exact)
    if kind is Literal:
        return _listed(value, args, exact)
    if is_a(kind, Enum):
        return _member(value, kind, exact)
    if hints.is_model(kind) and (value is not None or exact or notes.MEMBER in note):
        return _made(kind, lambda: _model(value, kind, note))
    if value is None and not exact:
        return None
    if hints.is_dataclass(kind):
        return _made(kind, lambda: _dataclass(value, kind, args, note, exact))
    if base := hints.base_of(kind):
        plain = _container(value, base, kind, args, note, exact)
        if notes.FACTORY in note:
            return _made(kind, lambda: kind(_factory(note[notes.FACTORY], args), plain))
        if notes.SUBCLASS in note:
            return _made(kind, lambda: _as_subclass(plain, kind))
        return plain
    return _container(value, kind, kind, args, note, exact)


def _factory(name: str, args: tuple[Any, ...]) -> Any:
    """Find a `defaultdict` factory by name: the annotated value class, or a well-known type."""
    annotated = parts(args[-1])[0] if args else None
    return annotated if getattr(annotated, "__name__", None) == name else notes.FACTORIES.get(name)


def _as_subclass(plain: Any, kind: Any) -> Any:
    if isinstance(plain, datetime | time):
        day = plain.timetuple()[:3] if isinstance(plain, datetime) else ()
        clock = plain.hour, plain.minute, plain.second, plain.microsecond
        return kind(*day, *clock, tzinfo=plain.tzinfo, fold=plain.fold)
    if isinstance(plain, date):
        return kind(plain.year, plain.month, plain.day)
    if isinstance(plain, timedelta):
        return kind(plain.days, plain.seconds, plain.microseconds)
    return kind(str(plain) if isinstance(plain, UUID) else plain)


def _container(
    value: Any, base: Any, kind: Any, args: tuple[Any, ...], note: Note, exact: bool
) -> Any:
    if isinstance(value, list) and (base in (*LISTS, *SETS) or hints.is_named_tuple(base)):
        return _items(value, base, args, note, exact)
    is_dict = isinstance(value, dict) and not isinstance(value, MultiValueDict)
    if is_dict and (base in DICTS or hints.is_typed_dict(base)):
        return _entries(value, kind, args, note, exact)
    if base in SETS or (exact and not _may_be(value, base)):
        raise Misfit(f"is not a {getattr(kind, '__name__', kind)}")
    return value


def _part(value: Any, hint: Any, note: Note, place: str | int, exact: bool) -> Any:
    try:
        return load(value, hint, notes.about(note, place), exact=exact)
    except Misfit as misfit:
        raise misfit.inside(place) from None


def _items(value: list[Any], kind: Any, args: tuple[Any, ...], note: Note, exact: bool) -> Any:
    if exact and kind is tuple and args and args[-1] is not ... and len(args) != len(value):
        raise Misfit("is not of the length that its annotation gives")
    items = [
        _part(value[at], hint, note, at, exact)
        for at, hint in enumerate(hints.items_of(kind, args, len(value)))
    ]
    if hints.is_named_tuple(kind):
        try:
            return _made(kind, lambda: kind(*items))
        except Misfit:
            if exact or need(kind) is Need.OBJECTS:
                raise
            return value
    if kind in SETS:
        whole = frozenset if note.get(notes.FROZEN, kind is frozenset) else set
        return _made(whole, lambda: whole(items))
    return tuple(items) if kind is tuple else items


def _entries(
    value: dict[str, Any], kind: Any, args: tuple[Any, ...], note: Note, exact: bool
) -> dict[Any, Any]:
    of_keys, of_value = hints.entries_of(kind, args)
    noted, loaded = note.get(notes.KEYS, {}), {}
    for text, each in value.items():
        if text in noted:
            key = load(noted[text][0], of_keys, noted[text][1])
        else:
            key = read_key(text, of_keys, exact=exact)
        try:
            loaded[key] = _part(each, of_value(text), note, text, exact)
        except TypeError:
            raise Misfit("has a key that would come back without a hash") from None
    return loaded


def spell_key(key: Any) -> str:
    return str(key.value if isinstance(key, Enum) else key)


def read_key(text: str, hint: Any, *, exact: bool = False) -> Any:
    """Convert a dict key from its JSON text to the annotated type, such as an int or an enum.

    Text that cannot be converted is returned as it is. With `exact`, or for an enum, it raises
    `Misfit` instead.
    """
    kind = parts(hint)[0]
    if is_a(kind, Enum):
        for member in kind:
            if spell_key(member) == text:
                return member
        raise Misfit(f"has a key that is no member of {kind.__name__}")
    if isinstance(kind, type) and kind in _KEY_READERS:
        with suppress(ValueError):
            if spell_key(key := _KEY_READERS[kind](text)) == text:
                return key
        if exact:
            raise Misfit(f"has a key that is not a {kind.__name__}")
    return text


def _may_be(value: Any, kind: Any) -> bool:
    try:
        return isinstance(value, int | float if kind is float else kind)
    except TypeError:  # `isinstance` refuses Any, type variables and protocols.
        return not hints.is_typed_dict(kind)


def in_order(members: list[Any]) -> list[Any]:
    """Sort a union's members into the order to try them in, if the stored data names none."""
    return sorted(members, key=lambda each: _UNION_ORDER.index(need(each)))


def _one_of(value: Any, members: list[Any], note: Note, exact: bool) -> Any:
    if chosen := note.get(notes.MEMBER):
        for each in members:
            if hints.label(each) == chosen:
                if not notes.is_stale(note, value):
                    return load(value, each, note, exact=exact)
                with suppress(Misfit):
                    return load(value, each, note, exact=True)
                note = notes.NONE
    others = [each for each in members if each is not NoneType]
    if value is None and others != members:
        return None
    if len(others) == 1:
        # There is only one type to try, so skip the two passes below (exact, then lenient). They
        # would double the work at each level of nesting.
        return load(value, others[0], note, exact=exact and need(others[0]) is not Need.OBJECTS)
    misfits = []
    for is_exact in (True, False):
        for each in in_order(others):
            try:
                if is_exact or need(each) is Need.OBJECTS:
                    return load(value, each, note, exact=is_exact)
            except Misfit as misfit:
                misfits.append(misfit)
    if exact or any(need(each) is Need.OBJECTS for each in others):
        raise misfits[0]
    return value


def _listed(value: Any, listed: tuple[Any, ...], exact: bool) -> Any:
    plain = [each.value if isinstance(each, Enum) else each for each in listed]
    equal = [at for at, each in enumerate(plain) if each == value]
    for at in sorted(equal, key=lambda at: type(plain[at]) is not type(value)):
        return listed[at] if isinstance(listed[at], Enum) else value
    if value is None and not exact:
        return None
    raise Misfit("is none of the values that its annotation lists")


def _member(value: Any, kind: Any, exact: bool) -> Any:
    if exact and isinstance(value, bool) and not any(each.value is value for each in kind):
        # `True == 1`, so without this check True would load as the member whose value is 1.
        raise Misfit(f"is no member of {kind.__name__}")
    is_tuple = isinstance(value, list) and any(isinstance(each.value, tuple) for each in kind)
    try:
        return kind(tuple(value) if is_tuple else value)
    except Exception:
        if value is None and not exact:
            return None
        raise Misfit(f"is no member of {kind.__name__}") from None


def _model(value: Any, kind: Any, note: Note) -> Any:
    """Build a pydantic model, then restore the fields that its JSON or validators changed."""
    model = pydantics.validated(kind, value)
    if not note:
        return model
    read = pydantics.values_of(model)
    edited = {
        f".{name}"
        for name in read
        if notes.is_stale(notes.about(note, name), pydantics.entry_of(kind, value, name))
    }
    for name in note.get(notes.KEPT, ()):
        about = notes.about(note, name)
        is_stored = pydantics.is_root(kind) or pydantics.key_of(kind, value, name) is not None
        if f".{name}" in edited if notes.COPY in about else not is_stored:
            continue
        stored = about.get(notes.COPY, pydantics.entry_of(kind, value, name))
        hint, inner = pydantics.annotation_of(kind, name), about.get(notes.INNER, notes.NONE)
        # Someone may have edited the field into a form that pydantic can read but we cannot. In
        # that case, keep the value that pydantic gave it.
        with suppress(Misfit):
            kept = load(stored, hint, inner, exact=notes.LOOSE not in about)
            if name not in read or difference(kept, read[name], Allow.NOTHING):
                pydantics.put(model, name, kept)
    pydantics.restore_set_fields(model, {key: note[key] for key in note.keys() - edited})
    return model


def _dataclass(value: Any, kind: Any, args: tuple[Any, ...], note: Note, exact: bool) -> Any:
    of_field, fields = hints.fields_of(kind, args), dataclasses.fields(kind)
    given = {name: _part(each, of_field[name], note, name, exact) for name, each in value.items()}
    if note.get(notes.BARE):
        made = object.__new__(kind)
        later = {f.name: _default(f) for f in fields if f.init and f.name not in given} | given
    else:
        later = {f.name: given[f.name] for f in fields if not f.init and f.name in given}
        kept = [name for name in note.get(notes.KEPT, ()) if name in given and name not in later]
        passed = given | {name: notes.copied(given[name]) for name in kept}
        made = kind(**{name: each for name, each in passed.items() if name not in later})
        # The constructor may have changed some fields, so restore their stored values. Keep a
        # change that is only one of type, such as a list that became a tuple.
        later |= {
            name: given[name]
            for name in kept
            if difference(getattr(made, name, None), given[name], Allow.PLAINER, anything)
        }
    for name, each in later.items():
        object.__setattr__(made, name, each)
    return made


def _default(field: "dataclasses.Field[Any]") -> Any:
    """Return the default of a field that was added after the value was stored."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    default: Any = field.default
    is_pydantic = hasattr(default, "get_default")  # pydantic's `Field()` wraps the default.
    if default is dataclasses.MISSING or (is_pydantic and default.is_required()):
        raise Misfit("is missing", (field.name,))
    return default.get_default(call_default_factory=True) if is_pydantic else default


def _made(kind: Any, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (Misfit, RecursionError):
        raise
    except Exception as error:
        raise Misfit(f"does not make a {kind.__name__} ({type(error).__name__})") from None
