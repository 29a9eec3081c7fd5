"""Makes jobs claimable when they come due. Until then they stay out of the index for claims."""

from collections import defaultdict
from datetime import datetime
from functools import partial

from .. import db, engines, faults, lines, wakeups
from ..lines import Line
from . import damage

#: `promote` first takes the earliest due jobs, up to `BY_TIME` of them. If more are due, it takes
#: about `BY_QUEUE` further jobs, divided evenly among the queues.
BY_TIME, BY_QUEUE = 500, 2000
_LEAST_SHARE, _MOST_LINES = 100, 2000


def promote(now: datetime) -> int:
    """Make due jobs claimable, and return the number of jobs that became so."""
    # First take the earliest due jobs. If there may be more, also take some from each queue,
    # highest priority first, so that a flood of due jobs cannot delay other queues or higher
    # priorities.
    promoted = _promote(now, BY_TIME)
    if promoted == BY_TIME:
        due = _priorities_due(now)
        for queue, priorities in due.items():
            room = share = max(BY_QUEUE // len(due), _LEAST_SHARE)
            for priority in sorted(priorities, reverse=True):
                if not (room := room - _promote(now, room, (queue, priority))):
                    break
            promoted += share - room
    if promoted:
        wakeups.announce(only_ready=True)
    return promoted


def _priorities_due(now: datetime) -> dict[str, list[int]]:
    due = defaultdict(list)
    for queue, priority in engines.current().due_lines(now, _MOST_LINES):
        due[queue].append(priority)
    return due


def _promote(now: datetime, most: int, line: Line | None = None) -> int:
    with faults.suppress_unless_outage():
        return engines.current().promote(now, most, line)
    promote_among = partial(engines.PORTABLE.promote_among, now=now, most=most)
    return damage.sift(lines.come_due(now, line), "made ready", promote_among, min(most, db.BATCH))
