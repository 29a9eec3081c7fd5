"""Reads and checks the values of options. In each reader, `what` names the option for errors."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from ..exceptions import InvalidOption

Duration = timedelta | float
Errors = type[BaseException] | tuple[type[BaseException], ...]
Reader = Callable[[Any, str], Any]

LONGEST = timedelta(days=36_525)
# Matches NUL and lone surrogates, which we refuse in text because databases cannot store them.
UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def refuse(what: str, wanted: str, value: object) -> InvalidOption:
    shown = f"{value.total_seconds():g} s" if isinstance(value, timedelta) else reprlib.repr(value)
    return InvalidOption(f"{what} must be {wanted}, not {shown}")


def span(value: object, what: str) -> timedelta:
    """Read a duration that may be zero."""
    if isinstance(value, bool) or not isinstance(value, timedelta | int | float):
        raise refuse(what, "a timedelta or a number of seconds", value)
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise refuse(what, "a duration that is not negative and at most 100 years", value)
    return value if isinstance(value, timedelta) else timedelta(seconds=value)


def duration(value: object, what: str) -> timedelta:
    negative = isinstance(value, int | float) and value < 0
    if negative or not (read := span(value, what)):
        raise refuse(what, "a positive duration", value)
    return read


def seconds(value: object, what: str) -> float:
    return duration(value, what).total_seconds()


def pause(value: object, what: str) -> float:
    """Read a duration that may be zero, and return it in seconds."""
    return span(value, what).total_seconds()


def instant(value: object, what: str) -> datetime:
    if not isinstance(value, datetime):
        raise refuse(what, "an aware datetime", value)
    if value.utcoffset() is None:
        raise InvalidOption(f"{what} must be an aware datetime; {value} has no time zone")
    if not 1000 < value.year < 9800:
        raise InvalidOption(f"{what} must lie between the years 1000 and 9800, not in {value.year}")
    return value.astimezone(UTC)


def expiry(value: object, what: str) -> datetime | timedelta:
    return instant(value, what) if isinstance(value, datetime) else duration(value, what)


def text(value: object, what: str, longest: int) -> str:
    if not isinstance(value, str):
        raise refuse(what, "a string", value)
    if not 1 <= len(value) <= longest:
        raise InvalidOption(f"{what} must have 1 to {longest:,} characters, not {len(value):,}")
    if UNSTORABLE.search(value):
        raise InvalidOption(f"{what} cannot contain NUL or a lone surrogate")
    return str.__str__(value)


def key(value: object, what: str) -> str:
    return text(value, what, 1000)


def name(value: object, what: str, longest: int = 200) -> str:
    """Read a name for logs and pages: one printable line, stripped of surrounding blanks."""
    if isinstance(value, str) and not value.strip():
        raise InvalidOption(f"{what} cannot be empty")
    read = text(value.strip() if isinstance(value, str) else value, what, longest)
    if not read.isprintable():
        raise refuse(what, "printable text on one line", value)
    return read


def queue(value: object, what: str) -> str:
    read = name(value, what, 100)
    if "," in read:
        raise refuse(what, "a name without a comma", value)
    return read


def names(value: object, what: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise refuse(what, "a list of names", value)
    return tuple(name(item, what) for item in value)


def integer(value: object, what: str, least: int = -(2**31) + 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise refuse(what, f"a whole number from {least:,} to {2**31 - 1:,}", value)
    return int(value)


def count(value: object, what: str) -> int:
    return integer(value, what, least=1)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise refuse(what, "True or False", value)
    return value


def errors(value: object, what: str) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise refuse(what, "an exception class or a tuple of them", value)
    return kinds


def mapping(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise refuse(what, "a dict", value)
    return dict(value)


def choice(*words: str) -> Reader:
    def read(value: object, what: str) -> str:
        word = value.strip().lower() if isinstance(value, str) else None
        if word is None or word not in words:
            raise refuse(what, " or ".join(map(repr, words)), value)
        return word

    return read


def optional(reader: Reader) -> Reader:
    return lambda value, what: None if value is None else reader(value, what)


def suggestion(word: object, known: Iterable[str]) -> str:
    spelled = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(str(word)[:200].strip().lower(), spelled, n=1)
    return f"; did you mean {spelled[nearest[0]]!r}?" if nearest else ""


def unknown(kind: str, word: object, known: Collection[str]) -> InvalidOption:
    hint = suggestion(word, known) or f"; the choices are {', '.join(known)}"
    return InvalidOption(f"unknown {kind} {reprlib.repr(word)}{hint}")


def read_all(
    given: Mapping[str, Any],
    readers: Mapping[str, Reader],
    problems: list[str] | None = None,
    kind: str = "option",
) -> dict[str, Any]:
    """Read each option. Faults are added to `problems`, or raised when there is no such list."""
    read = {}
    for option, value in given.items():
        try:
            if option not in readers:
                raise unknown(kind, option, readers)
            read[option] = readers[option](value, option)
        except ValueError as error:
            if problems is None:
                raise
            problems.append(str(error))
    return read


def ascii_only(text: str) -> str:
    """Escape non-ASCII characters and drop NUL, so that any database can store the text."""
    return text.replace("\x00", "").encode("ascii", "backslashreplace").decode()
