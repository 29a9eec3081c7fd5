"""On PostgreSQL a job that is done gives its room under a limit to the next, with no admission."""

import pytest

from django_zmsched import Limit, enqueue_many, job
from django_zmsched.models import AdmissionRequest, Job
from django_zmsched.store import db
from django_zmsched.store.jobs import claims
from django_zmsched.store.limits import admission
from tests.store.test_limits import stages
from tests.support import attempts
from tests.support.parts import catalog
from tests.support.rows import refusing
from tests.support.threads import uncommitted

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.django_db(transaction=True)]


def declare(name="crm", **limit):
    return job(name="sync", limit=Limit(name, **limit))(lambda: None)


def admit(task):
    admission.admit(db.now(), catalog(task))


def start(task, count):
    enqueue_many(task.prepare() for _ in range(count))
    admit(task)
    return claims.claim("replica", "default", ["sync"], count)


def finish(task, *taken):
    attempts.store(*(attempts.done(each, task) for each in taken))


def test_the_next_by_priority_takes_the_room():
    taken = start(task := declare(running=2), 4)
    task.using(priority=1).enqueue(), admit(task)
    finish(task, *taken)
    assert stages() == ["done", "done", "ready", "held", "ready"]
    assert not AdmissionRequest.objects.exists()


def test_a_write_that_is_repeated_or_fenced_out_passes_nothing_on():
    first, second = start(task := declare(running=2), 5)
    finish(task, first), finish(task, first), finish(task, second._replace(claim_id=1))
    assert stages() == ["done", "running", "ready", "held", "held"]


@pytest.mark.parametrize(
    ("deployed", "ready"),
    [
        ({"running": 1}, 0),
        ({"running": 2}, 1),
        ({"rate": "1/h"}, 0),
        ({"name": "new", "running": 9}, 0),
    ],
    ids=str,
)
def test_a_limit_that_was_tightened_is_heeded(deployed, ready):
    taken = start(declare(running=3), 6)
    finish(declare(**deployed), *taken[:2])
    assert stages().count("ready") == ready and AdmissionRequest.objects.exists()


def test_in_an_ordered_limit_nobody_passes_a_job_that_waits_to_retry():
    [taken] = start(task := declare(ordered=True), 4)
    finish(task, taken)
    assert stages() == ["done", "ready", "held", "held"]
    Job.objects.filter(pk=Job.objects.order_by("pk")[2].pk).update(stage="later")
    finish(task, *claims.claim("replica", "default", ["sync"], 4))
    assert stages() == ["done", "done", "later", "held"]


def test_a_job_that_arrives_during_the_write_is_not_left_held():
    [taken] = start(task := declare(running=1), 1)
    with uncommitted(lambda: finish(task, taken)):
        task.enqueue(), admit(task)
        assert stages() == ["running", "held"]
    admit(task)
    assert stages() == ["done", "ready"]


def test_an_admission_during_the_write_finds_no_room():
    [taken] = start(task := declare(running=1), 2)
    with uncommitted(lambda: finish(task, taken)):
        task.enqueue(), admit(task)
    admit(task)
    assert stages() == ["done", "ready", "held"]


def test_a_damaged_job_that_is_next_in_line_does_not_harm_the_one_before():
    [taken] = start(task := declare(running=1), 3)
    with refusing(f"NEW.id = '{Job.objects.order_by('pk')[1].pk}' AND NEW.stage = 'ready'"):
        finish(task, taken), admit(task), admit(task)
    assert stages() == ["done", "dead", "ready"]
