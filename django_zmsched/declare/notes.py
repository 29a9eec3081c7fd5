"""Notes say about a stored value what neither its plain form nor its annotation does.

A note is a dict. Under ".name" or ".3" it has the note about that part of the value, and under
the keys below what it says about the value itself. Most values need none.

A note can choose among the classes that the annotation names, but it cannot have one imported.
"""

from collections.abc import Iterable, Mapping
from typing import Any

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
#: The fields of a pydantic model that were set.
SET = "set"
#: The fields that a model's own JSON does not give back, with their plain values.
PLAIN = "plain"
#: The same for fields that need their annotation: a plain form and a note for each.
TYPED = "typed"

FACTORIES = {each.__name__: each for each in (bool, int, float, str, list, tuple, set, dict)}


class Misfit(Exception):
    """A value does not fit its annotation. The text quotes no value, since it reaches logs."""

    def __init__(self, why: str, path: tuple[str | int, ...] = ()) -> None:
        self.why, self.path = why, path

    def inside(self, place: str | int) -> "Misfit":
        return Misfit(self.why, (place, *self.path))


def about(note: Note, place: str | int) -> Note:
    """Return the note about one part of a value."""
    return note.get(f".{place}", NONE) if note else NONE


def gathered(parts: Iterable[tuple[str | int, Note]]) -> dict[str, Any]:
    """Return the note about a value, given those about its parts."""
    return {f".{place}": note for place, note in parts if note}
