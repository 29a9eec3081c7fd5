"""Reads durations such as `90`, `5m`, `1 h 30 min`, `1 00:30:00` and `PT5M`."""

import re
from datetime import timedelta

from django.utils.dateparse import parse_duration
from django.utils.translation import gettext as _

from ...exceptions import InvalidOption
from .dates import quoted

_UNITS = {
    spelling: timedelta(**{spellings.split()[-1]: 1})
    for spellings in (
        "ms msec millisecond milliseconds",
        "s sec secs second seconds",
        "m min mins minute minutes",
        "h hr hrs hour hours",
        "d day days",
        "w wk week weeks",
    )
    for spelling in spellings.split()
}
#: A comma before exactly three digits is refused, since 1,500 may be one and a half or 1500.
_NUMBER = r"\d{1,12}(?:\.\d+|,(?!\d{3}(?!\d))\d+)?(?![\d.,]\d)"
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? (?:and )?)?")
#: These are the forms that we let Django read. It would also take 1:30, as 90 seconds.
_DJANGOS = r"(\d{1,6} (days?,? )?)?\d{1,6}:[0-5]\d:[0-5]\d(\.\d+)?|pt?\d[\d.dthms]{1,20}"


def read_duration(text: str) -> timedelta:
    """Read a duration. A number without a unit is seconds."""
    typed = " ".join(text.lower().split())
    facts = {"text": quoted(text)}
    if pair := re.fullmatch(r"(\d{1,6}):(\d\d)", typed):
        message = _("%(text)s is ambiguous; write %(one)s h %(two)s min or %(one)s min %(two)s s")
        raise InvalidOption(message % {**facts, "one": int(pair[1]), "two": int(pair[2])})
    try:
        read = _read(typed) if len(typed) <= 100 else None
    except OverflowError:
        raise InvalidOption(_("%(text)s is too long") % facts) from None
    if read is None:
        raise InvalidOption(_("%(text)s is not a duration; write it like 5m or 1h 30m") % facts)
    return read


def _read(typed: str) -> timedelta | None:
    # Django gets the sign too, since in Python's `-1 day, 23:00:00` only the day is negative.
    if re.fullmatch(f"-?(?:{_DJANGOS})", typed):
        return parse_duration(typed.upper() if "p" in typed else typed)
    sign, typed = -1 if typed.startswith("-") else 1, typed.removeprefix("-")
    typed += "s" if re.fullmatch(_NUMBER, typed) else ""
    parts = _PART.findall(typed)
    if not parts or _PART.sub("", typed) or any(unit not in _UNITS for _, unit in parts):
        return None
    return sign * sum((float(n.replace(",", ".")) * _UNITS[unit] for n, unit in parts), timedelta())
