"""`inspect` and `purge` with several replicas, with other jobs, and beside a broker."""

import asyncio
from datetime import timedelta

import pytest
from celery.bin.base import CLIContext
from celery.bin.purge import purge
from click.testing import CliRunner
from django.utils import timezone

from django_zmsched.contrib.celery import adopt
from django_zmsched.models import Job, Replica
from tests.app.tasks import record

pytestmark = pytest.mark.django_db


def replica(name, jobs=("add", "record"), queues=None, alive=True):
    now, serves = timezone.now(), {"jobs": [*jobs], "queues": queues, "slots": 8}
    times = {"started_at": now, "beat_at": now, "expires_at": now + timedelta(1 if alive else -1)}
    Replica.objects.create(name=f"{name}:1:{Replica.objects.count()}", serves=serves, **times)
    return f"zmsched@{name}"


def test_only_live_replicas_that_have_tasks_answer(app, add):
    assert (app.control.ping(), app.control.inspect().ping()) == ([], None)
    first, second = replica("first"), replica("second")
    replica("dead", alive=False), replica("others", jobs=["record"])
    assert app.control.ping() == [{first: {"ok": "pong"}}, {second: {"ok": "pong"}}]
    assert [*app.control.inspect([second]).ping()] == [second] and len(
        app.control.ping(limit=1)
    ) == 1
    assert app.control.inspect(first).registered() == ["add"]


def test_the_replicas_of_a_host_are_one_node(app, add):
    node, _ = replica("host", queues=["mail"]), replica("host", queues=["default"])
    inspect = app.control.inspect(node)
    assert [each["name"] for each in inspect.active_queues()] == ["mail", "celery"]
    assert len(app.control.ping()) == 1 and inspect.stats()["pool"]["max-concurrency"] == 16


def test_a_waiting_task_is_listed_once_by_a_replica_that_serves_it(app, add):
    mail, anything, _ = replica("mail", queues=["mail"]), replica("any"), replica("later")
    sent = add.apply_async((1, 1), queue="mail"), add.delay(2, 2), record.enqueue("a")
    listed = app.control.inspect().reserved()
    ids = {node: [each["id"] for each in found] for node, found in listed.items() if found}
    assert ids == {mail: [sent[0].id], anything: [sent[1].id]}


def test_a_pickled_task_is_shown_by_its_text(app, add):
    node = replica("first")
    add.apply_async(({1}, 2), serializer="pickle", countdown=99)
    assert app.control.inspect(node).scheduled()[0]["request"]["args"] == "({1}, 2)"


def test_purging_leaves_other_jobs_other_queues_and_what_runs(app, add):
    Job.objects.filter(dedupe_key=add.delay(1, 1).id).update(queue="gpu")
    add.delay(1, 1), app.send_task("unknown here")
    running, _ = add.delay(2, 2), record.enqueue("a")
    Job.objects.filter(dedupe_key=running.id).update(state="running")
    assert app.control.purge() == 2
    left = Job.objects.filter(finished_at=None).values_list("name", "queue")
    assert sorted(left) == [("add", "default"), ("add", "gpu"), ("record", "default")]


def test_beside_a_broker_both_are_asked_and_purged(app, add, task):
    app.conf.update(broker_url="memory://", task_default_queue="purged")
    adopt(app, tasks=["add"])
    node, rest = replica("first"), task()(lambda: None)
    add.delay(1, 1), rest.delay()
    assert [*app.control.inspect(timeout=0.01).ping()] == [node]
    assert app.control.purge() == 2
    add.delay(1, 1), rest.delay()
    assert app.control.purge_queue("purged") == 2


def test_the_purge_command_reaches_the_tables(app, add):
    add.delay(1, 1)
    context = CLIContext(app, no_color=True, workdir=None)
    said = CliRunner().invoke(purge, ["--force"], obj=context, catch_exceptions=False).output
    assert "Purged 1 message" in said and Job.objects.get().state == "cancelled"


@pytest.mark.django_db(transaction=True)
def test_an_async_view_can_ping(app, add):
    async def view():
        return app.control.ping()

    node = replica("first")
    assert asyncio.run(view()) == [{node: {"ok": "pong"}}]
