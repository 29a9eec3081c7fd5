"""Makes jobs claimable when they come due. Until then they stay out of the index for claims."""

from collections import defaultdict
from datetime import datetime
from functools import partial

from .. import db, engines, faults, lines, wakeups
from ..lines import Line
from . import damage

#: A pass takes the earliest `BY_TIME` due jobs. If more are due, the queues share `BY_QUEUE` more.
BY_TIME, BY_QUEUE = 500, 2000
_LEAST_SHARE, _MOST_LINES = 100, 2000


def promote(now: datetime) -> int:
    """Make due jobs claimable and return how many."""
    # The extra passes keep a flood of due jobs from delaying other queues or higher priorities.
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
