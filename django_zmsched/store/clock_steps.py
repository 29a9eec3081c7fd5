"""Detects jumps of the database's clock, by comparing its readings with our monotonic time."""

import math
from datetime import datetime, timedelta

#: The smallest change that counts as a jump. Less may be drift, or the delay of a query.
SMALLEST = timedelta(seconds=2)

#: How far the database's clock was ahead of `time.monotonic()` when last read. It is a lower and an
#: upper bound, because we cannot tell at which moment of the query the clock was read.
_offset = -math.inf, math.inf
#: The monotonic time at which the clock was last seen to jump.
seen_at = -math.inf


def note_reading(asked_at: float, reading: datetime, answered_at: float) -> None:
    global _offset, seen_at
    low, high = reading.timestamp() - answered_at, reading.timestamp() - asked_at
    if max(low - _offset[1], _offset[0] - high) > SMALLEST.total_seconds() / 2:
        seen_at = answered_at
    _offset = low, high
