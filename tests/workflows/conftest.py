import pytest

from django_zmsched import Fixed, job
from django_zmsched.testing import drain


@pytest.fixture
def start(db, clock):
    """Declares a handler, enqueues it under the key `k`, and runs what is due."""

    def declare_and_run(handler, *args, **options):
        task = job(**{"name": "flow", "attempts": 3, "backoff": Fixed(0), **options})(handler)
        sent = task.using(dedupe_key="k").enqueue(*args)
        drain()
        sent.task = task
        return sent._reload()

    return declare_and_run


@pytest.fixture
def after(clock):
    """Lets time pass, runs what is due, and returns the job as it then is."""

    def go_on(sent, seconds=0):
        clock.advance(seconds)
        drain()
        return sent._reload()

    return go_on
