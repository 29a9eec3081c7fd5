"""Defines notes, which keep what a stored value's JSON and its annotation cannot tell.

A note is a dict. Under ".name" or ".3" it has the note about that part of the value, and under the
keys below what it says about the value itself. Most values need none.

The note about a dict is stored with that dict, as a `Noted`, so that it follows when the dict is
moved or enqueued again. The note about any other value is part of the note about its container.

A payload can be edited. So a note that would undo an edit has a `CHECK`, and lapses after one.

A note can choose among the classes that the annotation names, but can never cause an import.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from ..payloads import Noted

Note = Mapping[str, Any]
NONE: Note = {}

#: Names the member of a union that the value had, if its plain form fits several.
MEMBER = "member"
#: True for a dataclass that is rebuilt without its constructor, since that would change its fields.
BARE = "bare"
#: True if the value is of the annotated subclass of a plain type, such as `Counter`.
SUBCLASS = "subclass"
#: Whether a set is frozen. It is noted only if the annotation names the other kind of set.
FROZEN = "frozen"
#: The name of a `defaultdict`'s factory, which is one of `FACTORIES`.
FACTORY = "factory"
#: Maps a dict key's text to its plain form and note, if the text alone cannot restore the key.
KEYS = "keys"
#: True for a plain part of a result that must stay plain, although its annotation would convert it.
AS_IS = "as-is"
#: Lists the fields whose stored values override what a constructor or validator makes of them.
KEPT = "kept"
#: The `checksum` of the stored value that the note was written for.
CHECK = "check"

#: Whether a pydantic field was set, if reading the model's JSON would say otherwise.
SET = "set"
#: The plain form of a `KEPT` pydantic field, if the model's JSON has to hold a different one.
COPY = "copy"
#: The note about the value of a `KEPT` pydantic field.
INNER = "inner"
#: True for a `KEPT` pydantic field whose value does not exactly match its annotation.
LOOSE = "loose"

FACTORIES = {
    each.__name__: each
    for each in (bool, int, float, str, list, tuple, set, dict, Decimal, timedelta, Counter)
}


def about(note: Note, place: str | int) -> Note:
    """Return the note about one part of a value."""
    return note.get(f".{place}", NONE) if note else NONE


def gathered(parts: Iterable[tuple[str | int, Note]]) -> dict[str, Any]:
    """Return the note about a value, given those about its parts."""
    return {f".{place}": note for place, note in parts if note}


def detached(plain: Any, note: Note) -> tuple[Any, Note]:
    """Take the note off a `Noted` dict. Return the bare value, and both notes merged."""
    return (dict(plain), {**note, **plain.note}) if type(plain) is Noted else (plain, note)


def copied(value: Any) -> Any:
    """Copy a value's lists, sets and dicts, without notes, for code that may modify them."""
    if type(value) in (dict, Noted):
        return {key: copied(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(copied, value))
    return set(value) if type(value) is set else value


def spelt(plain: Any) -> str:
    """Return a plain form as canonical text, which ignores notes and the order of keys."""
    return json.dumps(plain, sort_keys=True, default=lambda each: [str(each)])


def checksum(plain: Any) -> int:
    return zlib.crc32(spelt(plain).encode())


def is_stale(note: Note, plain: Any) -> bool:
    """Whether the value has been edited since the note was written."""
    return CHECK in note and note[CHECK] != checksum(plain)
