"""Defines notes: extra data stored beside a value, when JSON and annotation cannot restore it.

A note is a dict, and most values need none. The constants below are its keys for facts about the
value itself. A key such as ".name" or ".3" holds the note about that field or item.

A dict carries its own note, as a `Noted`, so that the note follows when the dict is moved or
enqueued again. The note about any other value is part of the note about its container.

People can edit a payload, so a note that would undo an edit has a checksum and is ignored once the
value changes. A note can choose among the annotated classes, but can never cause an import.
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

#: This key, stored beside a value, says which member of a union it was, if its JSON fits several.
MEMBER = "member"
#: This key, stored beside a dataclass, says to skip its constructor, which would change its fields.
BARE = "bare"
#: This key, stored beside a value, says to load it as its annotated subclass, such as `Counter`.
SUBCLASS = "subclass"
#: This key, stored beside a set, says whether it is frozen, if its annotation says the opposite.
FROZEN = "frozen"
#: This key, stored beside a `defaultdict`, holds the name of its factory, such as "list".
FACTORY = "factory"
#: This key, stored beside a dict, holds the dumped form of each dict key that cannot be rebuilt
#: from its JSON string alone, such as a tuple.
KEYS = "keys"
#: This key, stored beside part of a result, says to leave it as JSON and ignore its annotation.
AS_IS = "as-is"
#: This key, stored beside an object, lists the fields to set to their stored values after the
#: object is constructed, in case its constructor changed them.
KEPT = "kept"
#: This key, stored beside a value, holds its checksum, which shows if someone has edited it since.
CHECK = "check"

#: This key, stored beside a pydantic field, says whether the field counts as explicitly set.
SET = "set"
#: This key, stored beside a pydantic field, holds a copy of the field's value. It is used when the
#: model's own JSON would not restore that value.
COPY = "copy"
#: This key, stored beside a pydantic field, holds the type data for the parts of the field's value.
INNER = "inner"
#: This key, stored beside a pydantic field, says its value need not match its annotation exactly.
LOOSE = "loose"

FACTORIES = {
    each.__name__: each
    for each in (bool, int, float, str, list, tuple, set, dict, Decimal, timedelta, Counter)
}


def about(note: Note, place: str | int) -> Note:
    """Return the part of a value's type information (`note`) that is about one field or item."""
    return note.get(f".{place}", NONE) if note else NONE


def gathered(parts: Iterable[tuple[str | int, Note]]) -> dict[str, Any]:
    """Combine the type information (notes) of a value's fields or items into one dict."""
    return {f".{place}": note for place, note in parts if note}


def detached(plain: Any, note: Note) -> tuple[Any, Note]:
    """Return a value and its note, separating the two if the value is a `Noted` dict.

    Such a dict carries a note of its own, which is merged into `note`.
    """
    return (dict(plain), {**note, **plain.note}) if type(plain) is Noted else (plain, note)


def copied(value: Any) -> Any:
    """Copy nested lists, sets and dicts, so that user code can modify the copy safely.

    A `Noted` dict becomes an ordinary dict.
    """
    if type(value) in (dict, Noted):
        return {key: copied(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(copied, value))
    return set(value) if type(value) is set else value


def spelt(plain: Any) -> str:
    """Return JSON text with sorted keys, so that equal data compares and checksums alike."""
    return json.dumps(plain, sort_keys=True, default=lambda each: [str(each)])


def checksum(plain: Any) -> int:
    return zlib.crc32(spelt(plain).encode())


def is_stale(note: Note, plain: Any) -> bool:
    """Whether the stored value was edited after its type information (`note`) was written."""
    return CHECK in note and note[CHECK] != checksum(plain)
