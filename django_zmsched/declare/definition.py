"""Defines what a schedule's row says of it, and makes its `Timing` from that."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache

from ..common import values
from ..exceptions import InvalidSchedule
from ..triggers import cron, timing
from ..triggers.recurrence import Recurrence
from ..triggers.walltimes import Calendar

OVERLAPS = ("skip", "wait", "allow")
#: The fields that release 1.1 neither reads nor writes. They are None unless a schedule uses them.
CALENDAR_FIELDS = (
    *("rrule", "starts_at", "ends_at", "dtstart", "count_ends_at"),
    *("overlap", "own_queue", "own_priority"),
)
_read_overlap = values.choice(*OVERLAPS)


@dataclass(frozen=True)
class Definition:
    """The part of a schedule that replicas must agree on. Each field is a column of `Schedule`."""

    cron: str = ""
    every: timedelta | None = None
    time_zone: str = "UTC"
    tolerance: timedelta = timedelta(seconds=60)
    catch_up: str = "none"
    jitter: timedelta = timedelta()
    enabled: bool = True
    job_name: str = ""
    #: The schedule's own or else the job's, so that a replica without the code can enqueue it.
    queue: str = "default"
    priority: int = 0
    payload_json: str = "{}"
    expires: timedelta | None = None
    rrule: str | None = None
    starts_at: datetime | None = None
    ends_at: datetime | None = None
    #: For a rule, `starts_at` as a wall time. UTC cannot say 02:30 in a night that skips it.
    dtstart: str | None = None
    #: Where a rule's COUNT runs out. It is counted once, so that no firing counts from the start.
    count_ends_at: datetime | None = None
    #: These three are None unless the schedule was given them.
    overlap: str | None = None
    own_queue: str | None = None
    own_priority: int | None = None

    @property
    def overlap_in_force(self) -> str:
        if self.overlap:
            return str(_read_overlap(self.overlap, "overlap"))
        return "wait" if self.catch_up == "all" and self.job_name else "skip"

    def timing(self, name: str) -> timing.Timing:
        every = self.every and values.duration(self.every, "the interval")
        # An interval always waits for its last job, so it needs no line of waiting instants.
        waits = self.overlap_in_force == "wait" and not every
        lateness = self.tolerance, self.catch_up, timing.offset(name, self.jitter)
        return timing.Timing(
            every or self._calendar(), *lateness, self.starts_at, self.ends_at, waits
        )

    def _calendar(self) -> Calendar:
        if self.cron or not self.rrule:
            return _cron(self.cron, self.time_zone)
        if not (self.starts_at and self.dtstart):
            raise InvalidSchedule("a rule needs starts_at, which is its DTSTART")
        return _rule(self.rrule, self.dtstart, self.starts_at, self.time_zone, self.count_ends_at)

    def same_pattern(self, other: "Definition") -> bool:
        """Whether the two have the same instants, but for their bounds."""
        fields = ("cron", "every", "rrule", "dtstart", "time_zone", "enabled")
        return all(getattr(self, each) == getattr(other, each) for each in fields)


_cron = lru_cache(maxsize=1024)(cron.Cron)


@lru_cache(maxsize=1024)
def _rule(
    text: str, dtstart: str, starts_at: datetime, time_zone: str, count_ends_at: datetime | None
) -> Recurrence:
    zone = cron.zone(time_zone)
    start = datetime.fromisoformat(dtstart).replace(tzinfo=zone)
    # In a repeated hour, only `starts_at` says which of the two times is meant.
    fold = starts_at.astimezone(zone).fold
    return Recurrence(text, start.replace(fold=fold), zone, count_ends_at)
