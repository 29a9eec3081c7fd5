"""Some tasks survive a rollback of their caller's transaction, as they would on a broker."""

from contextlib import suppress

import pytest
from celery import chord
from django.db import IntegrityError, connection, transaction

from django_zmsched import InvalidOption
from django_zmsched.contrib.celery import adopt
from django_zmsched.models import Job, PausedQueue
from django_zmsched.testing import drain, enqueued
from tests.adoption.test_tasks import warnings
from tests.adoption.test_together import Placed, within
from tests.support.threads import in_thread


@pytest.fixture
def alert(app, task):
    adopt(app, immediate=["alerts.*"])
    return task(name="alerts.send")(lambda n=0: n)


@pytest.fixture(params=["db", "transactional_db"])
def in_any_test(request):
    request.getfixturevalue(request.param)


@pytest.mark.django_db
@pytest.mark.parametrize("ending", ["commit", "rollback", "savepoint", "failed query"])
def test_it_is_stored_once_however_the_transaction_ends(alert, add, in_any_test, ending):
    with suppress(IntegrityError), transaction.atomic():
        with transaction.atomic():
            add.delay(1, 1), alert.delay(1), alert.delay(2)
            transaction.set_rollback(ending == "savepoint")
        if ending == "failed query":
            PausedQueue.objects.create(name="no date", paused_at=None)
        transaction.set_rollback(ending == "rollback")
    with transaction.atomic():  # A later one has nothing to do with them.
        transaction.set_rollback(True)
    assert (len(enqueued("alerts.send")), len(enqueued("add"))) == (2, ending == "commit")


@pytest.mark.django_db
@pytest.mark.parametrize("parent_id", [None, "a task"])
def test_it_can_be_sent_after_the_transaction_has_failed(alert, in_any_test, parent_id):
    with pytest.raises(IntegrityError), transaction.atomic():
        try:
            PausedQueue.objects.create(name="no date", paused_at=None)
        finally:
            alert.apply_async(parent_id=parent_id)
    assert len(enqueued()) == 1


@pytest.mark.django_db
def test_a_chord_survives_as_a_whole_if_its_body_does(alert, add, task, in_any_test):
    total = task()(lambda numbers: sum(numbers))
    members = [add.s(1, 1), add.s(1, 1) | add.s(1), chord([add.s(2, 2)], total.s())]
    with transaction.atomic():
        kept, _ = chord(members, alert.s()).delay(), chord([add.s(0, 0)], total.s()).delay()
        transaction.set_rollback(True)
    drain()
    assert kept.get(1) == [2, 3, 4] and not Job.objects.exclude(state="done").exists()


@pytest.mark.only("postgresql", "mysql")
def test_a_worker_sees_it_before_the_commit(alert, transactional_db):
    with transaction.atomic():
        result = alert.delay(7)
        assert in_thread(drain).result(30) == 1 and result.get() == 7 and connection.in_atomic_block


@pytest.mark.django_db
def test_it_takes_its_callers_surroundings_along(alert, settings, in_any_test):
    settings.ZMSCHED = {"MIDDLEWARE": [f"{Placed.__module__}.Placed"]}
    with transaction.atomic():
        with within("acme"):
            alert.delay()
        transaction.set_rollback(True)
    assert Job.objects.get().metadata == {"place": "acme"}


def test_with_eager_it_runs_once(alert, settings, transactional_db):
    settings.ZMSCHED = {"EAGER": True}
    with transaction.atomic():
        assert alert.delay(7).get() == 7
        transaction.set_rollback(True)
    assert drain() == 0


def test_patterns_are_checked(app, alert):
    with pytest.raises(InvalidOption, match="immediate must be a list"):
        adopt(app, immediate="alerts.*")
    adopt(app, immediate=["alert.*"])
    assert "'alert.*', which matches the name of no task" in warnings()
