"""Reads `starts_at` and `ends_at`, which may be days or instants."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo

from ..common import values
from ..exceptions import InvalidOption

TICK = timedelta(microseconds=1)
#: The cursor of a schedule that has no instant left. No date that we accept is this late.
END = datetime(9800, 1, 1, tzinfo=UTC)


def read(value: object, what: str) -> date:
    """Check a date or an aware datetime, and return it as it is."""
    if not isinstance(value, date):
        raise values.refuse(what, "an aware datetime or a date", value)
    if not 1000 < value.year < END.year - 1:
        raise InvalidOption(f"{what} must lie between the years 1000 and 9799, not in {value.year}")
    if isinstance(value, datetime):
        values.instant(value, what)
    return value


def start(value: date, zone: tzinfo) -> datetime:
    """Return a start in the zone. A wall time of that zone is kept, even if the clocks skip it."""
    if isinstance(value, datetime):
        if str(value.tzinfo) != str(zone):
            return value.astimezone(zone)
        # `fold` only tells the two passes of a repeated time apart.
        return value.replace(fold=value.astimezone(UTC).astimezone(zone).fold)
    return datetime.combine(value, time(), zone)


def end(value: date, zone: tzinfo) -> datetime:
    """Return an end in UTC. A day lasts until the next one begins in the zone."""
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=zone)).astimezone(UTC)
    return start(value + timedelta(days=1), zone).astimezone(UTC) - TICK
