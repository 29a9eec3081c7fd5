"""Claims that overlap the jobs of the last one, turn by turn and with no slot running."""

import math

import pytest

from django_zmsched import Worker, enqueue_many
from django_zmsched.runtime.worker import claimer as claiming
from django_zmsched.store.jobs import claims, operations
from tests.app.tasks import record

AHEAD = 500


@pytest.fixture
def busy(transactional_db, monkeypatch):
    """A worker that has made one full claim, each of which seems to take for ever."""
    enqueue_many(record.prepare("a") for _ in range(4 * AHEAD))
    worker = Worker([record], concurrency=1)._service
    monkeypatch.setattr(worker.pipeline.crews[0].backlog, "ahead", lambda: AHEAD)
    monkeypatch.setattr(worker.pipeline.crews[0].backlog, "hand_back_overdue", lambda: math.inf)
    monkeypatch.setattr(claiming, "AHEAD", 1e-9)
    monkeypatch.setattr(claiming, "_FRESH", math.inf)
    worker.claimers[0].poll()
    return worker


def test_the_next_claim_goes_out_at_once_and_at_most_doubles_what_is_held(busy, monkeypatch):
    first, ready_names, looked_after = busy.claimers[0].claimed, claims.ready_names, []

    def look():
        looked_after.append(busy.claimers[0].claimed)
        return ready_names()

    monkeypatch.setattr(claims, "ready_names", look)
    for _ in range(5):
        busy.claimers[0].poll()
    assert first < min(looked_after) and AHEAD + 1 < busy.claimers[0].claimed <= 2 * AHEAD + 1


def test_work_that_is_announced_after_the_early_look_is_not_passed_over(busy):
    record.using(queue="urgent").enqueue("a")
    busy.claimers[0].announce(only_ready=True)
    busy.claimers[0].poll()
    assert "urgent" in {each.claim.queue for each in busy.pipeline.crews[0].backlog.unfinished}


def test_an_early_look_that_has_grown_old_does_not_outlive_a_pause(busy, monkeypatch):
    first = busy.claimers[0].claimed
    operations.pause_queue("default")
    monkeypatch.setattr(claiming, "_FRESH", 0)
    busy.claimers[0].poll()
    assert busy.claimers[0].claimed == first
