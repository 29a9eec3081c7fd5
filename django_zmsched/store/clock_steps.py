"""Notices when the database's clock is set, by holding its readings against our monotonic time."""

import math
from datetime import datetime, timedelta

#: A smaller difference is taken for drift, or for the time between two readings.
SMALLEST = timedelta(seconds=2)

#: The range in which the database's time less ours lay, at the last reading.
_offset = -math.inf, math.inf
#: The monotonic time at which a step was last seen.
seen_at = -math.inf


def note_reading(asked_at: float, reading: datetime, answered_at: float) -> None:
    global _offset, seen_at
    low, high = reading.timestamp() - answered_at, reading.timestamp() - asked_at
    if max(low - _offset[1], _offset[0] - high) > SMALLEST.total_seconds() / 2:
        seen_at = answered_at
    _offset = low, high
