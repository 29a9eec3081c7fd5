"""A replica's identity, and the one loop that keeps its claims and leases alive."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from .. import clock as clocks
from .. import conf
from ..clock import Clock
from ..models import Replica
from ..store import replicas, samples
from .loop import Loop, Outage
from .maintenance import Maintenance
from .meter import Meter

logger = logging.getLogger("django_zmsched")


class Member(Protocol):
    """A Scheduler or a Worker, as its heartbeat sees it."""

    def _serves(self) -> dict[str, Any]: ...
    def _load(self) -> tuple[int, dict[str, Any]]:
        """Its busy slots, and its jobs' progress."""

    def _upkeep(self) -> float:
        """Renew, and notice what was taken away. Returns how soon to be called again."""

    def _troubles(self) -> list[str]: ...
    def _wake(self) -> None: ...


class Heartbeat:
    def __init__(self, clock: Clock, lease: float) -> None:
        self.clock, self.lease = clock, lease
        # Random, because a container comes back with the same host name and pid.
        self.name = f"{socket.gethostname()[:60]}:{os.getpid()}:{secrets.token_hex(4)}"
        self.outage = Outage()
        self.meter = Meter()
        self.maintenance = Maintenance()
        #: The replicas that had a row at the last beat.
        self.peers: frozenset[str] = frozenset()
        self.loops: list[Loop] = []
        self._lock = threading.RLock()
        self._members: list[Member] = []
        self._declared: list[Member] = []
        self._row = Replica(name=self.name)
        self._sampled: Counter[str] = Counter()
        self._beat_at = time.monotonic()
        self._next_beat = self._wary_until = -math.inf

    def loop(self, name: str, poll: Callable[[], float], **options: Any) -> Loop:
        return Loop(name, poll, clock=self.clock, lease=self.lease, outage=self.outage, **options)

    def join(self, member: Member) -> None:
        if not self.loops:
            self._beat_at = time.monotonic()  # A pause between two ticks is not a blockage.
        if member not in self._members:
            self._members = [*self._members, member]
        self._next_beat = -math.inf

    def start(self) -> None:
        if not self.loops:
            self.loops = [
                self.loop("heartbeat", self.poll),
                self.loop("maintenance", self.maintenance.poll),
            ]
        self.wake()

    def wake(self) -> None:
        for loop in self.loops[:1]:
            loop.wake.set()

    def leave(self, member: Member) -> None:
        """Called with a connection, after the member has released what it held."""
        self._members = [each for each in self._members if each is not member]
        if self._members:
            return
        for loop in self.loops:
            loop.stop()
        self.loops = []
        with self._lock:
            self._declared = []
            if self._row.pk:
                self._sample()
                replicas.leave(self.name)
                self._row = Replica(name=self.name)

    def vouches_for(self, member: object) -> bool:
        """Whether the others take this replica for alive, so that it may take on work."""
        return member in self._declared and time.monotonic() - self._beat_at < self.lease

    @property
    def wary(self) -> bool:
        """What kept us from beating may have kept the others too, so we judge nobody yet."""
        blocked = time.monotonic() - self._beat_at > self.lease / 2
        return blocked or clocks.elapsed(clocks.current()) < self._wary_until

    def poll(self) -> float:
        with self._lock:
            members, clock = self._members, clocks.current()
            if not members:
                return self.lease
            delays: list[float] = []
            # Each runs though another raises: a lease store may be up while the database is down.
            with ExitStack() as afterwards:
                for member in members:
                    afterwards.callback(lambda each: delays.append(each._upkeep()), member)
                self._beat_if_due(members, clock)
            # Twice a poll, so that a revoked claim is noticed within one.
            pace = min(conf.settings().poll_interval / 2, self.lease / 6)
            return min(pace, self._next_beat - clocks.elapsed(clock), *delays)

    def _beat_if_due(self, members: list[Member], clock: Clock) -> None:
        row, loads = self._row, [member._load() for member in members]
        progress = {id: each for _, reported in loads for id, each in reported.items()}
        trouble = "; ".join(each for member in members for each in member._troubles())
        interval, began = min(self.lease / 3, 5), clocks.elapsed(clock)
        due = began >= self._next_beat or time.monotonic() - self._beat_at >= interval
        joined = members != self._declared
        if not (due or joined) and (progress, trouble) == (row.progress, row.trouble):
            return

        row.busy, row.progress, row.trouble = sum(busy for busy, _ in loads), progress, trouble
        self._next_beat = -math.inf
        if joined:
            row.serves = {key: each for m in members for key, each in m._serves().items()}
        was_unfit, sent_at = not all(map(self.vouches_for, members)), time.monotonic()
        replicas.beat(row, self.lease, declare=joined)
        if time.monotonic() - self._beat_at > self.lease / 2:
            self._wary_until = clocks.elapsed(clock) + self.lease
        self._beat_at, peers = sent_at, self.peers
        self._next_beat = began + min(interval, self._look_around())
        self._declared = members
        self._sample()
        if was_unfit or self.peers != peers:
            for member in members:
                member._wake()

    def _look_around(self) -> float:
        """Bury the dead and return their work. Returns when the next one may be due."""
        now, expiries = self._row.beat_at, replicas.expiries()
        alive = {name: at for name, at in expiries.items() if at > now}
        self.peers = frozenset(alive)
        if self.wary:
            return max(0.0, self._wary_until - clocks.elapsed(clocks.current())) or self.lease / 6
        if dead := expiries.keys() - alive.keys():
            logger.warning("No heartbeat from %s; taking back the work", ", ".join(sorted(dead)))
            replicas.bury(now)
        if replicas.reap():
            return 0.1
        return min(((at - now).total_seconds() for at in alive.values()), default=self.lease)

    def _sample(self) -> None:
        totals = self.meter.totals()
        if fresh := totals - self._sampled:
            samples.add(self.name, self._row.beat_at, fresh)
            self._sampled = totals
