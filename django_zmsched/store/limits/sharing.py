"""Lets jobs through whose lines share limit keys, as those with several limits or a fair key do.

A job is let through when all its keys have room. Otherwise the first job of its line is marked as
`blocked_by` one key that has none, and the line costs nothing more until that key is checked. So a
line that holds a job always has a mark, a request, or a job in use whose end will make a request.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from ...declare import limits
from ...declare.limits import Filing
from ...models import Job
from .. import db, engines
from ..records import Head
from .rooms import SOON, Rooms, create_missing

#: A key's first blocked jobs are read: as many as it has room for, and this many more, since some
#: may now be blocked by another key. But about `_MOST_BLOCKED` at most, for all keys together.
_SPARE, _MOST_BLOCKED = 2, 500
#: Sorts the lines that wait for a key: a job's priority, negated, then a time, then its id.
_Place = tuple[int, datetime, str]
_LATEST = datetime.max.replace(tzinfo=UTC)
_last_turn = datetime.min.replace(tzinfo=UTC)


class Sharing:
    """One pass over some lines, and over the others that wait for the same keys."""

    def __init__(self, rooms: Rooms, most_jobs: int) -> None:
        self._rooms, self._most_jobs = rooms, most_jobs
        #: The seconds after which to check a key or a line again.
        self._again: dict[str, float] = {}
        #: The next jobs of each line, which we have locked.
        self._heads: dict[str, list[Head]] = {}
        #: The marked jobs that were found under keys with room, by line.
        self._marked: dict[str, list[Head]] = defaultdict(list)
        #: For a key with waiting jobs that we have not read: the last place that may be served.
        self._known_up_to: dict[str, _Place] = {}
        #: What has been decided: the jobs to let through, and the marks of those that stay.
        self._admitted: list[str] = []
        self._marks: dict[Head, tuple[str, datetime]] = {}

    def admit(self, requested: Collection[str]) -> dict[str, float]:
        """Let jobs through. Returns the seconds after which to check some keys again."""
        rooms = self._rooms
        # A job of these lines may have ended, and so have left room under each of its keys.
        ended = (key for line in requested for key in (line, *(rooms[line].row.needs or ())))
        keys = self._lock([*ended, *self._read_firsts(requested)])
        keys = {key for key in keys if not limits.is_track(key)}
        others = self._lock(self._waiting_for(keys)).difference(requested)
        self._lock(self._read_firsts(others))
        wanted = self._shares()
        # One more job is read, to be marked. An ordered line needs none, as it runs one at a time.
        deeper = (line for line, n in wanted.items() if n and not rooms[line].limit.ordered)
        self._read({line: wanted[line] + 1 for line in deeper})
        emptied = self._take_turns(wanted) | ({*requested, *others} - self._heads.keys())
        has_changed = self._write()
        # A line may hold jobs that we have not seen, because somebody else has locked them.
        for ordered, some in self._by_order(emptied):
            self._again |= dict.fromkeys(engines.current().holding(some, ordered=ordered), SOON)
        for key, room in rooms.items():
            if room.waiting and (seconds := room.seconds_until_room()) is not None:
                self._again.setdefault(key, seconds)
            elif key in self._known_up_to and room.left > 0:
                self._again[key] = 0 if has_changed else SOON
        return self._again

    def _lock(self, wanted: Iterable[str]) -> set[str]:
        """Lock and measure keys, and return those that we have. The others are checked soon."""
        rooms, keys = self._rooms, set(wanted)
        rooms.lock(keys)
        create_missing(missing := keys - rooms.keys(), rooms.catalog, rooms.now)
        rooms.lock(missing)
        rooms.measure()
        self._again |= dict.fromkeys(keys - rooms.keys(), SOON)
        return keys & rooms.keys()

    def _read_firsts(self, lines: Collection[str]) -> list[str]:
        """Lock the next job of each line, and return the keys that those jobs need."""
        self._read(dict.fromkeys(lines, 1))
        firsts = (self._heads[line][0] for line in lines if line in self._heads)
        return [key for first in firsts for key in self._keys_of(first)]

    def _read(self, wanted: Mapping[str, int]) -> None:
        found = defaultdict(list)
        for ordered, some in self._by_order(wanted):
            for head in engines.current().lock_heads({e: wanted[e] for e in some}, ordered=ordered):
                found[head.limit_key].append(head)
        self._heads |= found

    def _by_order(self, lines: Collection[str]) -> Iterator[tuple[bool, Sequence[str]]]:
        for ordered in (False, True):
            own = [line for line in lines if self._rooms[line].limit.ordered == ordered]
            yield from ((ordered, some) for some in db.slices(own))

    def _keys_of(self, head: Head) -> Sequence[str]:
        keys = Filing(head.limit_key, head.limit_keys_json).keys
        if limits.is_track(head.limit_key):
            return keys
        # A deploy may have removed one of its limits. Its line stays, so that it keeps its order.
        still_has = self._rooms.catalog.still_has
        return [key for key in keys if key == head.limit_key or still_has(head.name, key)]

    def _waiting_for(self, keys: Collection[str]) -> set[str]:
        """Return the first lines that wait for these keys, where there is room for them."""
        rooms, found, lines = self._rooms, defaultdict(list), set()
        most = _MOST_BLOCKED // max(1, sum(rooms[key].left > 0 for key in keys))
        wanted = {key: int(min(max(rooms[key].left, 0), most)) + _SPARE for key in keys}
        for some in db.slices([*keys]):
            for head in engines.current().blocked({key: wanted[key] for key in some}):
                found[head.blocked_by].append(head)
        for key in keys:
            room, heads = rooms[key], found[key]
            room.waiting.update(head.limit_key for head in heads)
            room.knows_who_waits = True
            if len(heads) == wanted[key]:
                self._known_up_to[key] = (
                    heads[-1].rank,
                    heads[-1].blocked_at or _LATEST,
                    heads[-1].id,
                )
            for head in heads if room.left > 0 else ():
                self._marked[head.limit_key].append(head)
            # These may wait without a mark: the key's own line, until the key is first shared, and
            # a line that has been passing its room on.
            if room.is_resized or not room.row.sharing:
                lines |= {key, *room.lines}
        return lines | self._marked.keys()

    def _shares(self) -> dict[str, int]:
        """Return the most jobs that each line could get, and note that it shares its keys."""
        rooms, wanted = self._rooms, {}
        most = min(db.BATCH, max(1, self._most_jobs // max(1, len(self._heads))))
        for line, (first, *_) in self._heads.items():
            own = [rooms[key] for key in (line, *self._keys_of(first)) if key in rooms]
            for room in own:
                if first.limit_keys_json or room.row.sharing:
                    room.row.sharing = "turns" if first.fair_key else room.row.sharing or "due"
            wanted[line] = int(max(0, min(most, *(room.left for room in own))))
        return wanted

    def _take_turns(self, wanted: dict[str, int]) -> set[str]:
        """Decide on the jobs in the order of their places. Returns the lines that have run out."""
        lines, emptied = {line: deque(heads) for line, heads in self._heads.items()}, set()
        firsts = sorted(heads[0] for heads in lines.values())
        queue = [(self._place(head, is_first=True), head.limit_key) for head in firsts]
        heapq.heapify(queue)
        while queue:
            place, line = heapq.heappop(queue)
            keys = self._keys_of(head := lines[line].popleft())
            if not all(key in self._rooms for key in keys):
                self._again[line] = SOON
            elif blocker := next((key for key in keys if self._blocks(key, place)), None):
                self._marks[head] = blocker, place[1]
                self._rooms[blocker].waiting.add(line)
            elif not wanted[line]:
                # The line has had its share of this pass. No lower priority may overtake it.
                self._again[line], last = 0, (head.rank, _LATEST, "")
                self._known_up_to |= {k: min(last, self._known_up_to.get(k, last)) for k in keys}
            else:
                self._let_through(head, keys)
                wanted[line] -= 1
                if lines[line]:
                    heapq.heappush(queue, (self._place(lines[line][0], is_first=False), line))
                else:
                    emptied.add(line)
        return emptied

    def _place(self, head: Head, *, is_first: bool) -> _Place:
        """Return a line's place. Where lines take turns, one that has had its turn goes last."""
        own = filter(None, map(self._rooms.get, self._keys_of(head)))
        if not any(room.row.sharing == "turns" for room in own):
            return head.rank, head.next_attempt_at, head.id
        marks = [head, *self._marked.get(head.limit_key, ())] if is_first else []
        since = [each.blocked_at for each in marks if each.blocked_by and each.blocked_at]
        return head.rank, min(since) if since else _next_turn(self._rooms.now), head.id

    def _blocks(self, key: str, place: _Place) -> bool:
        return self._rooms[key].left <= 0 or place > self._known_up_to.get(key, place)

    def _let_through(self, head: Head, keys: Sequence[str]) -> None:
        self._admitted.append(head.id)
        for key in keys:
            self._rooms[key].admitted.append(head.id.replace("-", ""))
            self._rooms[key].lines.add(head.limit_key)
        row, needs = self._rooms[head.limit_key].row, [k for k in keys if k != head.limit_key]
        if row.needs != (needs or None):
            # An ordered line's last job had other keys, and its end may not have reached them yet.
            self._again |= dict.fromkeys(set(row.needs or ()).difference(needs), 0)
            row.needs = needs or None

    def _write(self) -> bool:
        """Store what has been decided, and return whether that has changed any job."""
        self._rooms.let_through += len(self._admitted)
        for some in db.slices(self._admitted):
            engines.current().make_ready(some)
        moved = [
            Job(id=head.id, blocked_by=key, blocked_at=at)
            for head, (key, at) in self._marks.items()
            if (head.blocked_by, head.blocked_at) != (key, at)
        ]
        db.update_each(moved, ["blocked_by", "blocked_at"])
        # A marked job that is no longer first in its line would be found again and again.
        seen = self._marked.keys() - self._again.keys()
        stale = {head.id for line in seen for head in self._marked[line]}
        stale -= {*self._admitted, *(head.id for head in self._marks)}
        cleared = 0
        for some in db.slices([*stale]):
            free = db.lock_available(db.rows(Job).filter(pk__in=some)).values_list("pk", flat=True)
            cleared += db.rows(Job).filter(pk__in=list(free)).update(blocked_by=None)
        return bool(self._admitted or moved or cleared)


def _next_turn(now: datetime) -> datetime:
    """Return a time after all that this has returned before, even while the clock stands still."""
    global _last_turn
    _last_turn = turn = max(now, _last_turn + timedelta.resolution)
    return turn
