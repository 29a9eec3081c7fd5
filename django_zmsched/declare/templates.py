"""Reads the format strings that make a key of a job's arguments, and fits keys to their columns."""

import hashlib
import re
from collections.abc import Mapping
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from ..common import values
from ..exceptions import InvalidOption, InvalidPayload


class Template(NamedTuple):
    """A format string such as "{tenant_id}"."""

    text: str
    #: The job's arguments that it refers to.
    arguments: frozenset[str]

    def fill(self, arguments: Mapping[str, Any], what: str) -> str:
        try:
            return self.text.format_map(arguments)
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            why = f"the arguments do not fit {what}, {self.text!r} ({type(error).__name__})"
            raise InvalidPayload(why) from None


def read(value: object, what: str) -> Template:
    text = values.key(value, what)
    try:
        fields = [field for _, field, _, _ in Formatter().parse(text) if field is not None]
    except ValueError as error:
        raise InvalidOption(f"{what} {text!r} is not a format string: {error}") from None
    if not fields:
        raise InvalidOption(f"{what} {text!r} names no argument; write it as '{{tenant_id}}'")
    return Template(text, frozenset(re.split(r"[.\[]", field)[0] for field in fields))


def given_key(value: object, what: str) -> str:
    """Read a key that stands for a template's result. An id is spelled as a template spells it."""
    return values.key(str(value) if type(value) in (int, UUID) else value, what)


def fitted(key: str, longest: int) -> str:
    """Hash a key that is too long for its column, or ends in a space, which MySQL would ignore."""
    if len(key) > longest or key.endswith(" "):
        return f"{key[:longest]}#{digest(key)}"
    return key


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
