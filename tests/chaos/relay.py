"""A broker and a Celery worker, for the jobs of the queue `relayed`."""

import threading
from contextlib import ExitStack
from functools import partial

from tests.support.servers import Redis
from tests.support.threads import in_thread


class Celery(ExitStack):
    def __init__(self, fleet, settings):
        """Adds the relay to the replicas' `settings`."""
        from tests.app import celery

        super().__init__()
        self.broker = self.enter_context(Redis())
        settings["zmsched"] |= celery.RELAYED
        pool = {"pool": "threads", "concurrency": 4}
        self._start = partial(celery.start_worker, fleet, self.broker.url, **pool, **settings)
        settings["CELERY_BROKER_URL"] = self.broker.url
        self._worker, self._over = self._start(), threading.Event()
        #: How often the worker ended without being killed.
        self.exits = 0
        self.callback(in_thread(self._supervise).result)
        self.callback(self._over.set)

    def kill_worker(self):
        self._worker.kill()

    def _supervise(self):
        """As a platform would. Celery 5.7 exits if Redis goes while it holds a message."""
        while not self._over.wait(0.1):
            if not self._worker.alive:
                self.exits += self._worker.wait() >= 0
                self._worker = self._start()
