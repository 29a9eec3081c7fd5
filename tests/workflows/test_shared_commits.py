"""Steps of several jobs in one commit, each still under its own fence."""

import pytest
from django.db import connection

from django_zmsched import Worker, enqueue_many, job
from django_zmsched.models import Job, Step
from django_zmsched.store.jobs import claims
from django_zmsched.store.records import Call, Checkpoint
from django_zmsched.store.vendors import postgres_results, postgres_workflows
from django_zmsched.store.workflows.shared_commits import SharedCommits
from tests.app import tasks
from tests.support.threads import uncommitted

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.django_db(transaction=True)]


@pytest.fixture(autouse=True)
def _psycopg3():
    if not postgres_results.can_mark_and_commit(connection):
        pytest.skip("psycopg 3 is not installed")


def test_only_a_claim_that_stands_and_is_not_locked_gets_its_step():
    enqueue_many(tasks.record.prepare(str(n)) for n in range(5))
    good, locked, *others = claims.claim("replica", "default", ["record"], 5)
    stale = [
        each._replace(**change)
        for each, change in zip(
            others, [{"token": 9}, {"claim_id": 1}, {"checkpoints": 1}], strict=True
        )
    ]

    def add(claim):
        return SharedCommits().add(connection, claim, Call("a", 1, "step"), Checkpoint("7"), 0.5)

    with uncommitted(lambda: Job.objects.filter(pk=locked.id).update(priority=1)):
        assert [add(each) for each in (good, locked, *stale)] == [True] + [False] * 4
    assert [(str(each.job_id), each.result) for each in Step.objects.all()] == [(good.id, 7)]


def test_a_bad_step_fails_none_of_those_that_shared_its_commit(monkeypatch):
    sizes, add_steps = [], postgres_workflows.add_steps

    def spoil_some(connection, steps):
        sizes.append(len(steps))
        return add_steps(connection, [*steps, *[{"id": "bad"}] * (len(sizes) % 3 == 0)])

    monkeypatch.setattr(postgres_workflows, "add_steps", spoil_some)
    flow = job(name="flow")(lambda ctx: [ctx.step("n", lambda n=n: n) for n in range(5)])
    enqueue_many(flow.prepare() for _ in range(40))
    assert Worker([flow]).run_once() == 40
    assert all(each.result == [*range(5)] for each in Job.objects.all())
    assert Step.objects.count() == 200 and max(sizes) > 1
