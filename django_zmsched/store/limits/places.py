"""Decides which of the lines that wait for room is served next."""

import heapq
from collections import deque
from datetime import UTC, datetime, timedelta

#: Sorts the lines that wait for a key: a job's priority, negated, then a time, then its id.
Place = tuple[int, datetime, str]
#: A negated priority and a fair key, whose lines share one turn. None is for a line with its own.
Team = tuple[int, str | None] | None

_last_turn = datetime.min.replace(tzinfo=UTC)


def next_turn(now: datetime) -> datetime:
    """Return a time after all that this has returned before, even while the clock stands still."""
    global _last_turn
    _last_turn = turn = max(now, _last_turn + timedelta.resolution)
    return turn


class LineUp:
    """Lines in the order of their places. A team has one line in it, and the others wait behind."""

    def __init__(self) -> None:
        self._heap: list[tuple[Place, str]] = []
        self._behind: dict[Team, deque[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, line: str, place: Place, team: Team) -> None:
        if team in self._behind:
            self._behind[team].append(line)
            return
        heapq.heappush(self._heap, (place, line))
        if team:
            self._behind[team] = deque()

    def pop(self) -> tuple[Place, str]:
        """Take out the first line. If it has a team, `follow` has to be called next."""
        return heapq.heappop(self._heap)

    def follow(self, team: Team, place: Place) -> bool:
        """Give a place to the team's next line. Returns False if it has none."""
        if not self._behind[team]:
            del self._behind[team]
            return False
        heapq.heappush(self._heap, (place, self._behind[team].popleft()))
        return True
