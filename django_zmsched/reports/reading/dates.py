"""Reads dates and times. `fromisoformat` cannot be trusted to: it takes 14.45 for 14:00:00.45."""

import re
import reprlib
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from datetime import timezone as fixed_zone

from django.utils import timezone
from django.utils.translation import gettext as _

from ...common import values
from ...exceptions import InvalidOption
from ...triggers import cron

_DAY = r"(?P<day>\d{8}|\d{4}-?W\d\d-?\d|[A-Z\d]+[-/., ]+(?:\d+|[A-Z]+)[-/., ]+\d+\.?)"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:(?P<mark>[:.H]?)(?P<minute>\d\d|(?<=:)\d)"
    r"(?:(?P=mark)(?P<second>\d\d|(?<=:)\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?![\d:.,])(?: ?(?P<half>[AP])\.?M\b\.?)?"
)
_ZONE = r" ?(?P<zone>[-+A-Z]\S*(?: [-+]\S+)?)?"
#: No zone is over 14 hours from UTC, so 09:00-17:00 is not a time with an offset.
_OFFSET = r"(?:UTC|GMT|Z)? ?(?:([-+])(0?\d|1[0-4])(?:(?::|(?<=\d\d))([0-5]\d))?)?"
#: The orders in which a day may be written, once its separators have been replaced by blanks.
_DAY_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%Y%m%d", "%G W%V %u", "%GW%V%u"),
    *("%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"),
)


def read_instant(text: str) -> datetime:
    """Read a date with a time and a zone, and return it in UTC."""
    return values.instant(read_datetime(text), "the date")


def read_datetime(text: str) -> datetime:
    """Read a date with a time and a zone, and return it in that zone."""
    example = "2027-03-01 09:00Z"
    typed = _match(rf"{_DAY}(?:(?:,? |T| T ){_CLOCK})?{_ZONE}", text, example)
    if typed["zone"] and not typed["hour"]:
        raise _refusal(_("%(text)s has no time of day; write it like %(like)s"), text, like=example)
    wall = datetime.combine(_day(typed, text, example), _clock(typed, text, example))
    if typed["zone"]:
        return _zoned(wall, typed["zone"], text)
    own = timezone.get_current_timezone()
    message = _("%(text)s has no time zone; for %(zone)s write %(like)s")
    raise _refusal(message, text, zone=own, like=_spelled(wall.replace(tzinfo=own)))


def read_bound(text: str, zone: tzinfo) -> date:
    """Read a schedule's start or end: a day, or a time that is in `zone` unless it names one."""
    example = "2027-03-01 09:00"
    typed = _match(rf"{_DAY}(?:(?:,? |T| T ){_CLOCK}{_ZONE})?", text, example)
    if not typed["hour"]:
        return _day(typed, text, example)
    wall = datetime.combine(_day(typed, text, example), _clock(typed, text, example))
    with timezone.override(zone):
        return _zoned(wall, typed["zone"], text) if typed["zone"] else wall.replace(tzinfo=zone)


def spell_bound(instant: datetime) -> str:
    """Write a time in its own zone, so that `read_bound` reads it back."""
    return _spelled(instant if instant.fold else instant.replace(tzinfo=None))


def read_date(text: str) -> date:
    return _day(_match(_DAY, text, example := "2027-03-01"), text, example)


def read_time(text: str) -> time:
    typed = _match(_CLOCK + _ZONE, text, example := "14:45")
    if (zone := _offset(typed["zone"] or "")) is None and typed["zone"]:
        raise _unreadable(text, example)
    return _clock(typed, text, example).replace(tzinfo=zone)


def _match(pattern: str, text: str, example: str) -> re.Match[str]:
    tidy = " ".join(text[:200].upper().replace("\N{MINUS SIGN}", "-").split())
    if len(text) > 200 or not (typed := re.fullmatch(pattern, tidy, re.ASCII)):
        raise _unreadable(text, example)
    return typed


def _day(typed: re.Match[str], text: str, example: str) -> date:
    parts, readings = re.sub(r"[-/., ]+", " ", typed["day"]).strip(), set()
    for order in _DAY_FORMATS:
        with suppress(ValueError):
            readings.add(datetime.strptime(parts, order).replace(tzinfo=UTC).date())
    if len(readings) > 1:
        message = _("%(text)s may be %(one)s or %(other)s; write the year first")
        raise _refusal(message, text, one=min(readings), other=max(readings))
    if not readings:
        raise _unreadable(text, example)
    return readings.pop()


def _clock(typed: re.Match[str], text: str, example: str) -> time:
    hour, minute, second = (int(typed[part] or 0) for part in ("hour", "minute", "second"))
    microsecond = int(f"{typed['fraction'] or '':0<6}"[:6])
    if hour > (12 if typed["half"] else 23) or max(minute, second) > 59:
        raise _unreadable(text, example)
    if typed["half"]:
        hour = hour % 12 + 12 * (typed["half"] == "P")
    return time(hour, minute, second, microsecond)


def _offset(zone: str) -> tzinfo | None:
    if not (zone and (typed := re.fullmatch(_OFFSET, zone))):
        return None
    ahead = timedelta(hours=int(typed[2] or 0), minutes=int(typed[3] or 0))
    return fixed_zone(-ahead if typed[1] == "-" else ahead)


def _zoned(wall: datetime, zone: str, text: str) -> datetime:
    """Give a wall time its zone: an offset, a name such as Asia/Tokyo, or the site's CEST."""
    if offset := _offset(zone):
        return wall.replace(tzinfo=offset)
    place = cron.zone(zone) if "/" in zone else timezone.get_current_timezone()
    # The two differ only around a clock change, where a wall time comes twice or not at all.
    first, second = (wall.replace(tzinfo=place, fold=fold) for fold in (0, 1))
    if "/" in zone and first.utcoffset() != second.utcoffset():
        message = _("%(text)s falls in a clock change; write %(one)s or %(other)s")
        raise _refusal(message, text, one=_spelled(first), other=_spelled(second))
    for each in (first, second):
        if "/" in zone or str(each.tzname()).upper() == zone:
            return each
    message = _(
        "%(text)s has a time zone that is not understood; give an offset, a name such as "
        "Asia/Tokyo, or for %(zone)s on that day %(like)s"
    )
    raise _refusal(message, text, zone=place, like=first.tzname())


def _spelled(instant: datetime) -> str:
    return instant.isoformat(" ", "auto" if instant.second or instant.microsecond else "minutes")


def _unreadable(text: str, example: str) -> InvalidOption:
    message = _("%(text)s is not a date or a time that can be read; write it like %(like)s")
    return _refusal(message, text, like=example)


def _refusal(message: str, text: str, **facts: object) -> InvalidOption:
    return InvalidOption(message % {"text": quoted(text), **facts})


def quoted(typed: object) -> str:
    """Quote typed text for an error message, and shorten it if it is long."""
    shortener = reprlib.Repr()
    shortener.maxstring = 60
    return shortener.repr(typed)
