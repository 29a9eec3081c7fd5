"""Schedules that enqueue a job: those declared over `@job`, and those stored in the database."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, transaction

from django_zmsched import (
    DatabaseLeaseStore,
    InvalidPayload,
    InvalidSchedule,
    Scheduler,
    Worker,
    cron,
    interval,
    job,
)
from django_zmsched.models import Job, Replica, Run, Schedule
from django_zmsched.store import pruning
from django_zmsched.store.jobs import inserts
from django_zmsched.testing import drain, enqueued
from tests.app.tasks import record
from tests.runtime.test_scheduler import CLUSTER, at, history, step
from tests.support import scenes
from tests.support.threads import in_thread
from tests.support.waiting import until


@pytest.fixture
def start(db, clock):
    def make(*tasks):
        scheduler = Scheduler(tasks, leases=DatabaseLeaseStore())
        scheduler.tick()
        return scheduler

    return make


def test_a_durable_schedule_enqueues_once_and_not_while_its_job_is_unfinished(start, clock):
    seen = []

    @cron("* * * * *", runs=CLUSTER, time_zone="Asia/Tokyo", payload={"region": "eu"})
    @job(queue="prices")
    def sync(ctx, region):
        seen.append((region, ctx.scheduled_for, ctx.scheduled_for.tzinfo))

    replicas = start(sync), start(sync)
    step(clock, 60, *replicas)
    step(clock, 60, *replicas)
    assert history() == [("enqueued", 1), ("still-running", 1)]
    assert (Run.objects.get(outcome="enqueued").job_id, "prices") == Job.objects.values_list(
        "id", "queue"
    ).get()
    Worker([sync]).run_once()
    assert seen == [("eu", at("10:01"), ZoneInfo("Asia/Tokyo"))]
    step(clock, 60, *replicas)
    assert Job.objects.count() == 2


def test_the_cursor_and_the_job_commit_together(start, clock, monkeypatch):
    scheduler = start(cron("* * * * *", runs=CLUSTER)(job(lambda: None)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("django_zmsched.store.schedules.cursors.save", lambda rows: 1 / 0)
        step(clock, 60, scheduler)
    assert (enqueued(), history()) == ([], [])
    scheduler.tick()
    assert (len(enqueued()), history()) == (1, [("enqueued", 1)])


def test_a_durable_interval_counts_from_its_jobs_end_and_may_expire(start, clock):
    task = interval(60, runs=CLUSTER, expires=20)(job(lambda: None))
    scheduler = start(task)
    step(clock, 60, scheduler)
    clock.advance(25)
    Worker([task]).run_once()
    step(clock, 59, scheduler)
    assert [each.reason for each in enqueued()] == ["expired"]
    step(clock, 1, scheduler)
    assert [each.due_at for each in enqueued()] == [at("10:01"), at("10:02:25")]


def test_a_job_is_due_at_its_instant_in_the_repeated_hour(start, clock):
    task = cron("30 * * * *", runs=CLUSTER, time_zone="Europe/Berlin", expires=600)(job(lambda: 1))
    clock.advance(datetime(2026, 10, 25, 1, tzinfo=UTC) - clock.now())
    step(clock, 1800, start(task))
    Worker([task]).run_once()
    assert [(each.due_at, each.state) for each in enqueued()] == [(clock.now(), "done")]


def test_a_durable_schedule_catches_up_one_job_at_a_time(start, clock):
    seen = []
    task = cron("@hourly", runs=CLUSTER, catch_up="all")(
        job(lambda ctx: seen.append(ctx.scheduled_for))
    )
    scheduler = start(task)
    clock.advance(3 * 3600)
    for _ in range(4):
        step(clock, 1, scheduler, scheduler)
        assert Worker([task]).run_once() <= 1
    assert seen == [at("11:00"), at("12:00"), at("13:00")]


def test_a_schedule_that_is_named_after_its_job_is_renamed_with_it(start, clock):
    def deployed(**names):
        return start(cron("*/10 * * * * *", runs=CLUSTER)(job(**names)(lambda: None)))

    step(clock, 10, deployed(name="old"), deployed(name="new", aliases=["old"]))
    assert (Job.objects.get().name, Schedule.objects.get().name) == ("new", "new")


class NeedsARequest:
    def on_enqueue(self, prepared):
        with connection.cursor() as cursor:
            cursor.execute("SELECT tenant FROM no_such_table")


def test_a_middleware_whose_query_fails_costs_no_job_that_a_loop_enqueues(start, clock, settings):
    settings.ZMSCHED = {"MIDDLEWARE": [f"{__name__}.NeedsARequest"]}
    alert = job(name="alert")(lambda job_id: None)
    failing = job(name="failing", attempts=1, on_failure=alert)(lambda: 1 / 0)
    step(clock, 60, start(cron("* * * * *", runs=CLUSTER)(failing)))
    Worker([failing]).run_once()
    assert dict(Job.objects.values_list("name", "state")) == {"failing": "dead", "alert": "done"}


def test_a_stored_schedule_is_saved_changed_and_removed(start, clock):
    scheduler = start()
    tokyo = {"cron": "0 20 * * WED", "time_zone": "Asia/Tokyo", "payload": {"key": "a"}}
    assert record.schedule("tenant-42", **tokyo).next_at == at("11:00")
    clock.advance(3605)
    record.schedule(" tenant-42 ", **{**tokyo, "cron": "0  20 * * wed", "payload": {"key": "b"}})
    scheduler.tick()
    assert [each.payload for each in enqueued(record)] == [{"key": "b"}]
    assert record.schedule("tenant-42", every=90, payload={"key": "c"}).next_at == at("11:01:35")
    assert record.unschedule("tenant-42") and not record.unschedule("tenant-42")
    drain()
    step(clock, 90, scheduler)
    assert len(enqueued()) == 1


def test_stored_schedules_join_the_transaction_and_belong_to_their_job(db):
    renamed = job(name="renamed", aliases=["record"])(lambda key: None)
    with transaction.atomic():
        record.schedule("t", every=5, payload={"key": "a"})
        transaction.set_rollback(True)
    assert not Schedule.objects.exists()
    record.schedule("t", every=5, payload={"key": "a"})
    job(name="other")(lambda: None).schedule("t", every=5)
    renamed.schedule("t", every=5, payload={"key": "a"})
    assert {each.name for each in Schedule.objects.all()} == {"renamed:t", "other:t"}


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({}, InvalidSchedule, "either cron, every or rrule"),
        ({"cron": "@daily", "every": 5}, InvalidSchedule, "either cron, every or rrule"),
        ({"cron": "0 25 * * *"}, InvalidSchedule, "hour field"),
        ({"every": 5, "time_zone": "UTC"}, InvalidSchedule, "does not apply to an interval"),
        ({"every": 5, "payload": {"kee": 1}}, InvalidPayload, "did you mean 'key'"),
    ],
)
def test_a_bad_stored_schedule_is_refused(options, error, said):
    with pytest.raises(error, match=said):
        record.schedule("t", **{"payload": {"key": "a"}, **options})


@pytest.mark.parametrize(
    "damage",
    [
        {"cron": "nonsense"},
        {"time_zone": "Mars/Base"},
        {"payload_json": "[["},
        {"payload_json": "[]"},
    ],
    ids=str,
)
def test_one_bad_row_is_shown_as_broken_and_stops_no_other(start, clock, damage):
    for name in ("bad", "good"):
        record.schedule(name, cron="* * * * *", payload={"key": name})
    Schedule.objects.filter(name="record:bad").update(**damage)
    scheduler = start(record)
    step(clock, 60, scheduler)
    assert [each.payload["key"] for each in enqueued()] == ["good"]
    assert Schedule.objects.get(name="record:bad").error
    assert not record.schedule("bad", cron="* * * * *", payload={"key": "bad"}).error
    step(clock, 60, scheduler)
    assert [each.payload["key"] for each in enqueued()] == ["good", "bad"]


def test_a_payload_saved_by_newer_code_does_not_break_the_schedule(start, clock):
    job(name="record")(lambda key, new: None).schedule("t", every=60, payload={"key": 1, "new": 2})
    step(clock, 60, start(record))
    assert enqueued()[0].payload == {"key": 1, "new": 2} and not Schedule.objects.get().error


def test_a_crowd_fires_once_each_in_batches_on_two_replicas(running, clock, monkeypatch):
    record.schedule("0", cron="* * * * *", payload={"key": "a"})
    template = {k: v for k, v in Schedule.objects.values().get().items() if k not in ("id", "name")}
    Schedule.objects.bulk_create(Schedule(name=f"record:{n}", **template) for n in range(1, 2000))
    replicas = [running(Scheduler([record], leases=DatabaseLeaseStore())) for _ in range(2)]
    chunks, insert = [], inserts.insert_chunk
    monkeypatch.setattr(inserts, "insert_chunk", lambda c: chunks.append(len(c)) or insert(c))
    clock.advance(60)
    for ticking in [in_thread(each.tick) for each in replicas]:
        ticking.result(120)
    assert Job.objects.count() == 2000 == Run.objects.values("name").distinct().count()
    assert len(chunks) < 12


def test_a_running_replica_notices_a_new_stored_schedule(running, settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.1}
    running(Scheduler([record], leases=DatabaseLeaseStore(), lease=3)).start()
    # By its second beat, it has looked for schedules and found none.
    first_beat = until(Replica.objects.first).beat_at
    until(Replica.objects.filter(beat_at__gt=first_beat).exists)
    record.schedule("t", every=timedelta(milliseconds=50), payload={"key": "a"})
    assert until(enqueued)[0].payload == {"key": "a"}


def test_old_code_fires_a_stored_schedule_into_its_jobs_queue(start, clock):
    old = start()
    job(name="invoice", queue="billing", priority=5)(lambda: None).schedule("42", every=60)
    step(clock, 60, old)
    assert list(Job.objects.values_list("queue", "priority")) == [("billing", 5)]


def test_jobs_whose_names_and_keys_spell_the_same_do_not_overwrite_each_other(db):
    short, long = (job(name=name)(lambda: None) for name in ("a", "a:b"))
    short.schedule("b:c", every=60)
    with pytest.raises(ValueError, match="a:b:c is taken"):
        long.schedule("c", every=5)
    assert not long.unschedule("c") and Schedule.objects.get().job_name == "a"


EACH_MINUTE = {"cron": "* * * * *", "payload": {"key": "a"}}


@pytest.mark.parametrize("again", [record, job(name="new", aliases=["record"])(lambda key: None)])
@pytest.mark.parametrize("when", [{"cron": "* * * * *"}, {"every": 60}], ids=str)
def test_a_schedule_that_is_deleted_and_added_again_waits_for_its_job(start, clock, when, again):
    record.schedule("t", **EACH_MINUTE)
    step(clock, 60, scheduler := start(record))
    record.unschedule("t"), again.schedule("t", payload={"key": "a"}, **when)
    step(clock, 60, scheduler)
    assert Job.objects.count() == 1
    drain(), step(clock, 60, scheduler)
    assert Job.objects.count() == 2


def test_even_if_that_job_is_older_than_the_retention_of_runs(start, clock):
    record.schedule("t", **EACH_MINUTE)
    step(clock, 60, start(record)), record.unschedule("t")
    clock.advance(timedelta(days=400)), list(pruning.prune())
    assert record.schedule("t", **EACH_MINUTE).last_job_id == Job.objects.get().pk


def test_nor_does_it_fire_an_instant_again_after_the_clock_went_back(start, clock, monkeypatch):
    record.schedule("t", **EACH_MINUTE)
    step(clock, 60, scheduler := start(record)), drain(), record.unschedule("t")
    with monkeypatch.context() as earlier:
        earlier.setattr(clock, "now", lambda: at("10:00:59"))
        assert record.schedule("t", **EACH_MINUTE).next_at == at("10:02")
    scheduler.tick()
    assert history() == [("enqueued", 1)]


def test_deleting_a_schedule_accounts_for_the_instants_that_were_due(db, clock):
    record.schedule("t", **EACH_MINUTE), clock.advance(125), record.unschedule("t")
    assert history() == [("missed", 2)]


def test_a_row_of_the_code_that_was_deleted_by_hand_waits_for_its_job(start, clock):
    task = cron("* * * * *", runs=CLUSTER)(job(lambda: None))
    step(clock, 60, start(task)), Schedule.objects.all().delete()
    step(clock, 60, start(task))
    assert history() == [("enqueued", 1), ("still-running", 1)]


def test_merging_two_rows_keeps_the_unfinished_job_of_either(start, clock):
    record.schedule("t", **EACH_MINUTE)
    step(clock, 60, scheduler := start())
    job(name="new")(lambda key: None).schedule("t", cron="@daily", payload={"key": "a"})
    job(name="new", aliases=["record"])(lambda key: None).schedule("t", **EACH_MINUTE)
    step(clock, 60, scheduler)
    assert history() == [("enqueued", 1), ("still-running", 1)]


def test_a_schedule_that_is_put_over_a_job_waits_for_its_last_run(start, clock):
    declare = cron("* * * * *", runs=CLUSTER, name="task")
    start(declare(lambda: None))
    run = scenes.held_lease("task", scenes.replica().name)
    Schedule.objects.update(last_run_id=run.pk)
    step(clock, 60, start(declare(job(lambda: None))))
    assert history() == [("running", 1), ("still-running", 1)]


@pytest.mark.parametrize(
    ("state", "known", "outcome"),
    [
        ("running", False, "still-running"),
        ("pending", True, "still-running"),
        ("pending", False, "done"),
    ],
)
def test_one_that_is_taken_off_its_job_waits_if_that_may_run(start, clock, state, known, outcome):
    declare = cron("* * * * *", runs=CLUSTER, name="task")
    step(clock, 60, start(declare(job(name="bill")(lambda: None))))
    Job.objects.update(state=state, replica=scenes.replica().name)
    jobs = [job(name="bill")(lambda: None)] * known
    step(clock, 60, start(declare(lambda: None), *jobs))
    assert history() == [("enqueued", 1), (outcome, 1)]
