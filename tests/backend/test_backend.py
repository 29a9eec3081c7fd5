"""The backend for django.tasks, or before Django 6 for its backport."""

from datetime import datetime, timedelta
from importlib import import_module
from uuid import uuid4

import django
import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.db import transaction

from django_zmsched import Aborted, Fixed, InvalidPayload, Scheduler, Worker, conf, enqueue
from django_zmsched.backend import ZmschedBackend
from django_zmsched.backend import framework as api
from django_zmsched.backend.jobs import TaskJob
from django_zmsched.declare import registry
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.models import Job
from django_zmsched.reports import reading
from django_zmsched.store import db, sessions
from django_zmsched.testing import drain, enqueued
from tests.app import tasks as jobs
from tests.app.models import Effect
from tests.support.waiting import until

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
OURS = "django_zmsched.backend.ZmschedBackend"
IMMEDIATE = {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"}
TASKS = {
    "default": {"BACKEND": OURS, "QUEUES": ["default", "mail"]},
    "patient": {"BACKEND": OURS},
    "immediate": IMMEDIATE,
}
ZMSCHED = {"MODULES": ["tasks", "framework"]}


@pytest.fixture
def tasks(db, settings):
    patient = {"BACKEND": OURS, "OPTIONS": {"attempts": 3, "backoff": Fixed(0), "atomic": True}}
    settings.TASKS, settings.ZMSCHED = {**TASKS, "patient": patient}, ZMSCHED
    return import_module("tests.app.framework")


@pytest.fixture
def heard():
    heard = []

    def receive(signal, sender, task_result, **others):
        heard.append((names[signal], sender, task_result.status))

    names = {api.task_enqueued: "enqueued", api.task_started: "started", api.task_finished: "ended"}
    for signal in names:
        signal.connect(receive)
    yield heard
    for signal in names:
        signal.disconnect(receive)


def ran(result):
    drain()
    result.refresh()
    return result


def test_a_task_runs_and_its_result_is_found_by_id(tasks, heard):
    result = tasks.echo.enqueue(1, (2, b"3"), ctx={4: None})
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert (result.args, result.kwargs) == ([1, [2, "3"]], {"ctx": {"4": None}})

    assert ran(result).return_value == [result.args, result.kwargs]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.attempts, result.errors, result.backend) == (1, [], "default")
    assert tasks.echo.get_result(result.id) == result
    assert heard == [
        ("enqueued", ZmschedBackend, "READY"),
        ("started", ZmschedBackend, "RUNNING"),
        ("ended", ZmschedBackend, "SUCCESSFUL"),
    ]


def test_an_async_task_gets_its_context(tasks):
    result = async_to_sync(tasks.introspect.aenqueue)("mine")
    drain()

    found = async_to_sync(tasks.introspect.aget_result)(result.id)
    assert found.return_value == [1, result.id, "RUNNING", "mine"]


def test_priority_queue_and_run_after(tasks, clock):
    later = clock.now() + timedelta(hours=1)
    deferred = tasks.record.using(run_after=later, priority=100).enqueue("later")
    tasks.record.using(priority=-1).enqueue("low")
    tasks.record.enqueue("plain")
    assert ran(tasks.add.enqueue(1, 2)).return_value == 3
    assert [(job.queue, job.priority) for job in enqueued(tasks.add)] == [("mail", 5)]
    assert list(Effect.objects.order_by("id").values_list("key", flat=True)) == ["plain", "low"]

    assert tasks.record.get_result(deferred.id).task == deferred.task
    clock.advance(3600)
    assert ran(deferred).status == "SUCCESSFUL"


def test_a_task_has_one_attempt_and_keeps_its_error(tasks, heard):
    result = ran(tasks.refuse.enqueue())

    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, tasks.Refusal)
    assert 'raise Refusal("no")' in error.traceback
    assert heard[-1] == ("ended", ZmschedBackend, "FAILED")
    assert ran(tasks.unstorable.enqueue()).errors[0].exception_class is TypeError


@pytest.mark.parametrize("half", [1e308, "x" * 600_000], ids=["infinite", "large"])
def test_a_result_that_cannot_be_stored_is_a_failure_to_all(tasks, half):
    finished = []

    def receive(task_result, **others):
        finished.append((task_result.status, task_result.errors))

    api.task_finished.connect(receive)
    try:
        result = ran(tasks.double.enqueue(half))
    finally:
        api.task_finished.disconnect(receive)
    assert finished == [("FAILED", result.errors)] and result.status == "FAILED"
    assert result.errors[0].exception_class is InvalidPayload
    assert Job.objects.get().state == "done"


def test_an_error_after_the_marker_is_a_failure_to_all(tasks, heard):
    assert ran(tasks.marked.enqueue()).status == heard[-1][2] == "FAILED"
    assert Job.objects.get().state == "done"


def test_options_give_retries_and_only_the_last_attempt_finishes(tasks, heard):
    result = ran(tasks.third_time.enqueue())

    assert (result.return_value, result.attempts, len(result.errors)) == (3, 3, 2)
    assert result.errors[1].traceback.endswith("KeyError: 1\n")
    assert result.started_at < result.last_attempted_at
    assert [name for name, *_ in heard] == ["enqueued", *["started"] * 3, "ended"]
    assert Effect.objects.count() == 1


def test_a_task_can_be_sent_to_another_backend(tasks):
    result = tasks.foreign.using(backend="default").enqueue()
    assert ran(result).return_value == "foreign"

    result = ran(tasks.refuse.using(backend="patient").enqueue())
    assert enqueued(tasks.refuse)[0].state == "pending"
    assert (result.status, len(result.errors)) == ("READY", 1)
    assert tasks.refuse.get_result(result.id).backend == "patient"


def test_a_cancelled_task_has_failed_and_a_replayed_one_starts_afresh(tasks):
    cancelled, dead = tasks.echo.enqueue(), tasks.refuse.enqueue()
    Job.objects.get(pk=cancelled.id).cancel()
    assert ran(cancelled).status == "FAILED"
    assert (cancelled.errors[0].exception_class, cancelled.attempts) == (Aborted, 0)

    Job.objects.get(pk=dead.id).replay()
    dead.refresh()
    assert (dead.status, dead.errors, dead.attempts) == ("READY", [], 0)


def test_enqueue_joins_the_transaction_and_refuses_what_cannot_run(tasks):
    with transaction.atomic():
        tasks.echo.enqueue()
        transaction.set_rollback(True)
    with pytest.raises(InvalidPayload, match=r"missing a required .*'b'"):
        tasks.add.enqueue(1)
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.echo.enqueue(uuid4())

    assert enqueued() == []


def test_a_row_can_name_nothing_but_a_declared_task(tasks):
    rows = [enqueue("tests.app.tasks.note", {"key": "imported"}), jobs.record.enqueue("a job")]
    drain()

    assert (rows[0]._reload().state, Effect.objects.get().key) == ("pending", "a job")
    for id in (*(str(row.id) for row in rows), str(uuid4()), "123", 123):
        with pytest.raises(api.TaskResultDoesNotExist):
            tasks.echo.get_result(id)


def test_cron_stacks_over_task(tasks, clock):
    scheduler = Scheduler(leases=conf.lease_store())
    scheduler.tick()
    clock.advance(60)
    scheduler.tick()
    scheduler.shutdown()
    drain()

    [job] = enqueued(tasks.hourly)
    assert tasks.hourly.get_result(str(job.id)).kwargs == {"key": "hourly"}
    assert Effect.objects.get().key == "hourly"


@pytest.mark.once
def test_a_task_keeps_its_declaration_whatever_is_derived_from_it(tasks):
    assert registry.Registry([tasks.urgent_echo]).jobs[tasks.echo.module_path].priority == 0
    assert registry.discover().problems == []


@pytest.mark.once
def test_check_reports_options_and_schedules_that_cannot_work(tasks, settings):
    backend = ZmschedBackend("default", {"OPTIONS": {"atempts": 3}})
    assert "attempts" in backend.check()[0].msg

    settings.TASKS = dict.fromkeys(TASKS, IMMEDIATE)
    [error] = checks.run_checks(tags=["zmsched"])
    assert "hourly: a schedule over @task needs" in error.msg


@pytest.mark.once
def test_a_task_outlives_the_replica_that_ran_it(fleet, tasks, tmp_path):
    options = {"TASKS": TASKS, "zmsched": {**ZMSCHED, "LEASE": 1}}
    result = tasks.gated.enqueue(str(tmp_path))
    first = fleet.start(**options)
    until((tmp_path / "started").exists)
    assert tasks.gated.get_result(result.id).status == "RUNNING"
    first.kill()
    (tmp_path / "go").touch()
    beside = tasks.introspect.enqueue(None)
    fleet.start(**options)

    until(lambda: all(job.state == "done" for job in enqueued()), explain=enqueued)
    assert (tasks.gated.get_result(result.id).attempts, ran(beside).return_value[0]) == (1, 1)


def test_a_row_with_a_queue_or_priority_that_the_framework_refuses_still_runs(tasks):
    sent = enqueue(tasks.echo.module_path, {"a": 1}, queue="gone", priority=500)
    assert ran(tasks.echo.get_result(str(sent.id))).return_value == [[], {"a": 1}]


def test_a_decorator_may_supply_an_argument(tasks):
    assert ran(tasks.supplied.enqueue(5)).return_value == ["client", 5]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("declined", "status", "effects"), [(False, "SUCCESSFUL", {"charged"}), (True, "FAILED", set())]
)
def test_a_receiver_is_outside_an_atomic_tasks_transaction(tasks, declined, status, effects):
    def receive(task_result, **others):
        Effect.objects.create(key=task_result.status)
        Effect.objects.create(key=None)

    api.task_finished.connect(receive)
    try:
        assert ran(tasks.charge.enqueue(declined)).status == status
    finally:
        api.task_finished.disconnect(receive)
    assert set(Effect.objects.values_list("key", flat=True)) == {status, *effects}


@pytest.mark.only("postgresql")
def test_a_dead_connection_does_not_cost_a_task_its_one_attempt(running, tasks, monkeypatch):
    monkeypatch.setattr(sessions, "TRUSTED_SECONDS", 60)  # As in a busy slot.
    monkeypatch.setattr(
        tasks, "note", lambda key: backends.append(db.connection().connection.info.backend_pid)
    )
    backends = []
    running(Worker(concurrency=1)).start()
    Job.objects.get(pk=tasks.record.enqueue("first").id).wait(30)
    db.execute("SELECT pg_terminate_backend(%s, 5000)", backends)
    assert Job.objects.get(pk=tasks.record.enqueue("second").id).wait(30).state == "done"


def bill(context, count: int, period: datetime): ...


def test_a_typed_payload_is_read_by_the_tasks_parameters_as_far_as_json_goes(tasks):
    task = import_module(PACKAGE).task(takes_context=True)(bill)
    handler = spec_of(TaskJob(task, {}, object)).handler
    assert reading.describe_parameters(handler) == "count: int, period: any"
    read = reading.read_payload('{"count": "7", "period": "2027-01-01"}', handler)
    assert read == {"count": 7, "period": "2027-01-01"}
    with pytest.raises(InvalidPayload, match="'count' must be int"):
        reading.read_payload('{"count": "abc", "period": 1}', handler)
