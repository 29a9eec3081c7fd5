"""Lets jobs through whose lines share limit keys, as those with several limits or a fair key do.

A job is let through when all its keys have room. Otherwise the first job of its line is marked as
`blocked_by` one key that has none, and the line costs nothing more until that key is checked. So a
line that holds a job always has a mark, a request, or a job in use whose end will make a request.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain

from ...declare import limits
from ...models import Job
from .. import db, engines, lines
from ..records import Head
from . import parking
from .parking import PARKED, Party
from .places import LineUp, Place, Team, next_turn
from .rooms import SOON, Rooms, create_missing

#: A key's first blocked jobs are read: as many as it has room for, and this many more, since some
#: may now be blocked by another key. But about `_MOST_BLOCKED` at most, for all keys together.
_SPARE, _MOST_BLOCKED = 2, 500
#: The seconds after which a line is checked again, while an earlier debounced job keeps it waiting.
_BEHIND_A_CALL = 5
_LATEST = datetime.max.replace(tzinfo=UTC)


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
        self._known_up_to: dict[str, Place] = {}
        #: The parties that may have parked lines which we have not read.
        self._unread: set[Party] = set()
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

    def _read_firsts(self, some: Collection[str]) -> list[str]:
        """Lock the next job of each line, and return the keys that those jobs need."""
        self._read(dict.fromkeys(some, 1))
        firsts = (self._heads[line][0] for line in some if line in self._heads)
        return [key for first in firsts for key in self._keys_of(first)]

    def _read(self, wanted: Mapping[str, int]) -> None:
        found = defaultdict(list)
        for ordered, some in self._by_order(wanted):
            for head in engines.current().lock_heads({e: wanted[e] for e in some}, ordered=ordered):
                found[head.limit_key].append(head)
        self._heads |= found

    def _by_order(self, every: Collection[str]) -> Iterator[tuple[bool, Sequence[str]]]:
        for ordered in (False, True):
            own = [line for line in every if self._rooms[line].limit.ordered == ordered]
            yield from ((ordered, some) for some in db.slices(own))

    def _keys_of(self, head: Head) -> Sequence[str]:
        keys = head.filing.keys
        if limits.is_track(head.limit_key):
            return keys
        # A deploy may have removed one of its limits. Its line stays, so that it keeps its order.
        still_has = self._rooms.catalog.still_has
        return [key for key in keys if key == head.limit_key or still_has(head.name, key)]

    def _waiting_for(self, keys: Collection[str]) -> set[str]:
        """Return the first lines that wait for these keys, where there is room for them."""
        rooms, found, unmarked = self._rooms, defaultdict(list), set()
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
                last = heads[-1]
                self._known_up_to[key] = last.rank, last.blocked_at or _LATEST, last.id
                if room.left > 0 and room.row.sharing == "turns":
                    heads += self._parked_behind(key, heads, wanted[key] - _SPARE)
            for head in heads if room.left > 0 else ():
                self._marked[head.limit_key].append(head)
            # These may wait without a mark: the key's own line, until the key is first shared, and
            # a line that has been passing its room on.
            if room.is_resized or not room.row.sharing:
                unmarked |= {key, *room.lines}
        return unmarked | self._marked.keys()

    def _parked_behind(self, key: str, heads: list[Head], room: int) -> list[Head]:
        """Read an equal share of the parked lines of these jobs' fair keys."""
        parties = {Party(key, e.rank, e.fair_key) for e in heads if parking.may_have_siblings(e)}
        self._unread |= parties
        share = room // len({head.fair_key for head in heads})
        return [e for party in parties if share for e in lines.heads(parking.parked(party), share)]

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
        waiting = {line: deque(heads) for line, heads in self._heads.items()}
        queue, debounced = self._line_up(), self._behind_earlier_calls()
        emptied = set()
        while queue:
            place, line = queue.pop()
            keys = self._keys_of(head := waiting[line].popleft())
            is_served = False
            if not all(key in self._rooms for key in keys):
                self._again[line] = SOON
            elif blocker := debounced.get(head.id) or next(self._full(keys, place), None):
                self._marks[head] = blocker, place[1]
                self._rooms[blocker].waiting.add(line)
                if head.id in debounced:
                    self._again.setdefault(line, _BEHIND_A_CALL)
            elif not wanted[line]:
                # The line has had its share of this pass. No lower priority may overtake it.
                self._again[line] = 0
                self._serve_only_up_to(keys, (head.rank, _LATEST, ""))
            else:
                self._let_through(head, keys)
                wanted[line] -= 1
                is_served, place = True, self._last_place(head)
                if following := next(iter(waiting[line]), None):
                    queue.add(line, self._last_place(following), self._team(following))
                else:
                    emptied.add(line)
            if (team := self._team(head)) and not queue.follow(team, place) and is_served:
                self._serve_only_up_to([k for k in keys if Party(k, *team) in self._unread], place)
        return emptied

    def _line_up(self) -> LineUp:
        firsts, queue = sorted(heads[0] for heads in self._heads.values()), LineUp()
        places = {head: self._kept_place(head) for head in firsts}
        # Those that have a place come first, so that it becomes their team's.
        for head in sorted(firsts, key=lambda head: places[head] or (head.rank, _LATEST, "")):
            queue.add(head.limit_key, places[head] or self._last_place(head), self._team(head))
        return queue

    def _takes_turns(self, head: Head) -> bool:
        own = filter(None, map(self._rooms.get, self._keys_of(head)))
        return any(room.row.sharing == "turns" for room in own)

    def _team(self, head: Head) -> Team:
        shares_its_turn = parking.may_have_siblings(head) and self._takes_turns(head)
        return (head.rank, head.fair_key) if shares_its_turn else None

    def _kept_place(self, head: Head) -> Place | None:
        """Return the place that an earlier pass gave a line which takes turns, if it has one."""
        marks = [head, *self._marked.get(head.limit_key, ())] if self._takes_turns(head) else []
        since = min((e.blocked_at for e in marks if e.blocked_by and e.blocked_at), default=PARKED)
        return (head.rank, since, head.id) if since < PARKED else None

    def _last_place(self, head: Head) -> Place:
        """Return the place of a line that joins the others, or has just been served."""
        at = next_turn(self._rooms.now) if self._takes_turns(head) else head.next_attempt_at
        return head.rank, at, head.id

    def _behind_earlier_calls(self) -> dict[str, str]:
        """Return the debounce key of each first job that must wait for one in another line."""
        # A debounced job waits in another line than its key's if it has an ordered limit too.
        firsts = (own[0] for line, own in self._heads.items() if not limits.is_internal(line))
        keys = {each.id: key for each in firsts if (key := each.filing.debounce)}
        return {id: keys[id] for some in db.slices([*keys]) for id in lines.earlier_calls(some)}

    def _serve_only_up_to(self, keys: Iterable[str], last: Place) -> None:
        self._known_up_to |= {key: min(last, self._known_up_to.get(key, last)) for key in keys}

    def _full(self, keys: Iterable[str], place: Place) -> Iterator[str]:
        """Yield the keys that have no room for a line in this place."""
        for key in keys:
            if self._rooms[key].left <= 0 or place > self._known_up_to.get(key, place):
                yield key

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
        turns = self._park()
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
        return parking.give_turns(turns) or bool(self._admitted or moved or cleared)

    def _park(self) -> dict[Party, datetime]:
        """Park the new marks of lines that share a turn. Returns the parties that may need one."""
        turns: dict[Party, datetime] = {}
        for head, (key, at) in self._marks.items():
            if (team := self._team(head)) and (head.blocked_by, head.blocked_at) != (key, at):
                turns.setdefault(party := Party(key, *team), at)
                self._marks[head] = key, party.parked_at(head.next_attempt_at)
        for head in chain(*self._heads.values(), *self._marked.values()):
            has_stayed = self._marks.get(head) == (head.blocked_by, head.blocked_at)
            if head.blocked_by and not has_stayed and (team := self._team(head)):
                turns.setdefault(Party(head.blocked_by, *team), next_turn(self._rooms.now))
        return turns
