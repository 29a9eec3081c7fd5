"""Reads a recurrence rule of RFC 5545 into plain values, and refuses what the RFC forbids."""

import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

from ..common import values
from ..exceptions import InvalidSchedule

MAX_LENGTH = 1000
#: The seconds in one period of each frequency. A month and a year count as their shortest.
PERIODS = {
    "SECONDLY": 1,
    "MINUTELY": 60,
    "HOURLY": 3600,
    "DAILY": 86_400,
    "WEEKLY": 7 * 86_400,
    "MONTHLY": 28 * 86_400,
    "YEARLY": 365 * 86_400,
}
WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
#: The range of each list of numbers. Where it is negative, -1 is the last, and 0 is not allowed.
_RANGES = {
    "BYSECOND": (0, 59),
    "BYMINUTE": (0, 59),
    "BYHOUR": (0, 23),
    "BYMONTHDAY": (-31, 31),
    "BYYEARDAY": (-366, 366),
    "BYWEEKNO": (-53, 53),
    "BYMONTH": (1, 12),
    "BYSETPOS": (-366, 366),
}
_PARTS = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_RANGES)
_FORBIDDEN_UNDER = {
    "BYMONTHDAY": {"WEEKLY"},
    "BYYEARDAY": {"DAILY", "WEEKLY", "MONTHLY"},
    "BYWEEKNO": PERIODS.keys() - {"YEARLY"},
}


@dataclass(frozen=True)
class Rule:
    """A rule's parts, under the RFC's names. Monday is 0."""

    #: The rule in upper case, without blanks or `RRULE:`.
    text: str
    freq: str
    interval: int = 1
    count: int | None = None
    #: A day, a wall time or a time in UTC, as it was written.
    until: date | None = None
    wkst: int = 0
    #: Pairs of a weekday and its number: `-1FR` is (4, -1), and a plain `FR` is (4, 0).
    byday: tuple[tuple[int, int], ...] = ()
    bysecond: tuple[int, ...] = ()
    byminute: tuple[int, ...] = ()
    byhour: tuple[int, ...] = ()
    bymonthday: tuple[int, ...] = ()
    byyearday: tuple[int, ...] = ()
    byweekno: tuple[int, ...] = ()
    bymonth: tuple[int, ...] = ()
    bysetpos: tuple[int, ...] = ()


def refuse(text: object, why: object) -> InvalidSchedule:
    shown = repr(text[:80]) if isinstance(text, str) else reprlib.repr(text)
    return InvalidSchedule(f"bad rule {shown}: {why}")


def parse(text: object) -> Rule:
    if not isinstance(text, str):
        raise refuse(text, "expected a string, such as 'FREQ=MONTHLY;BYMONTHDAY=1'")
    if len(text) > MAX_LENGTH:
        raise refuse(text, f"it is longer than {MAX_LENGTH:,} characters")
    try:
        return _parse(text)
    except ValueError as error:
        raise refuse(text, error) from None


@lru_cache(maxsize=1024)
def _parse(text: str) -> Rule:
    parts: dict[str, Any] = {}
    for part in (written := _split(text)):
        name, equals, value = part.partition("=")
        if not equals:
            raise ValueError("expected parts such as FREQ=MONTHLY, with ; between them")
        if name not in _PARTS:
            raise values.unknown("part", name, _PARTS)
        if name in parts:
            raise ValueError(f"{name} is given twice")
        parts[name] = _value(name, value)
    _check_together(parts)
    return Rule(";".join(written), **{name.lower(): value for name, value in parts.items()})


def _split(text: str) -> list[str]:
    text = text.upper()
    if "DTSTART" in text:
        raise ValueError("it takes no DTSTART; give that as starts_at, and its zone as time_zone")
    if other := re.search("EXDATE|RDATE|EXRULE", text):
        raise ValueError(f"{other[0]} is not supported; a schedule has one RRULE")
    if text.count("RRULE") > 1:
        raise ValueError("a schedule has one RRULE; make a schedule for each")
    # A calendar file folds a long line anywhere, with a line break and one blank.
    text = re.sub(r"(?<=\d)\r?\n[ \t](?=\d)", "", text)
    if apart := re.search(r"(\d+)\s+(\d+)", text):
        # Dropping this blank would turn the days 1 and 5 into the 15th.
        raise ValueError(f"put a comma between {apart[1]} and {apart[2]}")
    text = re.sub(rf"\s(?=(?:{'|'.join(_PARTS)})\s*=)", ";", text)
    return [part for part in "".join(text.split()).removeprefix("RRULE:").split(";") if part]


def _value(name: str, text: str) -> object:
    if name in ("FREQ", "WKST"):
        if text not in (known := PERIODS if name == "FREQ" else WEEKDAYS):
            raise values.unknown(name, text, known)
        return text if name == "FREQ" else WEEKDAYS.index(text)
    if name == "UNTIL":
        return _until(text)
    if name in ("INTERVAL", "COUNT"):
        if not re.fullmatch(r"\+?[0-9]+", text) or not int(text):
            raise ValueError(f"{name} must be a whole number from 1 on, not {text!r}")
        return int(text)
    items = text.removesuffix(",").split(",")
    return tuple(sorted({_day(each) if name == "BYDAY" else _number(name, each) for each in items}))


def _number(name: str, text: str) -> int:
    low, high = _RANGES[name]
    if re.fullmatch("[-+]?[0-9]+", text) and low <= int(text) <= high and (int(text) or not low):
        return int(text)
    wanted = f"{low} to {high}" if low >= 0 else f"1 to {high}, or -1 (the last) to {low}"
    raise ValueError(f"{name} takes numbers from {wanted}, not {text!r}")


def _day(text: str) -> tuple[int, int]:
    match = re.fullmatch(rf"([-+]?0*[1-9][0-9]?)?({'|'.join(WEEKDAYS)})", text)
    if not match:
        raise ValueError(f"BYDAY takes {', '.join(WEEKDAYS)}, or such as 2FR or -1FR, not {text!r}")
    return WEEKDAYS.index(match[2]), int(match[1] or 0)


def _until(text: str) -> date:
    if match := re.fullmatch(
        r"([1-9]\d{3})(\d\d)(\d\d)(?:T(\d\d)(\d\d)(\d\d)(Z)?)?", text, re.ASCII
    ):
        year, month, day, hour, minute, second = (int(each or 0) for each in match.groups()[:6])
        with suppress(ValueError):
            read = datetime(
                year, month, day, hour, minute, second, tzinfo=UTC if match[7] else None
            )
            return read if match[4] else read.date()
    raise ValueError(
        f"UNTIL must be like 20271231, 20271231T090000 or 20271231T090000Z, not {text!r}"
    )


def _check_together(parts: dict[str, Any]) -> None:
    if not (freq := parts.get("FREQ")):
        raise ValueError("FREQ is missing, as in FREQ=MONTHLY")
    if "COUNT" in parts and "UNTIL" in parts:
        raise ValueError("it takes COUNT or UNTIL, not both; ends_at can stand in for UNTIL")
    for name, frequencies in _FORBIDDEN_UNDER.items():
        if name in parts and freq in frequencies:
            raise ValueError(f"{name} does not go with FREQ={freq}")
    if [name for name in parts if name.startswith("BY")] == ["BYSETPOS"]:
        raise ValueError("BYSETPOS needs another BY part, whose times it chooses from")
    if parts.get("INTERVAL", 1) * PERIODS[freq] > values.LONGEST.total_seconds():
        raise ValueError("its INTERVAL is over 100 years")
    if highest := max((abs(nth) for _, nth in parts.get("BYDAY", ())), default=0):
        if freq not in ("MONTHLY", "YEARLY") or "BYWEEKNO" in parts:
            raise ValueError("a number in BYDAY needs FREQ=MONTHLY or YEARLY, and no BYWEEKNO")
        within, most = ("month", 5) if freq == "MONTHLY" or "BYMONTH" in parts else ("year", 53)
        if highest > most:
            raise ValueError(f"BYDAY counts to {highest}, but a {within} has {most} at most")
