"""Adopted tasks. `test_markers.py` has what they store."""

from datetime import timedelta

import pytest
from celery import chord, signals

from django_zmsched.models import Job
from django_zmsched.testing import drain
from tests.adoption.conftest import add, app, hear  # noqa: F401
from tests.app.tasks import fail
from tests.support.keys import everything_stored
from tests.support.scenes import fresh

pytestmark = pytest.mark.django_db
ON = {"JOB_DEFAULTS": {"encrypted": True}}


@pytest.fixture
def adds(add, keys):  # noqa: F811
    keys(1, **ON)
    return add


def test_a_waiting_task_keeps_its_state_encrypted_once_encryption_is_off(adds, keys):
    adds.app.conf.result_extended = True
    sent = adds.delay("SEC", "RET")
    keys(1), drain()
    assert sent.get(1) == "SECRET" and "SEC" not in everything_stored()


def test_a_chord_that_began_plain_ends_encrypted(adds, keys):
    keys(1)

    @adds.app.task(name="join", shared=False)
    def body(parts):
        return len(parts)

    sent = chord([adds.s("SEC", "RET")], body.s()).delay()
    keys(1, **ON), drain()
    assert sent.get(1) == 1 and "SECRET" not in everything_stored()


def test_hooks_hear_of_an_expiry_on_a_replica_without_the_key(adds, keys, clock, hear):  # noqa: F811
    heard = []
    hear(signals.task_revoked, lambda request, **said: heard.append(request.args))
    adds.apply_async((1, 2), expires=5)
    keys(2, **ON), clock.advance(10), drain()
    assert not heard
    keys(2, 1, **ON), clock.advance(10), drain()
    assert heard == [[1, 2]]


def test_purge_finds_a_task_that_this_process_lacks_and_spares_other_jobs(adds, clock):
    native = fail.using(dedupe_key="k", attempts=1).enqueue()
    drain(), clock.advance(timedelta(days=400))
    fail.using(dedupe_key="k").enqueue(), native.replay()  # It has lost its key to the new job.
    adds.app.send_task("elsewhere")
    assert adds.app.control.purge() == 1
    assert (Job.objects.get(name="elsewhere").state, fresh(native).state) == (
        "cancelled",
        "pending",
    )
