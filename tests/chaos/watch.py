"""Watches for a replica that stands still while it reports health, and for too much room."""

import threading
import time

from django.utils.timezone import now

from django_zmsched import enqueue
from django_zmsched.models import Job, Replica
from tests.support.threads import in_thread

from .faults import LEASE
from .load import persist
from .tasks import RUNNING

#: So long may a replica that calls itself healthy take over a job that no other can run.
PATIENCE = 5 * LEASE


class Watch:
    def __init__(self, seats):
        self.stood_still, self.overfull, self.answered = {}, [], 0
        self._seats, self._over = seats, threading.Event()
        #: By seat: its probe, and since when which replica has been healthy without finishing it.
        self._probes, self._healthy = {}, {}
        self._thread = in_thread(self._run)

    def stop(self):
        self._over.set()
        self._thread.result(180)

    def _run(self):
        while not self._over.wait(0.5):
            for seat in self._seats:
                persist(lambda seat=seat: self._look_at(seat))
                persist(self._count_places)

    def _count_places(self):
        using = Job.objects.filter(limit_key="places", finished_at=None, stage="ready")
        if (count := using.count()) > RUNNING:
            self.overfull.append(count)

    def _look_at(self, seat):
        probe = Job.objects.filter(pk=self._probes.get(seat)).first()
        if probe is None or probe.finished:
            self.answered += probe is not None
            self._probes[seat] = enqueue(f"probe {seat.number}", queue="probes").pk
            self._healthy.pop(seat, None)
        healthy = Replica.objects.filter(name=seat.name(), trouble="", expires_at__gt=now())
        name, busy = healthy.values_list("name", "busy").first() or (None, 0)
        if name is None or self._healthy.get(seat, [None])[0] != name:
            self._healthy[seat] = name, time.monotonic()
        elif time.monotonic() - self._healthy[seat][1] > PATIENCE:
            found = f"{name} at {now():%X}, {busy} busy, with a probe that is {probe.state}"
            self.stood_still.setdefault(name, f"{found} on {probe.replica or 'no replica'}")
