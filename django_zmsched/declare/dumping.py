"""Turns a value into JSON-ready data, plus a "note" of what else `loading` needs to restore it."""

from collections import abc, defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache
from types import NoneType
from typing import Any, Literal, Union

from django.utils.datastructures import MultiValueDict

from .. import compat, payloads
from ..exceptions import InvalidPayload
from ..payloads import Misfit, Noted
from . import hints, loading, notes, pydantics
from .comparing import Allow, Waiver, anything, difference, nothing
from .hints import DICTS, LISTS, SETS, Need, is_a, need, parts
from .notes import NONE, Note

Dumped = tuple[Any, Note]
#: A dumped pydantic field: its JSON-ready data, how to restore it, and whether nothing was lost.
_Field = tuple[Any, Note, bool]
#: The passes in which `_choose` looks for a union member that fits a value, strictest first. Each
#: says whether types must match exactly, and how much the value may change in storage.
_PASSES = (
    (True, Allow.NOTHING),
    (True, Allow.PLAINER),
    (True, Allow.CONVERTED),
    (False, Allow.CONVERTED),
)


class Dumper:
    """Makes one payload's values JSON-ready. `roundtrip` then checks that they load unchanged.

    A value that does not match its annotation is left as it is, for `payloads` to take or refuse.
    """

    def __init__(self, waiver: Waiver, *, careful: bool, converts: bool = True) -> None:
        self.waiver = waiver
        #: Whether to rebuild every dataclass as a test that it loads unchanged. That is slow, so by
        #: default only those with a custom constructor are tested.
        self._careful = careful
        #: Whether a plain value, such as a dict, may come back as its annotated class.
        self._converts = converts
        #: Set when the JSON alone would load wrong values, without the extra type data (notes).
        self.needs_notes = False

    def dump(self, value: Any, hint: Any) -> Dumped:
        if not need(hint):
            return value, NONE
        if type(value := compat.evaluated(value)) is Noted and self._converts:
            # A `Noted` dict was read from a stored payload, so it is JSON-ready already.
            if not is_plain(value):
                raise Misfit("is part of a stored payload, so only plain values can be put in it")
            return value, NONE
        plain, note = self._dump(value, hint)
        if note and type(plain) in (dict, Noted):
            return Noted(*notes.detached(plain, note), needed=self.needs_notes), NONE
        return plain, note

    def _dump(self, value: Any, hint: Any) -> Dumped:
        own, (kind, args) = type(value), parts(hint)
        if kind is Union:
            return self._one_of(value, hints.members(hint))
        if is_a(own, Enum) and (own is kind or (kind is Literal and value in args)):
            return value.value, NONE
        if (hints.is_model(kind) or hints.is_dataclass(kind)) and is_a(own, kind):
            if own is not kind:
                raise Misfit(f"is a {own.__name__}, but would come back as {kind.__name__}")
            return self._model(value) if hints.is_model(kind) else self._dataclass(value, hint)
        if not self._converts and _would_convert(value, kind) and is_plain(value, anything):
            return value, {notes.AS_IS: True}
        if hints.is_model(kind) and is_a(own, dict) and not is_plain(value):
            # A dict holding objects was given for a pydantic model, so build and dump the model.
            try:
                model = kind.model_validate(notes.copied(value))
            except Exception:
                return value, NONE
            return self._model(model)
        base = hints.base_of(kind)
        plain, note = self._container(value, base or kind, kind, args)
        if not base or own is not kind:
            return plain, note
        if isinstance(value, defaultdict):
            return plain, {**note, notes.FACTORY: getattr(value.default_factory, "__name__", "")}
        return plain, {**note, notes.SUBCLASS: True}

    def _part(self, value: Any, hint: Any, place: str | int) -> Dumped:
        try:
            return self.dump(value, hint)
        except Misfit as misfit:
            raise misfit.inside(place) from None

    def _container(self, value: Any, base: Any, kind: Any, args: tuple[Any, ...]) -> Dumped:
        own = type(value)
        is_set = base in SETS and is_a(own, abc.Set)
        takes_items = base in (*LISTS, *SETS) or hints.is_named_tuple(base)
        if is_set or (takes_items and is_a(own, list | tuple)):
            of_items = hints.items_of(base, args, len(value))
            items = list(map(self._part, value, of_items, range(len(value))))
            if is_set:  # Sort a set, so that `replace=True` does not see an equal set as a change.
                items.sort(key=lambda each: (repr(each[0]), repr(each[1])))
            note = notes.gathered((at, each[1]) for at, each in enumerate(items))
            if is_set and (own is frozenset) != (base is frozenset) and own in (set, frozenset):
                note[notes.FROZEN] = own is frozenset
            return [each[0] for each in items], note
        takes_entries = base in DICTS or hints.is_typed_dict(base)
        if takes_entries and is_a(own, dict) and not is_a(own, MultiValueDict):
            return self._entries(value, kind, args)
        return value, NONE

    def _entries(self, value: dict[Any, Any], kind: Any, args: tuple[Any, ...]) -> Dumped:
        of_keys, of_value = hints.entries_of(kind, args)
        entries, keys = {}, {}
        for at, (key, each) in enumerate(value.items()):
            text, noted = self._key(key, of_keys)
            if text in entries:
                raise Misfit("has two keys that are spelt alike")
            entries[text] = self._part(each, of_value(text), key if type(key) is str else at)
            if noted:
                keys[text] = noted
        note = notes.gathered((text, each[1]) for text, each in entries.items())
        plain = {text: each[0] for text, each in entries.items()}
        return plain, {**note, notes.KEYS: keys} if keys else note

    def _key(self, key: Any, hint: Any) -> tuple[Any, Dumped | None]:
        """Return the string to use for a dict key in JSON, and a dumped copy of the key or None.

        The copy is returned only if the key cannot be rebuilt from the string alone.
        """
        if type(key) is str or hints.is_open(parts(hint)[0]):
            return key, None
        with suppress(Misfit, ValueError):
            text = loading.spell_key(key)
            if not difference(key, loading.read_key(text, hint), Allow.PLAINER, self.waiver):
                return text, None
        plain, note = dumped = self.dump(key, hint)
        if not _fits(dumped, hint):
            return key, None
        if isinstance(plain, list | dict):
            return payloads.encode([plain, note] if note else plain, ""), dumped
        return loading.spell_key(key), dumped

    def _one_of(self, value: Any, members: list[Any]) -> Dumped:
        others = [each for each in members if each is not NoneType]
        if value is None and others != members:
            return None, NONE
        if len(others) == 1:
            plain, note = self.dump(value, others[0])
            noted = {**note, notes.MEMBER: hints.label(others[0])} if plain is None else note
            return plain, noted
        member, (plain, note) = self._choose(value, others)
        readers = [each for each in members if _fits((plain, note), each)]
        if member is None or readers == [member]:
            return plain, note
        check = {} if isinstance(plain, list | dict) else {notes.CHECK: notes.checksum(plain)}
        return plain, {**note, **check, notes.MEMBER: hints.label(member)}

    def _choose(self, value: Any, members: list[Any]) -> tuple[Any, Dumped]:
        """Return the union member that best restores the value (or None), and the dumped value."""
        members = sorted(loading.in_order(members), key=lambda m: parts(m)[0] is not type(value))
        dumped: dict[int, Dumped] = {}
        refusals: dict[int, Misfit] = {}
        for exact, allow in _PASSES:
            for at, member in enumerate(members):
                takes_loosely = need(member) is Need.OBJECTS or parts(member)[0] is type(value)
                if at in refusals or not (exact or takes_loosely):
                    continue
                try:
                    dumped[at] = dumped.get(at) or self._carefully(value, member)
                except Misfit as misfit:
                    refusals[at] = misfit
                    continue
                if _gives_back(value, dumped[at], member, allow, self.waiver, exact=exact):
                    return member, dumped[at]
        if refusals:
            raise refusals[min(refusals)]
        # No member fits. Prefer the value's own class, which gives the clearest error later.
        if parts(members[0])[0] is type(value) and not isinstance(value, list | dict):
            return members[0], dumped[0]
        return None, (value, NONE)

    def _carefully(self, value: Any, hint: Any) -> Dumped:
        was, self._careful = self._careful, True
        try:
            return self.dump(value, hint)
        finally:
            self._careful = was

    def _dataclass(self, value: Any, hint: Any) -> Dumped:
        fields = {
            name: self._part(getattr(value, name), each, name)
            for name, each in hints.fields_of(*parts(hint)).items()
            if hasattr(value, name)
        }
        plain = {name: each[0] for name, each in fields.items()}
        note = notes.gathered((name, each[1]) for name, each in fields.items())
        has_code = hints.has_own_constructor(type(value))
        if not (has_code or self._careful):
            return plain, note
        # A constructor may set fields itself, say from the clock, and would give them other values
        # when the job is loaded. There are two ways round that: overwrite the fields after the
        # constructor has run (`kept`), or do not call it at all (`bare`).
        kept = plain, {**note, notes.KEPT: list(fields)}
        bare = plain, {**note, notes.BARE: True}
        try:
            made = _back((plain, note), hint)
            if not difference(value, made, Allow.CONVERTED, self.waiver):
                return kept if has_code else (plain, note)
            self.needs_notes |= any(getattr(made, n) != getattr(value, n) for n in fields)
        except (Misfit, AttributeError):
            made, self.needs_notes = None, True
        for dumped in (kept, bare):
            if _gives_back(value, dumped, hint, Allow.CONVERTED, self.waiver):
                return dumped
        return bare if made is None else kept

    def _model(self, model: Any) -> Dumped:
        kind, sent, path = type(model), pydantics.values_of(model), None
        field = cache(lambda name: self._field(sent[name], pydantics.annotation_of(kind, name)))
        for form in pydantics.plain_forms(model):
            for in_place in (True, False):
                try:
                    read = loading.load(form, kind, NONE, exact=True)
                    plain, note = self._amended(model, read, form, field, in_place=in_place)
                    back = loading.load(plain, kind, note, exact=True) if note else read
                except Misfit:
                    continue
                if not (found := difference(model, back, Allow.PLAINER, self.waiver)):
                    unnoted = pydantics.values_of(read)
                    if any(sent.get(name) != unnoted.get(name) for name in kind.model_fields):
                        self.needs_notes = True
                    return plain, note
                path = path or found.path
        raise Misfit(
            f"is {'in ' if path else ''}a {kind.__name__} that its own JSON does not give back "
            "whole, as when a field is secret, excluded or private",
            path or (),
        )

    def _amended(
        self,
        model: Any,
        back: Any,
        plain: Any,
        field: Callable[[str], _Field | None],
        *,
        in_place: bool,
    ) -> Dumped:
        """Return a model's JSON, and the extra data (note) that loading needs to restore the model.

        `back` is what the JSON alone loads as. With `in_place`, a field that loads wrongly is
        corrected in the JSON instead of being copied to the note, so that someone who edits the
        payload edits its only copy. The model's validators may refuse the corrected JSON.
        """
        kind: Any = type(model)
        read = pydantics.values_of(back)
        note = pydantics.note_set_fields(model, back)
        for name, each in pydantics.values_of(model).items():
            # Skip a field with `exclude=True`, since the user may not want it stored at all.
            if pydantics.is_excluded(kind, name):
                continue
            differs = name not in read or difference(each, read[name], Allow.PLAINER, self.waiver)
            if not (differs or pydantics.has_validators(kind)) or not (dumped := field(name)):
                continue
            own, about, is_whole = dumped
            if not (differs or is_whole):
                continue
            note.setdefault(notes.KEPT, []).append(name)
            if notes.SET in (earlier := note.pop(f".{name}", NONE)):
                about = {**about, notes.SET: earlier[notes.SET]}
            key, entry = pydantics.key_of(kind, plain, name), pydantics.entry_of(kind, plain, name)
            may_replace = (differs and in_place) or notes.spelt(own) == notes.spelt(entry)
            if may_replace and key is not None:
                plain = {**plain, key: own}
            elif may_replace and pydantics.is_root(kind):
                plain, inner = notes.detached(own, about.get(notes.INNER, NONE))
                about = {**about, notes.INNER: inner} if inner else about
            else:
                about = {**about, notes.COPY: own}
            note |= notes.gathered([(name, dict(about))])
        for name in pydantics.values_of(model):
            if notes.about(note, name).keys() - {notes.INNER, notes.LOOSE}:
                entry = pydantics.entry_of(kind, plain, name)
                note[f".{name}"][notes.CHECK] = notes.checksum(entry)
        return plain, note

    def _field(self, value: Any, hint: Any) -> _Field | None:
        """Dump a pydantic field by its annotation, or return None if it would load differently."""
        with suppress(Misfit):
            plain, note = _stored(self._carefully(value, hint))
            about: dict[str, Any] = {notes.INNER: note} if note else {}
            try:
                back = loading.load(plain, hint, note, exact=True)
            except Misfit:
                back, about[notes.LOOSE] = loading.load(plain, hint, note), True
            if not difference(value, back, Allow.NOTHING):
                return plain, about, True
            if is_plain(value) and not difference(value, plain, Allow.NOTHING):
                return plain, {notes.INNER: {notes.AS_IS: True}}, True
            if not difference(value, back, Allow.PLAINER, self.waiver):
                return plain, about, False
        return None


def is_plain(value: Any, waiver: Waiver = nothing) -> bool:
    """Whether the value can be stored and read back without an annotation."""
    return _gives_back(value, (value, NONE), Any, Allow.PLAINER, waiver)


def _would_convert(value: Any, kind: Any) -> bool:
    """Whether the value is not a `kind` now, but would be converted to one when loaded."""
    is_made = is_a(kind, Enum | tuple) or hints.is_model(kind) or hints.is_dataclass(kind)
    return kind is Literal or ((is_made or kind in SETS) and not isinstance(value, kind))


def _stored(dumped: Dumped) -> Dumped:
    try:
        text = payloads.encode_exactly(Noted({"": dumped[0]}, dumped[1]), "")[0]
        whole, note = notes.detached(payloads.decode(text), NONE)
    except InvalidPayload:
        raise Misfit("cannot be stored") from None
    return whole[""], note


def _back(dumped: Dumped, hint: Any, *, exact: bool = False) -> Any:
    plain, note = _stored(dumped)
    return loading.load(plain, hint, note, exact=exact)


def _fits(dumped: Dumped, hint: Any) -> bool:
    try:
        _back(dumped, hint, exact=True)
    except Misfit:
        return False
    return True


def _gives_back(
    value: Any, dumped: Dumped, hint: Any, allow: Allow, waiver: Waiver, *, exact: bool = False
) -> bool:
    try:
        return not difference(value, _back(dumped, hint, exact=exact), allow, waiver)
    except Misfit:
        return False
