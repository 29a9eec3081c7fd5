"""Notes say about a stored value what neither its plain form nor its annotation does.

A note is a dict. Under ".name" or ".3" it has the note about that part of the value, and under
the keys below what it says about the value itself. Most values need none.

The note about a dict is stored with that dict, as a `Noted`, so that it follows when the dict is
moved or enqueued again. Any other is part of the note about what holds the value.

A payload can be edited. So a note that would undo an edit has a `CHECK`, and lapses with it.

A note can choose among the classes that the annotation names, but it cannot have one imported.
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

#: The label of the member of a union, where the plain form fits more than one.
MEMBER = "member"
#: True for a dataclass that is rebuilt without its constructor, which would change it.
BARE = "bare"
#: True for a subclass of a plain type, such as a `Counter`, that is of the annotated class.
SUBCLASS = "subclass"
#: Whether a set is frozen, where its annotation would make the other kind.
FROZEN = "frozen"
#: The name of a `defaultdict`'s factory, which is one of `FACTORIES`.
FACTORY = "factory"
#: The keys of a dict that their text does not give back: a plain form and a note for each text.
KEYS = "keys"
#: True for a plain part of a result, which its annotation would convert.
AS_IS = "as-is"
#: The fields whose stored values win over what a constructor or a validator makes of them.
KEPT = "kept"
#: The `checksum` of the stored value that the note was written for.
CHECK = "check"

#: Whether a model's field was set, where reading the model's JSON says otherwise.
SET = "set"
#: The plain form of a kept field, where the model's JSON has to hold another.
COPY = "copy"
#: The note about the plain form of a kept field.
INNER = "inner"
#: True for a kept field whose value is not exactly as annotated.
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
    """Return a plain form without the note that it carries, and its whole note."""
    return (dict(plain), {**note, **plain.note}) if type(plain) is Noted else (plain, note)


def copied(value: Any) -> Any:
    """Copy its lists, sets and dicts, without notes, for code that may change them in place."""
    if type(value) in (dict, Noted):
        return {key: copied(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(copied, value))
    return set(value) if type(value) is set else value


def spelt(plain: Any) -> str:
    """Return a text that two plain forms share if they differ only in their notes."""
    return json.dumps(plain, sort_keys=True, default=lambda each: [str(each)])


def checksum(plain: Any) -> int:
    return zlib.crc32(spelt(plain).encode())


def is_stale(note: Note, plain: Any) -> bool:
    """Whether the value has been edited since the note was written."""
    return CHECK in note and note[CHECK] != checksum(plain)
