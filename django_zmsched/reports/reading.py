import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.utils import timezone
from django.utils.translation import gettext as _

from .. import payloads
from ..common import values
from ..exceptions import InvalidOption, InvalidPayload


def read_instant(text: str) -> datetime:
    """Parse an ISO 8601 date with a zone. A blank may replace the T, and seconds are optional."""
    typed = " ".join(text.upper().split()).replace("UTC", "Z").replace("GMT", "Z")
    typed = _padded(typed)
    for fold in (0, 1):  # Accept our own output: local time with a zone name such as CEST.
        wall, _blank, abbreviation = typed.rpartition(" ")
        with suppress(ValueError):
            local = timezone.make_aware(datetime.fromisoformat(wall)).replace(fold=fold)
            if str(local.tzname()).upper() == abbreviation:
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
    """Rewrite `2028/6/1 9:30 Z+2` as `2028-06-01 09:30 +02`. Only year-first dates are accepted."""
    typed = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)", r"\1-\2-\3", typed)
    typed = re.sub(r"Z ?(?=[+-])", "", typed)
    return re.sub(r"(?<=[-+ T:])\d(?![\d])", r"0\g<0>", typed)


def read_value(typed: str) -> Any:
    """Parse an event's value as JSON. Refuse bare words, since `no` would be a truthy string."""
    try:
        return payloads.decode(typed.strip() or "null")
    except InvalidPayload as error:
        hint = 'write the value like true, "yes" or {"card": 7}'
        raise InvalidPayload(f"{error}; {hint}") from None
