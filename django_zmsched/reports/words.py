import json
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone
from django.utils.formats import number_format
from django.utils.translation import gettext as _

from .. import compat, encryption, payloads
from ..exceptions import InvalidPayload


class Tally(NamedTuple):
    """A count that may have stopped at a cap, and then shows as "1,000+"."""

    number: int = 0
    capped: bool = False

    def __str__(self) -> str:
        if self.capped and not self.number:
            return "?"
        return count(self.number) + "+" * self.capped


def has_translation() -> bool:
    """Whether the project has translated our texts into the active language. We ship none."""
    return _("Work is flowing.") != "Work is flowing."


def in_one_language() -> AbstractContextManager[None]:
    """Turn translation off unless our texts are translated, to avoid a page in two languages."""
    return nullcontext() if has_translation() else compat.untranslated()


def count(number: int) -> str:
    return number_format(number, force_grouping=True)


def span(duration: timedelta | float) -> str:
    """Format a duration in at most two units: `40 ms`, `3 min 20 s`, `14 d 2 h`."""
    seconds = abs(duration.total_seconds() if isinstance(duration, timedelta) else duration)
    if seconds < 1:
        return _("%s ms") % round(seconds * 1000)
    if seconds < 10:
        return _("%s s") % f"{seconds:.2g}"
    left, parts = round(seconds), []
    for size, unit in [each for each in _units() if each[0].total_seconds() <= left][:2]:
        whole, left = divmod(left, int(size.total_seconds()))
        parts += [unit % whole] if whole else []
    return " ".join(parts)


def exact(duration: timedelta) -> str:
    """Format a duration that somebody has chosen, with nothing rounded: `1 d 30 min`, `1.5 s`."""
    parts = []
    *larger, (_second, seconds) = _units()
    for size, unit in larger:
        whole, duration = divmod(duration, size)
        parts += [unit % whole] if whole else []
    if duration or not parts:
        parts.append(seconds % f"{duration.total_seconds():f}".rstrip("0").rstrip("."))
    return " ".join(parts)


def _units() -> list[tuple[timedelta, str]]:
    return [
        (timedelta(days=1), _("%s d")),
        (timedelta(hours=1), _("%s h")),
        (timedelta(minutes=1), _("%s min")),
        (timedelta(seconds=1), _("%s s")),
    ]


def percentile(buckets: Counter[str], percent: int) -> float | None:
    """Estimate a percentile of a histogram of seconds.

    The estimate is the upper bound of the bucket that holds the percentile, but at most one day.
    """
    left = buckets.total() * percent / 100
    for bound in sorted(buckets, key=float):
        if (left := left - buckets[bound]) <= 0:
            return min(float(bound), 86400.0)
    return None


def relative(instant: datetime, now: datetime) -> str:
    if not (seconds := round((instant - now).total_seconds())):
        return _("now")
    return (_("in %s") if seconds > 0 else _("%s ago")) % span(seconds)


def stamp(instant: datetime) -> str:
    return zoned(timezone.localtime(instant))


def zoned(instant: datetime) -> str:
    """Format an instant in its own time zone. (`stamp` converts it to the current zone first.)"""
    return f"{instant:%Y-%m-%d %H:%M:%S %Z}"


def pretty(stored: str) -> str:
    """Decrypt and indent stored JSON. Text that cannot be decoded is returned as it is."""
    stored = encryption.shown(stored)
    try:
        return json.dumps(payloads.decode(stored), indent=2, ensure_ascii=False, default=str)
    except InvalidPayload:
        return stored


def by(actor: object) -> str:
    """Say who has made a change, given the value that `current.actor` had."""
    kind, _colon, user = str(actor).partition(":")
    if kind == "user":
        return _("by %s in the admin") % user
    return _("by the zmsched command") if kind == "command" else _("by code")
