"""The scheduler by hand, under the fake clock."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from django_zmsched import DatabaseLeaseStore, Scheduler, cron, current_context, interval, signals
from django_zmsched.models import Lease, Replica, Run, Schedule
from django_zmsched.store import pruning
from django_zmsched.store.schedules import cursors
from django_zmsched.testing import FakeClock
from tests.support import scenes
from tests.support.waiting import until

CLUSTER, REPLICA = "once-per-cluster", "once-per-replica"
both = pytest.mark.parametrize("runs", [CLUSTER, REPLICA])


def at(text):
    return datetime.fromisoformat(f"2026-01-14T{text}Z")


class Probe:
    """Declares one schedule named `task`, and remembers what becomes of it."""

    def __init__(self, running):
        self._running = running
        self.fired, self.errors, self.skips = [], [], []

    def replica(
        self, when, body=None, *, runs=CLUSTER, leases=None, tick=True, build=Scheduler, **options
    ):
        def task(ctx):
            self.fired.append(ctx.scheduled_for)
            if body:
                body(ctx)

        declare = cron if isinstance(when, str) else interval
        scheduler = build(
            [declare(when, runs=runs, **{"name": "task", **options})(task)],
            leases=leases or DatabaseLeaseStore(),
            on_error=lambda name, instant, error: self.errors.append(error),
            on_skipped=lambda skip: self.skips.append((skip.reason, skip.count)),
        )
        self._running(scheduler)
        if tick:
            scheduler.tick()
        return scheduler


@pytest.fixture
def probe(running, clock):
    return Probe(running)


def history():
    return list(Run.objects.order_by("scheduled_for").values_list("outcome", "count"))


def step(clock, seconds, *schedulers):
    clock.advance(seconds)
    for scheduler in schedulers:
        scheduler.tick()


@both
def test_fires_at_its_instant_and_not_before(probe, clock, runs):
    scheduler = probe.replica("5 * * * *", runs=runs)
    step(clock, 299.999, scheduler)
    assert probe.fired == []
    step(clock, 0.001, scheduler, scheduler)
    assert probe.fired == [at("10:05")]


def test_the_context_has_the_instant_in_the_schedules_zone(probe, clock):
    seen = []
    scheduler = probe.replica(
        "0 30 11 * * *",
        lambda ctx: seen.append(current_context() is ctx),
        time_zone="Europe/Berlin",
    )
    step(clock, 1800, scheduler)
    assert [(each.hour, each.tzinfo) for each in probe.fired] == [(11, ZoneInfo("Europe/Berlin"))]
    assert seen == [True] and current_context() is None


def test_a_slower_replica_does_not_fire_again_though_lease_and_history_are_gone(probe, clock):
    first, second = probe.replica("* * * * *"), probe.replica("* * * * *")
    clock.advance(60)
    stale = cursors.due(clock.now(), ())
    first.tick()
    Run.objects.all().delete()
    Lease.objects.all().delete()
    with transaction.atomic():
        assert stale and cursors.take(stale, clock.now(), 10) == []
    second.tick()
    assert probe.fired == [at("10:01")]
    assert probe.skips == [("lease-not-held", 1)]


def test_every_replica_runs_a_per_replica_task_without_a_database(clock):
    ran = []

    @interval(10, runs=REPLICA)
    def refresh():
        ran.append(clock.now())

    replicas = [Scheduler([refresh]) for _ in range(3)]
    step(clock, 10, *replicas)
    for each in replicas:
        each.shutdown()
    assert ran == [at("10:00:10")] * 3


def test_an_injected_clock_stands_in_for_the_databases(running):
    clock, fired = FakeClock(datetime(2001, 1, 1, tzinfo=UTC)), []
    task = cron("@hourly", runs=CLUSTER)(lambda ctx: fired.append(ctx.scheduled_for))
    scheduler = running(Scheduler([task], clock=clock, leases=DatabaseLeaseStore()))
    step(clock, 3600, scheduler)
    assert fired == [datetime(2001, 1, 1, 1, tzinfo=UTC)]
    assert Lease.objects.get().expires_at.year == 2001


def test_a_cluster_task_without_leases_is_refused():
    with pytest.raises(ImproperlyConfigured, match=r"nightly.*needs a lease store"):
        Scheduler([cron("@daily", runs=CLUSTER, name="nightly")(lambda: None)])


@both
def test_instants_that_come_during_a_run_are_skipped(probe, clock, runs):
    scheduler = probe.replica("*/10 * * * * *", lambda ctx: clock.advance(25), runs=runs)
    step(clock, 10, scheduler, scheduler)
    assert probe.skips == [("still-running", 2)]
    step(clock, 5, scheduler)
    assert probe.fired == [at("10:00:10"), at("10:00:40")]


def test_another_replica_reports_the_overlap_while_the_run_lasts(probe, clock):
    release = threading.Event()
    first = probe.replica("*/10 * * * * *", lambda ctx: release.wait(30))
    second = probe.replica("*/10 * * * * *")
    clock.advance(10)
    (ticking := threading.Thread(target=first.tick)).start()
    until(lambda: probe.fired)
    step(clock, 10, second)
    assert history() == [("running", 1), ("still-running", 1)]
    release.set()
    ticking.join()
    assert history() == [("done", 1), ("still-running", 1)]
    assert Lease.objects.get().released


@both
def test_an_interval_counts_from_completion(probe, clock, runs):
    scheduler = probe.replica(10, lambda ctx: clock.advance(3), runs=runs)
    for _ in range(25):
        step(clock, 1, scheduler)
    assert probe.fired == [at("10:00:10"), at("10:00:23")]


def test_a_cluster_interval_has_one_cadence_for_staggered_replicas(probe, clock):
    replicas = []
    for second in range(35):
        if second in (0, 3, 6):
            replicas.append(probe.replica(10))
        step(clock, 1, *replicas)
    assert probe.fired == [at("10:00:10"), at("10:00:20"), at("10:00:30")]


def test_a_cluster_interval_keeps_its_cadence_over_restarts(probe, clock):
    for _ in range(7):
        scheduler = probe.replica(60)
        step(clock, 20, scheduler)
        scheduler.shutdown()
    assert probe.fired == [at("10:01"), at("10:02")]


def test_an_overdue_interval_runs_once(probe, clock):
    scheduler = probe.replica(60)
    step(clock, 86400, scheduler, scheduler)
    assert (probe.fired, history()) == ([at("10:01")], [("done", 1)])


def test_a_short_deploy_does_not_lose_the_daily_run(probe, clock):
    scheduler = probe.replica("30 10 * * *")
    step(clock, 1798, scheduler)
    scheduler.shutdown()
    clock.advance(17)
    probe.replica("30 10 * * *")
    assert probe.fired == [at("10:30")]


def test_past_the_tolerance_the_instant_is_missed(probe, clock):
    step(clock, 1861, probe.replica("30 10 * * *"))
    assert (probe.fired, probe.skips, history()) == ([], [("missed", 1)], [("missed", 1)])


def test_a_day_of_downtime_is_one_record_and_no_burst(probe, clock):
    probe.replica("* * * * *").shutdown()
    clock.advance(timedelta(days=1, seconds=5))
    probe.replica("* * * * *")
    probe.replica("* * * * *")
    assert history() == [("missed", 1439), ("done", 1)]
    assert probe.skips == [("missed", 1439)]
    assert probe.fired == [at("10:00") + timedelta(days=1)]


@both
def test_catch_up_latest(probe, clock, runs):
    step(clock, 3 * 3600 + 1800, probe.replica("@hourly", catch_up="latest", runs=runs))
    assert (probe.fired, probe.skips) == ([at("13:00")], [("missed", 2)])


@both
def test_catch_up_all_runs_each_in_order(probe, clock, runs):
    step(clock, 3 * 3600 + 1800, probe.replica("@hourly", catch_up="all", runs=runs))
    assert (probe.fired, probe.skips) == ([at("11:00"), at("12:00"), at("13:00")], [])


@pytest.mark.slow
def test_catch_up_all_keeps_the_newest_thousand(probe, clock):
    step(clock, 1005, probe.replica("* * * * * *", catch_up="all", runs=REPLICA))
    assert probe.skips == [("missed", 5)]
    assert probe.fired == [at("10:00") + timedelta(seconds=each) for each in range(6, 1006)]


def test_jitter_delays_the_start_alike_everywhere_and_not_the_instant(probe, clock):
    started = []
    scheduler = probe.replica("@hourly", lambda ctx: started.append(clock.now()), jitter=600)
    offset = Schedule.objects.get().fire_at - at("11:00")
    assert offset == timedelta(seconds=34, milliseconds=526)
    step(clock, 3600 + 34, scheduler)
    assert started == []
    step(clock, 1, scheduler)
    assert (started, probe.fired) == ([at("11:00:35")], [at("11:00")])


def test_a_changed_schedule_counts_from_the_change(probe, clock):
    old = probe.replica("30 9 * * *")
    old.shutdown()
    clock.advance(30)
    new = probe.replica("0 10,16 * * *", catch_up="all")
    assert probe.fired == []
    step(clock, 6 * 3600, new)
    assert probe.fired == [at("16:00")]


def test_another_spelling_or_option_does_not_move_the_cursor(probe, clock):
    probe.replica("30 10 * * WED").shutdown()
    clock.advance(1810)
    probe.replica(" 30  10 * * wed", tolerance=30)
    assert probe.fired == [at("10:30")]


def test_the_replica_that_started_last_holds_the_definition_while_it_lives(probe, clock):
    old, new = probe.replica("10 * * * * *"), probe.replica("20 * * * * *")
    step(clock, 10, old, new)
    step(clock, 10, old)
    assert probe.fired == []
    step(clock, 0, new)
    new.shutdown()
    step(clock, 10, old)
    step(clock, 40, old)
    assert probe.fired == [at("10:00:20"), at("10:01:10")]


def test_a_pause_is_accounted_for_and_a_resume_fires_nothing_at_once(probe, clock):
    scheduler = probe.replica("* * * * *")
    assert cursors.set_paused("task", True)
    step(clock, 60, scheduler)
    step(clock, 60, scheduler)
    clock.advance(65)
    assert cursors.set_paused("task", False)
    scheduler.tick()
    assert (probe.fired, history()) == ([], [("paused", 3)])
    step(clock, 55, scheduler)
    assert probe.fired == [at("10:04")]


def test_a_schedule_gone_from_the_code_is_inert_and_keeps_pause_and_history(probe, clock):
    scheduler = probe.replica("* * * * *")
    step(clock, 60, scheduler)
    cursors.set_paused("task", True)
    scheduler.shutdown()
    without = probe.replica("@yearly", name="other")
    step(clock, 600, without)
    assert history() == [("done", 1)]
    probe.replica("* * * * *")
    assert history() == [("done", 1), ("paused", 10)]
    assert len(probe.fired) == 1


def test_a_disabled_schedule_does_not_fire_and_counts_from_its_return(probe, clock):
    probe.replica("* * * * *").shutdown()
    disabled = probe.replica("* * * * *", enabled=False)
    step(clock, 125, disabled)
    disabled.shutdown()
    step(clock, 55, probe.replica("* * * * *"))
    assert (probe.fired, history()) == ([at("10:03")], [("done", 1)])


def test_an_alias_takes_over_cursor_pause_and_history_from_running_old_code(probe, clock):
    old = probe.replica("*/10 * * * * *")
    step(clock, 10, old)
    new = probe.replica("*/10 * * * * *", name="renamed", aliases=["task"])
    step(clock, 10, old, new)
    step(clock, 10, old, new)
    assert probe.fired == [at("10:00:10"), at("10:00:20"), at("10:00:30")]
    assert set(Run.objects.values_list("name", flat=True)) == {"renamed"}
    assert Schedule.objects.get().name == "renamed"


@pytest.mark.parametrize("row_exists", [True, False])
def test_old_code_that_starts_after_a_rename_takes_the_row_back(probe, clock, row_exists):
    if row_exists:
        probe.replica("*/10 * * * * *").shutdown()
    new = probe.replica("*/10 * * * * *", name="renamed", aliases=["task"])
    old = probe.replica("*/10 * * * * *")
    step(clock, 10, old, new)
    step(clock, 10, new, old)
    assert Schedule.objects.get().name == "task"
    old.shutdown()
    step(clock, 10, new)
    assert probe.fired == [at("10:00:10"), at("10:00:20"), at("10:00:30")]
    assert Schedule.objects.get().name == "renamed"


def test_a_pause_outlasts_a_rename_and_its_rollback(probe, clock):
    probe.replica("* * * * *").shutdown()
    cursors.set_paused("task", True)
    probe.replica("* * * * *", name="renamed", aliases=["task"]).shutdown()
    step(clock, 60, probe.replica("* * * * *"))
    assert (probe.fired, history()) == ([], [("paused", 1)])


def test_a_name_that_is_no_longer_an_alias_is_free_for_another_schedule(probe, clock):
    probe.replica("* * * * *", name="renamed", aliases=["task"]).shutdown()
    replicas = probe.replica("* * * * *", name="renamed"), probe.replica("* * * * *")
    step(clock, 60, *replicas)
    replicas[0].shutdown()
    step(clock, 60, replicas[1])
    assert sorted(Run.objects.values_list("name", flat=True)) == ["renamed", "task", "task"]


def test_an_instant_that_waits_out_its_jitter_is_recorded_if_the_schedule_changes(probe, clock):
    old = probe.replica("1 10 * * *", jitter=1800)
    step(clock, 61, old)
    old.shutdown()
    step(clock, 1800, probe.replica("1 10,22 * * *", jitter=1800))
    assert (probe.fired, history()) == ([], [("missed", 1)])


@pytest.mark.parametrize("change", [{"name": "task", "aliases": ["nightly"]}, {"jitter": 0}])
@pytest.mark.parametrize(("down", "outcome"), [(0, "done"), (120, "missed")])
def test_a_shorter_offset_does_not_cost_the_instant_that_waits(probe, clock, change, down, outcome):
    declared = {"name": "nightly", "jitter": 1800}
    old = probe.replica("1 10 * * *", **declared)
    step(clock, (Schedule.objects.get().fire_at - clock.now()).total_seconds() - 10, old)
    old.shutdown(), clock.advance(down)
    step(clock, 20, probe.replica("1 10 * * *", **{**declared, **change}))
    assert history() == [(outcome, 1)]


def test_after_an_outage_a_dead_replicas_run_does_not_cost_the_catching_up(probe, clock):
    survivor = probe.replica("* * * * *", catch_up="all")
    clock.advance(60)
    run = scenes.run("task", "running", replica="dead", started_at=clock.now(), finished_at=None)
    Schedule.objects.update(last_run_id=run.id, next_at=at("10:02"), fire_at=at("10:02"))
    # A replica that finds its row lost takes nobody for dead until a lease has passed.
    Replica.objects.all().delete()
    step(clock, 150, survivor)
    step(clock, 30, survivor)
    assert probe.fired == []
    step(clock, 31, survivor)
    assert probe.fired == [at("10:02"), at("10:03"), at("10:04")]


def test_run_now_leaves_the_cursor(probe, clock):
    scheduler = probe.replica("@hourly")
    assert cursors.request_run("task")
    step(clock, 1, scheduler, scheduler)
    step(clock, 3599, scheduler)
    assert probe.fired == [at("10:00:01"), at("11:00")]
    assert [run.manual for run in Run.objects.order_by("scheduled_for")] == [True, False]


def test_a_lease_held_by_a_stranger_delays_the_instant_until_it_is_free(probe, clock):
    scheduler = probe.replica("5 * * * *")
    DatabaseLeaseStore().acquire("task", "stranger", timedelta(seconds=320))
    step(clock, 300, scheduler, scheduler)
    assert (probe.fired, probe.skips) == ([], [("lease-not-held", 1)])
    step(clock, 20, scheduler)
    assert probe.fired == [at("10:05")]


@both
def test_an_error_is_reported_once_and_not_retried(probe, clock, runs):
    scheduler = probe.replica("@hourly", lambda ctx: 1 / 0, runs=runs)
    step(clock, 3600, scheduler, scheduler)
    assert [type(each) for each in probe.errors] == [ZeroDivisionError]
    if runs == CLUSTER:
        assert history() == [("failed", 1)] and "ZeroDivisionError" in Run.objects.get().error


def test_a_timeout_is_recorded_at_once_and_the_run_stays_active(probe, clock):
    release, reasons = threading.Event(), []

    def deaf(ctx):
        release.wait(30)
        reasons.append(ctx.signal.reason)
        raise RuntimeError("reported no more")

    scheduler = probe.replica("*/10 * * * * *", deaf, timeout=5)
    scheduler.start()
    clock.advance(10)
    until(lambda: probe.fired)
    clock.advance(5)
    until(lambda: history() == [("timed-out", 1)])
    clock.advance(5)
    until(lambda: history() == [("timed-out", 1), ("still-running", 1)])
    release.set()
    until(lambda: not Run.objects.filter(finished_at=None))
    assert reasons == ["timeout"] and [type(each) for each in probe.errors] == [TimeoutError]


def test_an_async_handler_is_cancelled_at_its_timeout(running, clock):
    seen = []

    @cron("* * * * *", runs=REPLICA, timeout=5)
    async def task(ctx):
        try:
            clock.advance(5)
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            seen.append(ctx.signal.reason)
            raise

    step(clock, 60, running(Scheduler([task], on_error=lambda *args: seen.append(type(args[2])))))
    assert set(seen) == {"timeout", TimeoutError} and len(seen) == 2


def test_an_observer_that_raises_hides_nothing(running, clock, caplog):
    heard = []

    def receiver(name, error, **kwargs):
        heard.append((name, type(error)))
        raise RuntimeError("a receiver")

    signals.task_failed.connect(receiver)
    task = cron("* * * * *", runs=REPLICA, name="task")(lambda: 1 / 0)
    scheduler = running(Scheduler([task], on_error=lambda *args: [][0]))
    step(clock, 60, scheduler)
    step(clock, 60, scheduler)
    assert heard == [("task", ZeroDivisionError)] * 2
    assert "IndexError" in caplog.text and "ZeroDivisionError" in caplog.text


def test_skips_default_to_a_log_line_and_a_signal(running, clock, caplog):
    heard = []

    def receiver(skipped, **kwargs):
        heard.append((skipped.name, skipped.scheduled_for, skipped.reason, skipped.count))

    signals.task_skipped.connect(receiver)
    step(clock, 7300, running(Scheduler([cron("@hourly", runs=REPLICA, name="t")(lambda: None)])))
    assert heard == [("t", at("11:00"), "missed", 2)]
    assert "Schedule t skipped 2026-01-14T11:00:00+00:00 and 1 more: missed" in caplog.text


def test_history_keeps_the_newest_successes_and_every_recent_failure(probe, clock, monkeypatch):
    monkeypatch.setattr(pruning, "SUCCESSES_KEPT", 3)
    scheduler = probe.replica("* * * * *", lambda ctx: 1 / (ctx.scheduled_for.minute - 1))
    for _ in range(8):
        step(clock, 60, scheduler)
    list(pruning.prune())
    assert [run.scheduled_for.minute for run in Run.objects.order_by("pk")] == [1, 6, 7, 8]
    clock.advance(timedelta(days=30))
    list(pruning.prune())
    assert history() == []


@pytest.mark.django_db
def test_tick_works_inside_a_test_transaction(clock):
    fired = []
    task = cron("* * * * *", runs=CLUSTER)(lambda: fired.append(Run.objects.get().outcome))
    scheduler = Scheduler([task], leases=DatabaseLeaseStore())
    step(clock, 60, scheduler)
    scheduler.shutdown()
    assert (fired, history()) == (["running"], [("done", 1)])
