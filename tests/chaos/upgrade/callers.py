"""What a project's web processes do. Each works until SIGTERM, and then writes down what it did."""

import pickle
import signal
import threading
import time
from pathlib import Path

from django.db import Error, transaction

from django_zmsched import batch, enqueue_many
from django_zmsched.models import Job
from tests.chaos import tasks
from tests.chaos.load import ROUND, Load, persist

from .tasks import narrow, paced

#: Each caller numbers its keys from a multiple of this.
KEYS_EACH = 1_000_000
#: A caller pauses at so many ready jobs, so that the run stays short on a slow machine.
BACKLOG = 30


def _until_stopped(pause):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    print("Calling.")
    while not stop.is_set():
        yield
        time.sleep(pause)


class _Caller(Load):
    """The load of the release that runs it."""

    def call(self, number):
        self._made = number * KEYS_EACH
        backlog = Job.objects.filter(state="pending", stage="ready", queue="default")
        for _ in _until_stopped(2 * ROUND):
            if persist(backlog.count) < BACKLOG:
                self._round(0)
            self._keep_waiting(paced, 2 * tasks.RATE)
            self._keep_waiting(narrow, 5 * tasks.RUNNING)
        while self._sent:
            self._send_events()

    def _keep_waiting(self, task, count):
        """A limit that nothing presses against could not be exceeded."""
        lacking = count - persist(Job.objects.filter(name=task.name, state="pending").count)
        jobs = [self._prepare(task) for _ in range(lacking)]
        persist(lambda: enqueue_many(jobs))
        self.promises.accepted.update(each.dedupe_key for each in jobs)


def load(number, seed, record):
    caller = _Caller(0, 0, seed + number, relay=True)
    caller.call(number)
    Path(record).write_bytes(pickle.dumps(caller.promises))


def probe(record):
    """Times enqueues. Some write several tables, as a migration might deadlock with."""
    calls, errors = {}, []
    for n, _ in enumerate(_until_stopped(0.02)):
        prepared, began = tasks.plain.using(dedupe_key=f"plain {n}").prepare(), time.time()
        try:
            with transaction.atomic():
                batch([prepared]) if n % 2 else enqueue_many([prepared])
        except Error as error:
            errors.append(repr(error))
        else:
            calls[prepared.dedupe_key] = began, time.time()
    Path(record).write_bytes(pickle.dumps((calls, errors)))


def leave_two_jobs():
    tasks.atomic.using(delay=365 * 86400).enqueue()
    done = tasks.atomic.enqueue()
    Job.objects.filter(pk=done.pk).update(state="done", finished_at=done.enqueued_at)
