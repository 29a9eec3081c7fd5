"""Long workflows of plain steps, whose rows are locked and taken by callers as they run."""

import math
import random
import time
from collections import Counter
from pathlib import Path

from django.db import transaction

from django_zmsched.models import Job
from tests.support.waiting import until

from .load import persist
from .tasks import STEPS, stepper

WORKFLOWS, CANCELLED = 12, 4


class Contention:
    def __init__(self, seed, folder):
        self._chance = random.Random(seed)
        paths = [Path(folder, f"steps {n}") for n in range(WORKFLOWS)]
        for path in paths:
            path.touch()
        with transaction.atomic():
            self._traces = {stepper.enqueue(str(path)): path for path in paths}
        self._sent = {job: [] for job in self._traces}
        #: By job, how many of its steps had begun when `cancel()` returned.
        self._cancelled = {}

    def _steps(self, job):
        return [*map(int, self._traces[job].read_text().split())]

    def run(self):
        doomed = self._chance.sample(list(self._traces), CANCELLED)
        cancel_at = {job: self._chance.randrange(1, STEPS // 2) for job in doomed}
        deadline = time.monotonic() + 120
        stepping = list(self._traces)
        while stepping and time.monotonic() < deadline:
            steps = self._steps(job := self._chance.choice(stepping))
            if len(steps) >= cancel_at.get(job, math.inf) and persist(job.cancel):
                self._cancelled[job] = len(self._steps(job))
            if job in self._cancelled or STEPS - 1 in steps:
                stepping.remove(job)
            else:
                self._send(job)
        for job in self._traces:
            persist(lambda job=job: job.send("event", None))
        unfinished = Job.objects.filter(name=stepper.name, finished_at=None)
        until(lambda: not unfinished.exists() or time.monotonic() > deadline, timeout=130)

    def _send(self, job):
        value = len(self._sent[job])
        persist(lambda: job.send("event", value, dedupe_key=str(value)))
        self._sent[job].append(value)

    def summary(self):
        steps = sum(len(self._steps(job)) for job in self._traces)
        events = sum(map(len, self._sent.values()))
        return f"{steps:,} plain ones, amid {events:,} events and {len(self._cancelled)} cancels"

    def checks(self):
        steps = {job: self._steps(job) for job in self._traces}
        kept = Job.objects.filter(name=stepper.name).exclude(pk__in=[j.pk for j in self._cancelled])
        return {
            "no plain step ran twice": [
                (str(job.pk), step)
                for job, ran in steps.items()
                for step, times in Counter(ran).items()
                if times > 1
            ],
            "after a cancel, at most one more step began": [
                (str(job.pk), len(steps[job]) - begun)
                for job, begun in self._cancelled.items()
                if len(steps[job]) > begun + 1
            ],
            "each other workflow took every step, and every event in order": [
                (str(job.pk), job.state)
                for job in kept
                if set(steps[job]) != set(range(STEPS)) or job.result != self._sent[job]
            ],
        }
