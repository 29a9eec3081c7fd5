"""The helpers for users' tests, where a test's world differs from production."""

from contextlib import suppress
from datetime import timedelta

import freezegun
import pytest
import time_machine
from django.db import IntegrityError
from django.utils import timezone

from django_zmsched import Limit, batch, enqueue, job
from django_zmsched.declare import registry
from django_zmsched.models import Job
from django_zmsched.testing import FakeClock, drain
from tests.app import tasks
from tests.app.models import Effect

pytestmark = pytest.mark.django_db


def test_a_job_whose_writes_were_rolled_back_is_not_called_done():
    @job
    def careless():
        tasks.note("first")
        with suppress(IntegrityError):
            Effect.objects.create(key=None)

    sent = careless.enqueue()
    drain()
    assert sent._reload().state == "pending" and "transaction.atomic()" in sent.error


def test_a_handlers_wait_ends_though_the_fake_clock_stands_still(clock):
    sent = job(name="waits")(lambda ctx: ctx.signal.wait(0.01)).enqueue()
    assert drain() == 1 and sent.wait(0).result is False


def test_the_jobs_of_an_earlier_test_do_not_clash_with_these():
    for running in (1, 2):
        job(name=f"call {running}", limit=Limit("api", running=running))(lambda: None).enqueue()
        assert drain() == 1
        Job.objects.all().delete()


def test_local_jobs_run_that_come_to_light_during_the_drain():
    last = job(name="last")(lambda: None)
    inner = job(name="inner")(lambda: batch([], then=last.prepare()) and None)
    job(name="outer")(lambda: inner.enqueue() and None).enqueue()
    assert drain() == 3


def test_a_job_that_was_mocked_at_the_first_enqueue_runs_later(monkeypatch, settings):
    settings.ZMSCHED = {}
    with monkeypatch.context() as patched:
        patched.setattr(tasks, "record", None)
        assert "record" not in registry.project().jobs
    enqueue("record", {"key": "a"})
    assert drain() == 1


def test_a_rate_lets_more_through_exactly_a_window_later(clock):
    call = job(name="call", limit=Limit("api", rate="2/m"))(lambda: None)
    for _ in range(5):
        call.enqueue()
    assert [(drain(), clock.advance(60))[0] for _ in range(4)] == [2, 2, 1, 0]


@pytest.mark.parametrize("travel", [freezegun.freeze_time, time_machine.travel])
def test_other_libraries_move_pythons_time_and_not_the_databases(travel):
    sent = tasks.record.using(delay=timedelta(days=1)).enqueue("a")
    with travel(timezone.now() + timedelta(days=2)):
        assert timezone.now() > sent.due_at and drain() == 0
        with FakeClock():
            assert drain() == 1
