"""A handler may use processes and threads."""

import signal

import pytest

from django_zmsched import enqueue
from tests.app import tasks
from tests.support.waiting import until
from tests.system.test_crashes import gone
from tests.system.test_replicas import marks

pytestmark = pytest.mark.once
SPAWNING = {"MODULES": ["tasks", "spawning"], "GRACE": 0.2, "LEASE": 20}
GEVENT = "from gevent import monkey; monkey.patch_all()"


def test_forked_children_can_be_terminated_and_subprocesses_read_nothing(fleet):
    sent = [enqueue(name) for name in ("pools", "terminates", "reads.stdin")]
    supervisor = fleet.start("--processes=1", "--concurrency=1", zmsched=SPAWNING)
    assert [each.wait(30).result for each in sent] == [[1, 2], [-signal.SIGTERM], ""]
    assert supervisor.stop() == 0


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("waits.executor", "pending"),
        ("awaits.thread", "pending"),
        ("waits.process", "pending"),
        ("leaves.thread", "done"),
    ],
)
@pytest.mark.slow
def test_what_a_handler_has_started_ends_with_the_replica(fleet, tmp_path, name, state):
    sent = enqueue(name, {"folder": str(tmp_path)})
    replica = fleet.start(zmsched=SPAWNING)
    [pid] = until(lambda: marks(tmp_path, "started"))
    assert replica.stop() == 0
    until(lambda: gone(int(pid)))
    sent.refresh_from_db()
    assert sent.state == state


@pytest.mark.slow
def test_under_gevent_sync_jobs_run_and_an_async_one_is_refused_at_the_start(fleet, tmp_path):
    refused = fleet.start(zmsched=SPAWNING, prelude=GEVENT)
    assert refused.wait() == 1 and "awaits.thread: an async handler cannot run" in refused.output
    replica = fleet.start(prelude=GEVENT)
    assert tasks.record.enqueue("a").wait(30).state == "done" and replica.stop() == 0
    isolating = {"QUEUES": {"default": {"isolated": True}}}
    (tmp_path / "sitecustomize.py").write_text(GEVENT)
    replica = fleet.start("--processes=1", env={"PYTHONPATH": str(tmp_path)}, zmsched=isolating)
    assert tasks.record.enqueue("b").wait(30).state == "done" and replica.stop() == 0
