"""What becomes of a dead replica's jobs."""

import pytest

from django_zmsched import job
from django_zmsched.models import Job
from django_zmsched.store import replicas
from django_zmsched.store.jobs import claims, damage
from django_zmsched.testing import drain
from tests.app.tasks import record
from tests.support import scenes
from tests.support.scenes import fresh

pytestmark = pytest.mark.django_db


def test_a_job_that_was_only_claimed_ahead_still_expires(clock):
    started, waiting = (record.using(expires=60).enqueue(key) for key in "ab")
    first, _ = claims.claim("dead", "default", ["record"], 2)
    assert claims.record_start(first)
    clock.advance(61), replicas.reap(), drain()
    assert (fresh(started).state, fresh(waiting).reason) == ("done", "expired")


def test_a_handler_is_called_only_after_its_start_is_stored():
    sent = job(name="looks")(lambda: Job.objects.get().expires_at).using(expires=60).enqueue()
    assert (drain(), fresh(sent).state, sent.result) == (1, "done", None)


def test_a_job_that_the_first_release_claimed_may_have_started(clock):
    sent = record.using(expires=60).enqueue("a")
    scenes.changed(sent, state="running", replica="dead", started_at=clock.now(), token=1)
    clock.advance(61), replicas.reap(), drain()
    assert fresh(sent).state == "done"


def test_a_replica_that_returns_before_the_reaper_locks_keeps_its_fresh_claim(monkeypatch):
    sent, contain = record.enqueue("a"), damage.contain
    claims.claim("returning", "default", ["record"], 1)

    def after_its_return(*args):
        monkeypatch.setattr(damage, "contain", contain)
        replicas.reap()  # Another reaper is quicker.
        scenes.replica("returning")
        claims.claim("returning", "default", ["record"], 1)
        return contain(*args)

    monkeypatch.setattr(damage, "contain", after_its_return)
    replicas.reap()
    assert (fresh(sent).state, [each["event"] for each in sent.history]) == ("running", ["lost"])


def test_no_decision_needs_the_history():
    sent = scenes.changed(record.enqueue("a"), crashes=2)
    [claim] = claims.claim("dead", "default", ["record"], 1)
    assert claims.record_running_alone(claim)
    scenes.changed(sent, history_json=None)
    replicas.reap()
    assert fresh(sent).crashes == 3
