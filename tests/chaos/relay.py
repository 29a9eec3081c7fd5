"""A broker and a Celery worker, for the jobs of the queue `relayed`."""

from contextlib import ExitStack
from functools import partial

from tests.support.servers import Redis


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
        self._worker = self._start()

    def kill_worker(self):
        self._worker.kill()
        self._worker = self._start()
