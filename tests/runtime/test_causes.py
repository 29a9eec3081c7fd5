"""An instant that did not run, and a run that was lost, give the real reason."""

import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from django.db import OperationalError

from django_zmsched import DatabaseLeaseStore, Worker, cron, job
from django_zmsched.common.current import acting_as
from django_zmsched.models import Departure, Job, Lease, Replica, Run, Schedule
from django_zmsched.reports import problems, queues, runs
from django_zmsched.reports.replicas import Cluster
from django_zmsched.reports.schedules import Summary
from django_zmsched.store import faults, replicas
from django_zmsched.store.jobs import claims
from django_zmsched.store.schedules import cursors
from django_zmsched.store.schedules import runs as stored_runs
from tests.app.tasks import record
from tests.runtime.test_leases import MemoryLeases, frozen
from tests.runtime.test_scheduler import CLUSTER, Probe, at, history, step
from tests.support import parts, scenes
from tests.support.costs import queries
from tests.support.waiting import until

EACH_MINUTE, EACH_20_S = "* * * * *", "*/20 * * * * *"


@pytest.fixture
def probe(running, clock):
    return Probe(running)


def stories(outcome):
    return runs.stories(runs.history().filter(outcome=outcome).order_by("scheduled_for"))


def why(outcome):
    """The one reason that all such runs give, without the dates."""
    [reason] = {each.why for each in stories(outcome)}
    return brief(reason)


def brief(text):
    return text.replace("2026-01-14 ", "").replace(" UTC", "")


def summary():
    return Summary(Schedule.objects.get(), Cluster.read())


def name_of(scheduler):
    return scheduler.heartbeat.name


@pytest.fixture
def start(db, clock):
    """Starts a scheduler that has no threads, so that a test kills it by no longer ticking it."""

    def make(*tasks):
        scheduler = parts.scheduler(tasks, leases=DatabaseLeaseStore())
        scheduler.tick()
        return scheduler

    return make


def plain(expression=EACH_20_S, **options):
    return cron(expression, runs=CLUSTER, name="task", **options)(lambda: None)


def durable(handler=lambda: None, **options):
    return cron(EACH_MINUTE, runs=CLUSTER, name="task", **options)(job(name="bill")(handler))


@pytest.mark.parametrize("kind", ["plain", "durable", "stored"])
@pytest.mark.parametrize("end", ["had been shut down", "had died or lost touch with the database"])
def test_with_no_replica_it_says_so_and_when_also_after_their_rows_have_gone(
    start, clock, kind, end
):
    task = {"plain": plain(EACH_MINUTE), "durable": durable(), "stored": record}[kind]
    if kind == "stored":
        record.schedule("t", cron=EACH_MINUTE, payload={"key": "a"})
    step(clock, 5, old := start(task))
    if "shut down" in end:
        old.shutdown()
    clock.advance(200)
    start(task).shutdown()
    assert not Replica.objects.exists() and history()[0] == ("missed", 2)
    assert why("missed") == (
        "No replica was running this schedule from 10:00:05 to 10:03:25: "
        f"the last one, {name_of(old)}, {end}."
    )


def test_a_replica_without_the_schedule_does_not_hide_or_shorten_the_gap(start, clock):
    start(plain()).shutdown()
    clock.advance(30)
    step(clock, 30, other := start(record))
    other.shutdown(), start(record), clock.advance(5), start(plain())
    assert "No replica was running this schedule from 10:00:00 to 10:01:05" in why("missed")


def test_a_replica_that_left_no_trace_is_not_given_a_time(start, clock):
    start(plain()).shutdown(), Departure.objects.all().delete()
    clock.advance(65), start(plain())
    assert why("missed").endswith("this schedule until 10:01:05, as far as is known.")


def test_a_late_run_and_a_pause_after_a_gap_say_so_too(start, clock):
    start(plain("@hourly", catch_up="latest")).shutdown()
    clock.advance(2 * 3600 + 300)
    cursors.set_paused("task", True), cursors.set_paused("task", False)
    assert "No replica was running this schedule from 10:00:00 to 12:05:00" in why("missed")
    clock.advance(60), start(plain("@hourly", catch_up="latest"))
    assert why("done").startswith("It fired 6 min after its instant. No replica was running")


def kill_in_its_job(scheduler, clock):
    step(clock, 60, scheduler)
    assert claims.claim(name_of(scheduler), "default", ["bill"], 1)
    Job.objects.update(started_at=clock.now())


@pytest.mark.parametrize("down", [40, 200], ids=["within its lease", "past it"])
def test_after_a_kill_in_a_job_the_gap_is_not_blamed_on_that_job(start, clock, caplog, down):
    task = cron(EACH_20_S, runs=CLUSTER, name="task")(job(name="bill")(lambda: None))
    kill_in_its_job(start(task), clock)
    Run.objects.exclude(outcome="enqueued").delete(), caplog.clear(), clock.advance(down + 1)
    new = start(task)
    assert history() == [("enqueued", 1), ("missed", down // 20)]
    assert "No replica was running this schedule from 10:01:00 to" in why("missed")
    assert "more: missed" in caplog.text and "still-running" not in caplog.text
    step(clock, 20, new)
    assert [each.link for each in stories("still-running")] == [("job", Job.objects.get().pk)]


@pytest.mark.parametrize(("catch_up", "minutes"), [("all", [1, 2, 3, 4]), ("latest", [1, 4])])
def test_a_kill_in_a_job_does_not_cost_the_catching_up(start, clock, catch_up, minutes):
    seen = []
    task = durable(lambda ctx: seen.append(ctx.scheduled_for.minute), catch_up=catch_up)
    kill_in_its_job(start(task), clock)
    clock.advance(200)
    new = start(task)
    for _ in range(5):
        assert Job.objects.filter(finished_at=None).count() <= 1
        Worker([task]).run_once(), step(clock, 1, new)
    assert seen == minutes


@pytest.mark.parametrize(("catch_up", "minutes"), [("all", [1, 2, 4]), ("latest", [1, 4])])
def test_between_two_gaps_that_job_blocks_as_usual(start, clock, catch_up, minutes):
    seen = []
    task = durable(
        lambda ctx: seen.append(ctx.scheduled_for.minute), catch_up=catch_up, overlap="skip"
    )
    step(clock, 60, first := start(task))
    first.shutdown(), clock.advance(70)
    step(clock, 60, second := start(task))
    second.shutdown(), clock.advance(60)
    third = start(task)
    for _ in range(4):
        Worker([task]).run_once(), step(clock, 1, third)
    assert seen == minutes
    assert [each.run.scheduled_for for each in stories("still-running")] == [at("10:03")]


def test_a_workflow_that_sleeps_into_a_gap_is_the_reason_until_it_would_have_woken(start, clock):
    task = durable(lambda ctx: ctx.sleep("nap", 150))
    step(clock, 60, old := start(task))
    Worker([task]).run_once(), old.shutdown(), clock.advance(250), start(task)
    assert history() == [("enqueued", 1), ("still-running", 2), ("missed", 2)]
    assert "No replica was running" in why("missed")


def test_a_job_that_a_mere_worker_runs_through_a_gap_is_the_reason(start, clock):
    step(clock, 60, old := start(task := durable()))
    assert claims.claim("worker", "default", ["bill"], 1)
    Job.objects.update(started_at=clock.now()), old.shutdown(), clock.advance(130)
    Replica.objects.filter(pk=scenes.replica("worker").pk).update(serves={"jobs": ["bill"]})
    start(task)
    assert history() == [("enqueued", 1), ("still-running", 2)]


def test_a_kill_in_a_run_and_a_restart_within_its_lease(probe, clock, settings):
    settings.ZMSCHED = {"LEASE": 200}
    resume = frozen(probe, clock, lambda ctx: None, lambda ctx: None)
    clock.advance(70)
    new = probe.replica(EACH_MINUTE)
    assert history() == [("running", 1), ("missed", 1)] and "had died" in why("missed")
    for _ in range(14):
        step(clock, 10, new)
    assert why("still-running").startswith("Skipped, because the run before it still held the")
    assert why("lost").endswith("died or lost touch with the database, after a beat at 10:01:00.")
    assert {each.link for each in stories("still-running")} == {("run", stories("lost")[0].run.id)}
    resume()
    assert why("lost") == "Its lease ran out, because its replica did not renew it in time."


def test_a_dead_run_that_a_heartbeat_closes_meanwhile_blocks_nothing(start, clock, monkeypatch):
    scheduler, acquire = start(plain()), DatabaseLeaseStore.acquire
    Schedule.objects.update(last_run_id=scenes.held_lease("task", "dead").pk)

    def reap_and_acquire(*args):
        replicas.reap()
        return acquire(*args)

    monkeypatch.setattr(DatabaseLeaseStore, "acquire", reap_and_acquire)
    clock.advance(60), scheduler.cluster.fire_all(clock.now(), scheduler.heartbeat)
    assert history() == [("lost", 1), ("missed", 2), ("running", 1)]


def test_a_run_whose_end_is_not_yet_stored_blocks_nothing(start, clock):
    scheduler = start(plain())
    for seconds in (20, 45):
        clock.advance(seconds), scheduler.cluster.fire_all(clock.now(), scheduler.heartbeat)
        scheduler._cluster_pool.run_waiting_inline()
    scheduler.tick()
    assert history() == [("done", 1), ("missed", 1), ("done", 1)]


def test_a_run_that_a_shutdown_aborts_blames_no_death(probe, clock):
    scheduler = probe.replica(EACH_MINUTE, lambda ctx: ctx.signal.wait(1000))
    scheduler.start(), clock.advance(60), until(lambda: probe.fired)
    scheduler.shutdown(0)
    assert why("lost") == "It was aborted at shutdown."


def test_nor_does_one_whose_replica_left_without_recording_it(start, clock):
    old = start(plain("@daily"))
    scenes.held_lease("task", name_of(old)), old.shutdown(), start(record)
    assert why("lost") == "Its replica was shut down at 10:00:00, and could not record its end."


def test_a_stalled_replica_is_not_called_absent(start, clock):
    step(clock, 130, scheduler := start(plain()))
    assert why("missed").startswith(
        f"Replica {name_of(scheduler)} fired nothing from 10:00:00 to 10:02:10: it was frozen"
    )


@contextmanager
def database_down(monkeypatch):
    with monkeypatch.context() as down:
        for query in ("replicas.beat", "schedules.cursors.next_look"):
            down.setattr(f"django_zmsched.store.{query}", Mock(side_effect=OperationalError))
        down.setattr(faults, "is_outage", lambda error: True)
        yield


@pytest.mark.parametrize("task", [plain(EACH_MINUTE), durable()], ids=["plain", "in a job"])
def test_nor_is_one_whose_database_is_down(start, clock, monkeypatch, task):
    step(clock, 60, scheduler := start(task))
    Job.objects.update(state="running", replica=name_of(scheduler), started_at=clock.now())
    with database_down(monkeypatch):
        for _ in range(2):
            clock.advance(65)
            with pytest.raises(OperationalError):
                scheduler.cluster.poll(scheduler.heartbeat)
    scheduler.tick()
    assert why("missed").endswith("could not use the database from 10:01:00 to 10:03:10.")


@pytest.mark.parametrize(
    ("acquire", "reason"),
    [
        (lambda *args: False, "Its lease was held by somebody else."),
        (lambda *args: 1 / 0, "The lease store was failing."),
    ],
    ids=["held", "failing"],
)
def test_nor_one_that_cannot_get_the_lease(probe, clock, acquire, reason):
    (leases := MemoryLeases()).acquire = acquire
    scheduler = probe.replica("*/5 * * * * *", leases=leases, tolerance=1)
    for _ in range(7):
        step(clock, 1, scheduler)
    assert why("missed") == reason


def released(probe, clock, body=lambda ctx: ctx.signal.wait(1000), **options):
    """Returns the one replica, whose first run an operator has released."""

    def first_only(ctx):
        if len(probe.fired) == 1:
            body(ctx)

    options = {"timeout": None, **options}
    scheduler = probe.replica(EACH_20_S, first_only, build=parts.scheduler, **options)
    scheduler.start(), clock.advance(20), until(lambda: probe.fired)
    if options["timeout"]:
        clock.advance(options["timeout"]), until(lambda: history() == [("timed-out", 1)])
    with acting_as("user:ada"):
        assert stored_runs.force_release("task", Lease.objects.get().holder)
    return scheduler


def findings():
    cluster = Cluster.read()
    return [(each.level, each.text) for each in problems.find(cluster, queues.census(cluster))]


@pytest.mark.parametrize("timeout", [None, 5])
def test_after_a_release_the_schedule_rests_from_when_the_handler_stops(probe, clock, timeout):
    stop = threading.Event()
    scheduler = released(probe, clock, lambda ctx: stop.wait(30), timeout=timeout)
    assert stories(Run.objects.get().outcome)[0].why.endswith("released by ada in the admin.")
    until(lambda: scheduler.running()[0].lost), clock.advance(at("10:00:30") - clock.now())
    assert (summary().state, summary().next_at) == ("resting", None)
    assert "until its aborted handler has stopped, and then for 1 min." in summary().explanation
    stop.set(), until(lambda: summary().next_at and not scheduler.cluster.active.names)
    assert "waits out RESUME_AFTER until 10:01:30." in brief(summary().explanation)
    assert (summary().next_at, summary().starts_at) == (at("10:01:20"), at("10:01:30"))
    assert findings()[0] == ("warning", f"Schedule task is resting. {summary().rest}")
    if not timeout:
        assert str(probe.errors[0]).endswith("was lost: it was released by hand")


def test_instants_of_a_rest_say_so(probe, clock):
    scheduler = released(probe, clock)
    until(lambda: summary().next_at and not scheduler.cluster.active.names)
    scheduler.shutdown()
    scheduler.tick()
    for _ in range(31):
        step(clock, 2, scheduler)
    assert probe.fired == [at("10:00:20"), at("10:01:20")] and summary().state == "active"
    assert why("missed").endswith("was resting, because it had lost the lease in a run.")
    assert stories("missed")[0].link == ("run", stories("lost")[0].run.id)


def test_a_rest_and_the_restart_that_ends_it_each_get_their_own_instants(probe, clock, settings):
    settings.ZMSCHED = {"RESUME_AFTER": None}
    scheduler = released(probe, clock)
    until(lambda: not scheduler.cluster.active.names)
    assert findings()[0][0] == "error" and "rests until it is restarted" in findings()[0][1]
    clock.advance(50), scheduler.shutdown(), clock.advance(75), probe.replica(EACH_20_S)
    assert history() == [("lost", 1), ("missed", 2), ("missed", 3), ("done", 1)]
    resting, absent = (brief(each.why) for each in stories("missed"))
    assert (
        "was resting" in resting and "No replica was running this schedule from 10:01:10" in absent
    )


def test_with_another_replica_the_schedule_does_not_rest(probe, clock):
    released(probe, clock)
    probe.replica(EACH_20_S)
    assert summary().state == "active"


def test_firing_on_time_reads_nothing_for_the_causes(start, clock):
    scheduler = start(durable(), cron(EACH_MINUTE, runs=CLUSTER)(lambda: None))
    step(clock, 60, scheduler), Job.objects.update(state="done", finished_at=clock.now())
    clock.advance(60)
    with queries() as sent:
        scheduler.cluster.fire_all(clock.now(), scheduler.heartbeat)
    assert Run.objects.count() == 4
    assert not [each for each in map(str, sent) if "_replica" in each or "_departure" in each]
