"""Turns a value into a plain form and a note, from which `loading` makes it again."""

from collections import abc, defaultdict
from contextlib import suppress
from enum import Enum
from types import NoneType
from typing import Any, Literal, Union

from django.utils.datastructures import MultiValueDict

from .. import compat, payloads
from ..exceptions import InvalidPayload
from . import hints, loading, notes, pydantics
from .comparing import Allow, difference
from .hints import DICTS, LISTS, SETS, Need, is_a, need, parts
from .notes import NONE, Misfit, Note

Dumped = tuple[Any, Note]
#: How a union's member is chosen: whether plain values must be as annotated, and what may change.
_PASSES = (
    (True, Allow.NOTHING),
    (True, Allow.PLAINER),
    (True, Allow.CONVERTED),
    (False, Allow.CONVERTED),
)


class Dumper:
    """Dumps the values of one payload. It promises nothing, since `roundtrip` checks the outcome.

    What is not as annotated is left as it is, for `payloads` to take or to refuse.
    """

    def __init__(self, *, careful: bool) -> None:
        #: Whether each dataclass is tried with its constructor. Few need that, and it is slow.
        self._careful = careful
        #: Whether a reader that ignores the notes would get other values.
        self.needs_notes = False

    def dump(self, value: Any, hint: Any) -> Dumped:
        if not need(hint):
            return value, NONE
        value = compat.evaluated(value)
        own, (kind, args) = type(value), parts(hint)
        if kind is Union:
            return self._one_of(value, hints.members(hint))
        if is_a(own, Enum) and (own is kind or (kind is Literal and value in args)):
            return value.value, NONE
        if (hints.is_model(kind) or hints.is_dataclass(kind)) and is_a(own, kind):
            if own is not kind:
                raise Misfit(f"is a {own.__name__}, but would come back as {kind.__name__}")
            return self._model(value) if hints.is_model(kind) else self._dataclass(value, hint)
        base = hints.base_of(kind)
        plain, note = self._container(value, base or kind, kind, args)
        if base and own is kind:
            if isinstance(value, defaultdict):
                return plain, {
                    **note,
                    notes.FACTORY: getattr(value.default_factory, "__name__", ""),
                }
            return plain, {**note, notes.SUBCLASS: True}
        return plain, note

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
            if is_set:  # Sorted, so that `replace` sees equal sets as equal arguments.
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
        """Return its text, and its plain form too if the text does not give it back."""
        if type(key) is str or hints.is_open(parts(hint)[0]):
            return key, None
        with suppress(Misfit, ValueError):
            text = loading.spell_key(key)
            if not difference(key, loading.read_key(text, hint), Allow.PLAINER):
                return text, None
        dumped = self.dump(key, hint)
        with suppress(Misfit):
            _back(dumped, hint, exact=True)
            if isinstance(dumped[0], list | dict):
                return payloads.encode(
                    [dumped[0], dumped[1]] if dumped[1] else dumped[0], ""
                ), dumped
            return loading.spell_key(key), dumped
        return key, None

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
        return plain, {**note, notes.MEMBER: hints.label(member)}

    def _choose(self, value: Any, members: list[Any]) -> tuple[Any, Dumped]:
        """Return the member that gives the value back best, or None, and the value dumped by it."""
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
                if _gives_back(value, dumped[at], member, allow, exact=exact):
                    return member, dumped[at]
        if refusals:
            raise refusals[min(refusals)]
        # The round trip will say what is wrong, and says it best for the value's own class.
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
        if not self._careful or _gives_back(value, (plain, note), hint, Allow.CONVERTED):
            return plain, note
        # Its constructor may scale a price, say, which must not happen a second time.
        bare = plain, {**note, notes.BARE: True}
        if not _gives_back(value, bare, hint, Allow.CONVERTED):
            with suppress(Misfit):
                _back((plain, note), hint)
                return plain, note
            return bare
        try:
            made = _back((plain, note), hint)
            self.needs_notes |= any(getattr(made, n) != getattr(value, n) for n in fields)
        except (Misfit, AttributeError):
            self.needs_notes = True
        return bare

    def _model(self, model: Any) -> Dumped:
        kind, path = type(model), None
        for plain in pydantics.plain_forms(model):
            try:
                back = pydantics.validated(kind, plain)
            except Exception:
                continue
            sent, read = pydantics.values_of(model), pydantics.values_of(back)
            is_changed = any(sent.get(name) != read.get(name) for name in kind.model_fields)
            note = self._amendments(model, back)
            if not (found := difference(model, back, Allow.PLAINER)):
                self.needs_notes |= is_changed
                return plain, note
            path = path or found.path
        raise Misfit(
            f"is {'in ' if path else ''}a {kind.__name__} that its own JSON does not give back "
            "whole, as when a field is secret, excluded or private",
            path or (),
        )

    def _amendments(self, model: Any, back: Any) -> Note:
        """Note what `back` lacks of `model`, and amend it as a reader of the note will."""
        note = dict(pydantics.note_set_fields(model, back))
        pydantics.restore_set_fields(back, note)
        kind, read = type(model), pydantics.values_of(back)
        for name, each in pydantics.values_of(model).items():
            # A field may be excluded so that it is never stored.
            if pydantics.is_excluded(kind, name):
                continue
            if name in read and not difference(each, read[name], Allow.PLAINER):
                continue
            note.pop(f".{name}", None)
            if _gives_back(each, (each, NONE), Any, Allow.NOTHING):
                note.setdefault(notes.PLAIN, {})[name] = each
                pydantics.put(back, name, each)
                continue
            with suppress(Misfit):
                dumped = self._carefully(each, hint := pydantics.annotation_of(kind, name))
                pydantics.put(back, name, _back(dumped, hint))
                note.setdefault(notes.TYPED, {})[name] = dumped
        return note


def _back(dumped: Dumped, hint: Any, *, exact: bool = False) -> Any:
    """Return what a reader would make of it."""
    try:
        text = payloads.encode_exactly(list(dumped), "")[0]
        plain, note = payloads.decode(text)
    except InvalidPayload:
        raise Misfit("cannot be stored") from None
    return loading.load(plain, hint, note, exact=exact)


def _fits(dumped: Dumped, hint: Any) -> bool:
    try:
        _back(dumped, hint, exact=True)
    except Misfit:
        return False
    return True


def _gives_back(
    value: Any, dumped: Dumped, hint: Any, allow: Allow, *, exact: bool = False
) -> bool:
    try:
        return not difference(value, _back(dumped, hint, exact=exact), allow)
    except Misfit:
        return False
