"""Keeps a replica's row fresh, so others do not take its jobs, and renews its leases."""

import math
import os
import secrets
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

from .. import clock as clocks
from .. import conf
from ..clock import Clock
from ..common import values
from ..common.health import Problem
from ..common.logs import logger
from ..models import Replica
from ..store import clock_steps, db, replicas, samples
from ..store.bookmarks import horizon
from .loop import Duty, Loop, Outage
from .meter import Meter
from .pruner import Pruner


class Member(Protocol):
    """What the heartbeat needs from each service in its replica, such as a scheduler or worker."""

    role: str

    def serves(self) -> dict[str, Any]: ...
    def load(self) -> tuple[int, dict[str, Any]]:
        """Return how many slots are busy, and the progress of the running jobs."""

    def keep_hold(self) -> float:
        """Renew leases, and abort work that is no longer ours. Returns seconds to the next call."""

    def problems(self) -> Iterator[Problem]: ...
    def wake(self) -> None: ...


class Heartbeat:
    def __init__(self, clock: Clock, lease: float) -> None:
        self.clock, self.lease = clock, lease
        # The name has a random part, since a container comes back with the same host name and pid.
        self.name = f"{socket.gethostname()[:60]}:{os.getpid()}:{secrets.token_hex(4)}"
        self.outage, self.meter, self.pruner = Outage(), Meter(), Pruner()
        #: The names of the replicas that were alive at the last heartbeat.
        self.peers: frozenset[str] = frozenset()
        self.loop: Loop | None = None
        self.pruning_loop: Loop | None = None
        #: Held during each heartbeat step. `tick()` and a shutdown do heartbeat work in their own
        #: threads, which must not overlap with the heartbeat's thread.
        self.lock = threading.RLock()
        self._members: list[Member] = []
        #: The services that have been written to this replica's row in the database so far.
        self._declared: list[Member] = []
        self._row = Replica(name=self.name)
        self._sampled: dict[str, samples.Tally] = defaultdict(Counter)
        self._beat_at = time.monotonic()
        self._next_beat = self._next_look = self._recovering_until = -math.inf
        self._reap_pause = 0.0
        self._checked_at = self._next_reap = -math.inf
        self._counted = 0
        self._sample_due = False

    def new_loop(self, name: str, duties: Sequence[Duty], **options: Any) -> Loop:
        return Loop(name, duties, clock=self.clock, lease=self.lease, outage=self.outage, **options)

    def join(self, member: Member) -> None:
        if not self.loop:
            # Until the heartbeat has a thread, it beats only when `poll()` is called. So restart
            # the timer, or the time since the last call would look like a missed heartbeat.
            self._beat_at = time.monotonic()
        if member not in self._members:
            self._set_members([*self._members, member])
        self._next_beat = -math.inf

    def start(self) -> None:
        if not self.loop:
            self.loop = self.new_loop("heartbeat", self._duties())
            self.pruning_loop = self.new_loop("pruning", [Duty("pruning", self.pruner.poll)])
        self.loop.wake.set()

    def leave(self, member: Member) -> None:
        """Remove a service that has stopped. If it was the last, delete the replica's row."""
        self._set_members([each for each in self._members if each is not member])
        if self._members:
            return
        for loop in filter(None, [self.loop, self.pruning_loop]):
            loop.stop()
        self.loop = self.pruning_loop = None
        with self.lock:
            self._declared = []
            if self._row.pk:
                self._write_sample()
                replicas.leave(self.name)
                self._row = Replica(name=self.name)

    def vouches_for(self, member: object) -> bool:
        """Whether our row lists this service and has not expired, so the service may take work."""
        return member in self._declared and time.monotonic() - self._beat_at < self.lease

    @property
    def recovering(self) -> bool:
        """Whether it is too soon to declare replicas dead: our outage may have hit them too."""
        blocked = time.monotonic() - self._beat_at > self.lease / 2
        # A jump of the database's clock can make every live replica and lease look expired.
        stepped = time.monotonic() - clock_steps.seen_at < self.lease
        return blocked or stepped or clocks.elapsed() < self._recovering_until

    def poll(self) -> None:
        """Run each heartbeat step once in the calling thread, even if an earlier one raises."""
        with ExitStack() as afterwards:
            for duty in reversed(self._duties()):
                afterwards.callback(duty.poll)

    def _set_members(self, members: list[Member]) -> None:
        self._members = members
        if loop := self.loop:
            loop.duties = self._duties()

    def _duties(self) -> list[Duty]:
        """Return the heartbeat's steps, which fail and are retried independently.

        So leases that are kept outside the database are still renewed while the database is down.
        """
        steps = {
            "looking for an old snapshot": self._check_horizon,
            "the heartbeat": self._beat,
            **{f"holding the {each.role}'s work": each.keep_hold for each in self._members},
            "taking back dead replicas' work": self._look_at_peers,
            "writing the charts' data": self._write_sample_if_due,
        }
        return [Duty(name, partial(self._while_joined, step)) for name, step in steps.items()]

    def _while_joined(self, step: Callable[[], float]) -> float:
        with self.lock:
            return step() if self._members else self.lease

    def _check_horizon(self) -> float:
        """Look for an old snapshot: each second while jobs end, and otherwise at each beat."""
        now, counted = time.monotonic(), self.meter.total
        if now - self._checked_at >= (1 if counted != self._counted else min(self.lease / 3, 5)):
            horizon.check()
            self._checked_at, self._counted = now, counted
        return math.inf

    def _beat(self) -> float:
        members, row, began = self._members, self._row, clocks.elapsed()
        loads = [member.load() for member in members]
        progress = {id: each for _, reported in loads for id, each in reported.items()}
        troubles = dict.fromkeys(each.text for member in members for each in member.problems())
        trouble = values.ascii_only("; ".join(troubles))[:2000]
        interval, joined = min(self.lease / 3, 5), members != self._declared
        due = began >= self._next_beat or time.monotonic() - self._beat_at >= interval
        due = due or clock_steps.seen_at > self._beat_at
        if due or joined or (progress, trouble) != (row.progress, row.trouble):
            row.busy, row.progress, row.trouble = sum(busy for busy, _ in loads), progress, trouble
            self._next_beat = -math.inf
            self._write_row(members, declare=joined)
            self._next_beat, self._sample_due = began + interval, True
            if not self._reap_pause:
                self._next_look = -math.inf
        # Run twice per poll interval, to notice within one interval that a job was taken from us.
        half_poll = conf.settings().poll_interval / 2
        return min(half_poll, self.lease / 6, self._next_beat - clocks.elapsed())

    def _write_row(self, members: list[Member], *, declare: bool) -> None:
        if declare:
            self._row.serves = {key: each for m in members for key, each in m.serves().items()}
            self._row.serves["stamps"] = True  # Tells other replicas that they may use bookmarks.
        was_vouching, sent_at = all(map(self.vouches_for, members)), time.monotonic()
        try:
            forgotten = replicas.beat(self._row, self.lease, declare=declare)
        except BaseException:
            self.outage.reachable_since = math.inf
            raise
        self.outage.reachable_since = min(self.outage.reachable_since, time.monotonic())
        # If our heartbeat was late, or a database failover lost it, the same may have happened to
        # the other replicas. Give them one lease period before declaring any of them dead.
        if forgotten or time.monotonic() - self._beat_at > self.lease / 2:
            self._recovering_until = clocks.elapsed() + self.lease
        self._beat_at, self._declared = sent_at, members
        if not was_vouching:
            self._wake_members()

    def _look_at_peers(self) -> float:
        """Take back dead replicas' work. Runs after each beat, and when a replica's row expires."""
        began = clocks.elapsed()
        if began < self._next_look or not self._declared:
            return self._next_look - began if self._declared else math.inf
        # Right after a heartbeat, reuse its timestamp as the current time, to save a query.
        now = self._row.beat_at if self._next_look == -math.inf else db.now()
        expiries = replicas.expiries()
        furthest = now + timedelta(seconds=self.lease) + clock_steps.SMALLEST
        if max(expiries.values(), default=now) > furthest:  # The database's clock was set back.
            replicas.rewind()
        alive = {name: at for name, at in expiries.items() if at > now}
        if self.peers != alive.keys():
            if self.peers - alive.keys():
                self._next_reap = -math.inf
            self.peers = frozenset(alive)
            self._wake_members()
        delay = min(((at - now).total_seconds() for at in alive.values()), default=self.lease)
        if self.recovering:
            delay = max(0.0, self._recovering_until - began) or self.lease / 6
        else:
            if dead := expiries.keys() - alive.keys():
                names = ", ".join(sorted(dead))
                logger.warning("No heartbeat from %s; taking back the work", names)
                replicas.delete_expired(now)
            if dead or self._reap_pause or time.monotonic() >= self._next_reap:
                self._reap()
            delay = self._reap_pause or delay
        self._next_look = began + delay
        return delay

    def _reap(self) -> None:
        began, self._next_reap = time.monotonic(), -math.inf
        # If some work could not be taken back, retry with growing pauses: it may stay locked.
        left = replicas.reap()
        self._reap_pause = min(self._reap_pause * 1.2 or 0.1, self.lease / 12) if left else 0
        # Under an old snapshot this reads an entry for every job that has run since. So it is then
        # repeated only now and then, or when a replica has gone.
        self._next_reap = began + horizon.rest_after(began)

    def _wake_members(self) -> None:
        for member in self._members:
            member.wake()

    def _write_sample_if_due(self) -> float:
        if self._sample_due:
            self._write_sample()
            self._sample_due = False
        return math.inf

    def _write_sample(self) -> None:
        tallies, sampled = self.meter.tallies(), self._sampled
        fresh = {name: new for name in tallies if (new := tallies[name] - sampled[name])}
        while fresh and (added := samples.add(self.name, fresh, self.meter.last_errors)):
            for name in added:
                sampled[name] += fresh.pop(name)
