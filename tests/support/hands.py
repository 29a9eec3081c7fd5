"""A worker that a test turns by hand, so that all of it runs on one connection."""

import math

from django_zmsched.execution.runners.inline import Inline
from django_zmsched.store.jobs import claims
from tests.support import parts


class HandWorker:
    def __init__(self, tasks, slots=1):
        self.service = parts.worker(tasks, concurrency=slots)
        [self.claimer], [self.crew] = self.service.claimers, self.service.pipeline.crews
        self.crew.intake._most_ahead = 0  # Or the size of a claim would depend on the machine.
        # A job that a test holds has not begun, and after 0.3 s would have the next handed back.
        self.crew.backlog.hand_back_overdue = lambda: math.inf

    def claim(self, *, announced=False):
        """Do one poll's housekeeping and claiming, and return what is now waiting for a slot."""
        self.service.housekeeping.do_all()
        if announced:
            self.claimer.announce(only_ready=True)
        self.claimer.poll()
        return list(iter(self.crew.backlog.take, None))

    def finish(self, executions):
        for each in executions:
            self.crew.work(each, Inline())
        self.service.pipeline.writer.flush()

    def drain(self):
        """Run jobs until several polls in a row have found none."""
        misses = 0
        while misses < 4:
            self.finish(executions := self.claim(announced=True))
            misses = 0 if executions else misses + 1
        assert not claims.ready_names()
