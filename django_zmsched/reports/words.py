"""Times, counts and schedules, as people read and type them."""

import json
import re
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime, timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from django.utils import timezone, translation
from django.utils.formats import number_format
from django.utils.translation import gettext as _

from .. import compat, payloads
from ..common import values
from ..exceptions import InvalidOption, InvalidPayload
from ..triggers import dialect


class Tally(NamedTuple):
    """A count that may have stopped early."""

    number: int = 0
    capped: bool = False

    def __str__(self) -> str:
        if self.capped and not self.number:
            return "?"
        return count(self.number) + "+" * self.capped


def has_translation() -> bool:
    """We ship none, but a project may have made its own."""
    return _("Work is flowing.") != "Work is flowing."


def in_one_language() -> AbstractContextManager[None]:
    """Django's own catalogues know a few of our words, and would scatter them through English."""
    return nullcontext() if has_translation() else compat.untranslated()


def count(number: int) -> str:
    return number_format(number, force_grouping=True)


def span(duration: timedelta | float) -> str:
    """To two units: `40 ms`, `3 min 20 s`, `14 d 2 h`."""
    seconds = abs(duration.total_seconds() if isinstance(duration, timedelta) else duration)
    if seconds < 1:
        return _("%s ms") % round(seconds * 1000)
    if seconds < 10:
        return _("%s s") % f"{seconds:.2g}"
    units = [(86400, _("%s d")), (3600, _("%s h")), (60, _("%s min")), (1, _("%s s"))]
    left, parts = round(seconds), []
    for size, unit in [each for each in units if each[0] <= left][:2]:
        whole, left = divmod(left, size)
        parts += [unit % whole] if whole else []
    return " ".join(parts)


def percentile(buckets: Counter[str], percent: int) -> float | None:
    """The upper bound, in seconds, of the bucket in which it falls. The last stands for a day."""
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
    """In the instant's own zone."""
    return f"{instant:%Y-%m-%d %H:%M:%S %Z}"


def read_instant(text: str) -> datetime:
    """ISO 8601, with a blank or a T, with or without seconds, and with Z or an offset."""
    typed = " ".join(text.upper().split()).replace("UTC", "Z").replace("GMT", "Z")
    typed = _padded(typed)
    for fold in (0, 1):  # As `stamp` prints it, with the abbreviation of the project's zone.
        wall, _blank, abbreviation = typed.rpartition(" ")
        with suppress(ValueError):
            local = timezone.make_aware(datetime.fromisoformat(wall)).replace(fold=fold)
            if local.tzname() == abbreviation:
                return values.instant(local, "the date")
    for sign in "Z+-":
        typed = typed.replace(f" {sign}", sign)
    try:
        instant = datetime.fromisoformat(typed)
    except ValueError:
        message = _("%(text)r is not a date; write it like 2027-03-01 09:00Z")
        raise InvalidOption(message % {"text": text}) from None
    if instant.tzinfo is None:
        message = _("%(text)r has no time zone; add Z or an offset, as in %(example)s")
        raise InvalidOption(message % {"text": text, "example": f"{instant:%Y-%m-%d %H:%M}+01:00"})
    return values.instant(instant, "the date")


def _padded(typed: str) -> str:
    """`2028/6/1 9:30 Z+2` as `2028-06-01 09:30 +02`. A date that begins with its year is clear."""
    typed = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)", r"\1-\2-\3", typed)
    typed = re.sub(r"Z ?(?=[+-])", "", typed)
    return re.sub(r"(?<=[-+ T:])\d(?![\d])", r"0\g<0>", typed)


def describe_needs() -> str:
    if find_spec("cron_descriptor"):
        return ""
    return _('To read this in words: pip install "django-zmsched[describe]"')


def describe(expression: str) -> str:
    """A cron expression in plain words, or nothing without the `describe` extra."""
    try:
        import cron_descriptor  # type: ignore[import-untyped]
    except ImportError:
        return ""
    parsed = dialect.parse(expression)
    # The library would word `*/90` as every 90 minutes, and does not know all our spellings.
    second, minute, hour, day, month, weekday = parsed.plain_fields()
    days = [(day, weekday)]
    if not parsed.says_both and not any(parsed.fields[each].startswith("*") for each in (3, 5)):
        # Either may match, which some versions of the library word as if both had to.
        days = [(day, "*"), ("*", weekday)]
    if "," in day and "L" in day:  # It words the last day only where that stands alone.
        others = ",".join(each for each in day.split(",") if each != "L")
        days = [(others, days[0][1]), ("L", days[0][1]), *days[1:]]
    locale = _nearest_locale(Path(cron_descriptor.__file__).with_name("locale"))
    options = cron_descriptor.Options(locale_code=locale, use_24hour_time_format=True)
    try:
        described = [
            cron_descriptor.get_description(
                f"{second} {minute} {hour} {of_month} {month} {of_week}".upper(), options
            )
            for of_month, of_week in days
        ]
    except Exception:
        return ""  # The expression is valid, and is shown anyway; the words are a courtesy.
    return _("; or: ").join(described)


def _nearest_locale(catalogues: Path) -> str:
    """Django's languages are like `de`, and the library's like `de_DE`."""
    wanted = translation.to_locale(translation.get_language() or "en-us")
    wanted = {"zh_Hant": "zh_TW"}.get(wanted, wanted)
    same_language = sorted(
        each.stem for each in catalogues.glob(f"{wanted.partition('_')[0]}_*.mo")
    )
    return wanted if wanted in same_language else next(iter(same_language), "en_US")


def cautions(expression: str) -> list[str]:
    """Where a cron expression does not fire as it seems to say."""
    return list(dialect.parse(expression).uneven_steps())


def pretty(stored: str) -> str:
    """Stored JSON, for people."""
    try:
        return json.dumps(payloads.decode(stored), indent=2, ensure_ascii=False, default=str)
    except InvalidPayload:
        return stored


def read_value(typed: str) -> Any:
    """An event's value. A bare word is refused, since `no` would be true."""
    try:
        return payloads.decode(typed.strip() or "null")
    except InvalidPayload as error:
        raise InvalidPayload(
            f'{error}; write the value like true, "yes" or {{"card": 7}}'
        ) from None
