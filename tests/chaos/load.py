"""Steady work, and a record of what was promised about it."""

import random
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from django.db import Error, connection, transaction

from django_zmsched import batch, enqueue_many
from django_zmsched.models import Job
from django_zmsched.store.jobs import keys

from . import tasks

ROUND = 0.25


@dataclass
class Promises:
    accepted: set = field(default_factory=set)
    cancelled: set = field(default_factory=set)
    #: The last date that each moved job was given.
    moved: dict = field(default_factory=dict)
    #: Jobs whose options were overwritten with nonsense.
    damaged: set = field(default_factory=set)


def persist(function):
    """As a careful caller would: a key makes it safe to repeat a call whose outcome is unknown."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return function()
        except Error:
            connection.close()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def named(prepared):
    return Job.objects.filter(keys.holder([prepared.name], prepared.dedupe_key))


class Load:
    def __init__(self, jobs, seconds, seed, *, relay):
        self.promises = Promises()
        self._jobs, self._seconds, self._relay = jobs, seconds, relay
        self._chance, self._made = random.Random(seed), 0
        self._slow = []
        #: By the key of a workflow, how many of its events have been sent.
        self._sent = {}
        #: Held during a round. A standby that lags must miss no promise, only replicas' commits.
        self.paused = threading.Lock()
        #: SQLite runs atomic handlers singly, so there they cannot be slow.
        self._dawdle = 0.01 if connection.vendor == "sqlite" else 0.3

    def run(self):
        began, rounds = time.monotonic(), 0
        while self._made < self._jobs:
            rounds += 1
            with self.paused:
                self._round(min(self._jobs, self._jobs * rounds * ROUND / self._seconds))
            time.sleep(max(0, began + rounds * ROUND - time.monotonic()))
        while self._sent:
            with self.paused:
                self._send_events()

    def _send_events(self):
        for key, n in list(self._sent.items()):
            persist(lambda key=key, n=n: tasks.flow.send(key, "event", n, dedupe_key=str(n)))
            self._sent[key] += 1
        self._sent = {key: n for key, n in self._sent.items() if n < tasks.EVENTS}

    def _prepare(self, task, *args, **options):
        self._made += 1
        return task.using(dedupe_key=f"{task.name} {self._made}", **options).prepare(*args)

    def _round(self, target):
        self._change_minds()
        self._cancel_in_mid_run()
        self._misbehave()
        self._send_events()
        chance, queue = self._chance, "relayed" if self._relay else "default"
        self._slow = [
            self._prepare(
                tasks.atomic, self._dawdle, delay=delay, queue=chance.choice([queue, "default"])
            )
            for delay in (0, 0, 1)
        ]
        jobs = [
            *self._slow,
            self._prepare(tasks.plain, 0.5),
            self._prepare(tasks.once, queue=chance.choice([queue, "default"])),
            self._prepare(tasks.ordered),
            *(self._prepare(tasks.rated) for _ in range(2)),
            *(self._prepare(tasks.plain_limited) for _ in range(5)),
            *(self._prepare(tasks.limited, tenant) for tenant in [chance.randrange(2)] * 3),
            *(self._prepare(tasks.atomic, queue=queue) for _ in range(2)),
        ]
        jobs.append(flow := self._prepare(tasks.flow, queue=chance.choice([queue, "default"])))
        self._sent[flow.dedupe_key] = 0
        if chance.random() < 0.3:  # Few, since each child that starts takes a core for a second.
            dies = chance.random() < 0.1
            jobs += [self._prepare(tasks.isolated, dies), self._prepare(tasks.once_isolated)]
        members = [self._prepare(tasks.atomic) for _ in range(3)]
        while self._made < target:
            jobs.append(self._prepare(chance.choice([tasks.atomic, tasks.plain])))
        persist(lambda: enqueue_many(jobs))
        persist(lambda: batch(members, then=tasks.callback.prepare()))
        self.promises.accepted.update(each.dedupe_key for each in [*jobs, *members])

    def _misbehave(self):
        how = self._chance.choice(["exits", "is unprintable", "leaves a transaction open"])
        unruly, damaged = self._prepare(tasks.unruly, how), self._prepare(tasks.atomic)

        @transaction.atomic
        def enqueue_and_spoil():
            if enqueue_many([unruly, damaged]):
                named(unruly).update(history_json="[{")
                named(damaged).update(options_json='{"attempts": []}')

        persist(enqueue_and_spoil)
        self.promises.accepted.add(unruly.dedupe_key)
        self.promises.damaged.add(damaged.dedupe_key)

    def enqueue_for_a_failover(self, queue):
        jobs = [self._prepare(tasks.marking, queue, queue=queue) for _ in range(6)]
        persist(lambda: enqueue_many(jobs))
        self.promises.accepted.update(each.dedupe_key for each in jobs)

    def _cancel_in_mid_run(self):
        """When replicas are behind, the jobs of the last round have not started."""
        running = Job.objects.filter(state="running", name="atomic").order_by("-pk")
        slow = persist(lambda: [each for each in running.all() if "seconds" in each.payload])
        key = slow and slow[0].dedupe_key
        if key and self._chance.random() < 0.3 and persist(lambda: tasks.atomic.cancel(key)):
            self.promises.cancelled.add(key)

    def _change_minds(self):
        """About the last round's slow jobs, which by now are waiting, running or just done."""
        for key in (each.dedupe_key for each in self._slow):
            choice = self._chance.choice(["cancel", "move", "leave"])
            due_at = datetime.now(UTC) + timedelta(seconds=0.5)
            if choice == "cancel" and persist(lambda key=key: tasks.atomic.cancel(key)):
                self.promises.cancelled.add(key)
            if choice == "move" and persist(
                lambda k=key, at=due_at: tasks.atomic.move(k, due_at=at)
            ):
                self.promises.moved[key] = due_at.timestamp()
