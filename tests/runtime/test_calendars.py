"""Rules, bounds and overlap in the scheduler. `tests/model/calendars` mixes them at random."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync

from django_zmsched import (
    DatabaseLeaseStore,
    InvalidOption,
    InvalidSchedule,
    Scheduler,
    Worker,
    cron,
    interval,
    job,
    rrule,
)
from django_zmsched.declare import definition
from django_zmsched.declare.registry import Registry
from django_zmsched.models import Job, Run, Schedule
from django_zmsched.reports.replicas import Cluster
from django_zmsched.reports.schedules import Summary
from django_zmsched.runtime.scheduler import firing
from django_zmsched.store import db as store
from django_zmsched.store import pruning
from django_zmsched.store.schedules import cursors
from django_zmsched.testing import FakeClock, drain, enqueued
from django_zmsched.triggers import timing
from django_zmsched.triggers.recurrence import Recurrence
from tests.app.tasks import record
from tests.runtime.test_clock_steps import set_back
from tests.runtime.test_scheduler import CLUSTER, at, both, step

BERLIN, DAY = ZoneInfo("Europe/Berlin"), 86_400
MINUTELY = {"rrule": "FREQ=MINUTELY", "starts_at": at("09:00")}
calendars = pytest.mark.parametrize("when", [{"cron": "* * * * *"}, MINUTELY], ids=["cron", "rule"])


@pytest.fixture
def start(db, clock):
    def make(*tasks):
        scheduler = Scheduler(tasks or [record], leases=DatabaseLeaseStore())
        scheduler.tick()
        return scheduler

    return make


def save(name="c1", **options):
    return record.schedule(name, payload={"key": name}, **options)


def fired(form="%M"):
    runs = Run.objects.filter(outcome="enqueued", manual=False).order_by("id")
    return [f"{each.scheduled_for:{form}}" for each in runs]


def skipped():
    runs = Run.objects.exclude(outcome="enqueued").order_by("scheduled_for")
    return [(f"{each.scheduled_for:%M}", each.outcome, each.count) for each in runs]


def work(clock, scheduler, times, seconds=1):
    for _ in range(times):
        drain(), step(clock, seconds, scheduler)


def summary():
    return Summary(Schedule.objects.get(), Cluster.read())


@pytest.mark.parametrize("overlap", [None, "allow"])
def test_no_invoice_is_dropped_while_the_last_waits_for_a_card(start, clock, overlap):
    billed = []

    @job(name="invoice")
    def invoice(ctx):
        ctx.step("bill", lambda: billed.append(f"{ctx.scheduled_for:%b %d %H:%M}"))
        ctx.sleep("card", timedelta(days=42))

    invoice.schedule(
        "c1",
        rrule="FREQ=MONTHLY;BYMONTHDAY=28,29,30;BYSETPOS=-1",
        time_zone=BERLIN,
        starts_at=datetime(2026, 1, 1, 9, tzinfo=BERLIN),
        ends_at=date(2026, 4, 30),
        catch_up="all",
        overlap=overlap,
    )
    scheduler, most = start(invoice), 0
    for _ in range(25):
        work(clock, scheduler, 1, 7 * DAY)
        most = max(most, Job.objects.filter(finished_at=None).count())
    assert billed == ["Jan 30 09:00", "Feb 28 09:00", "Mar 30 09:00", "Apr 30 09:00"]
    assert (most, skipped(), Schedule.objects.get().ended) == (2 if overlap else 1, [], True)


@both
@pytest.mark.parametrize(
    ("declare", "when"), [(cron, "* * * * *"), (interval, 60), (rrule, "FREQ=MINUTELY")]
)
@pytest.mark.parametrize(("first", "minutes"), [("10:02", [2, 3, 4]), ("09:00", [1, 2, 3, 4])])
def test_bounds_are_inclusive_and_the_past_is_not_owed(
    running, clock, runs, declare, when, first, minutes
):
    seen = []
    options = {"runs": runs, "starts_at": at(first), "ends_at": at("10:04")}
    task = declare(when, **options)(lambda ctx: seen.append(ctx.scheduled_for.minute))
    (scheduler := running(Scheduler([task], leases=DatabaseLeaseStore()))).tick()
    for _ in range(6):
        step(clock, 60, scheduler)
    assert seen == minutes
    assert all(row.ended for row in Schedule.objects.all())


def test_a_start_at_this_very_moment_fires(start, clock):
    async_to_sync(record.aschedule)(
        "c1", rrule="FREQ=DAILY", starts_at=clock.now(), payload={"key": "a"}
    )
    start()
    assert fired("%d %H:%M") == ["14 10:00"]


def test_a_stored_start_that_the_clocks_skip_keeps_its_wall_time(start, clock):
    first = datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN)
    save(rrule="FREQ=DAILY;COUNT=2", starts_at=first, time_zone=BERLIN)
    assert [f"{each:%H:%M}" for each in summary().upcoming] == ["03:30", "02:30"]


def test_count_is_not_counted_again_to_fire(start, clock, monkeypatch):
    save(rrule="FREQ=MINUTELY;COUNT=63", starts_at=at("09:00"))
    definition._rule.cache_clear(), monkeypatch.delattr(Recurrence, "_count")
    work(clock, start(), 4, 60)
    assert (fired(), summary().state) == (["01", "02"], "ended")


@calendars
def test_an_ended_schedule_runs_by_hand_and_is_revived_without_the_gap(start, clock, when):
    row, scheduler = save(**when, ends_at=at("10:01"), catch_up="all"), start()
    work(clock, scheduler, 3, 60)
    assert (summary().state, summary().upcoming, summary().next_at) == ("ended", [], None)
    assert cursors.request_run(row.name)
    work(clock, scheduler, 1)
    assert (len(enqueued()), summary().state) == (2, "ended")
    save(**when, ends_at=at("10:04"), catch_up="all")
    work(clock, scheduler, 3, 59)
    assert (fired(), skipped()) == (["01", "04"], [])


@pytest.mark.parametrize("when", [{"cron": "* * * * *"}, MINUTELY, {"every": 60}], ids=str)
@pytest.mark.parametrize("end", ["10:01:05", "11:00", "12:00"])
def test_saving_again_or_moving_the_end_keeps_the_instant_that_is_due(start, clock, when, end):
    save(**when, ends_at=at("11:00"))
    scheduler = start()
    clock.advance(70)
    for _ in range(2):
        save(**when, ends_at=at(end)), work(clock, scheduler, 1)
    assert (fired("%M:%S"), skipped()) == (["01:00"], [])


def test_an_end_in_the_past_takes_later_instants_out_of_the_line(start, clock):
    save(**MINUTELY, overlap="wait")
    scheduler = start()
    step(clock, 60, scheduler), step(clock, 180, scheduler)
    assert "3 instants wait" in summary().explanation
    save(**MINUTELY, overlap="wait", ends_at=at("10:02"))
    work(clock, scheduler, 3)
    assert (fired(), skipped()) == (["01", "02"], [("03", "missed", 1), ("04", "missed", 1)])


def test_the_line_survives_a_new_rule_a_pause_and_pruning(start, clock, settings):
    settings.ZMSCHED = {"RETENTION": {"finished": 1}}
    row, scheduler = save(**MINUTELY, overlap="wait"), start()
    step(clock, 60, scheduler), step(clock, 60, scheduler), clock.advance(61)
    save(rrule="FREQ=HOURLY", starts_at=at("09:30"), overlap="wait")
    cursors.set_paused(row.name, True), work(clock, scheduler, 2, 300)
    list(pruning.prune())
    assert (fired(), enqueued()) == (["01"], [])
    cursors.set_paused(row.name, False), work(clock, scheduler, 3)
    assert (fired(), skipped()) == (["01", "02", "03"], [])


def test_what_overflows_the_line_is_on_record(start, clock, monkeypatch):
    monkeypatch.setattr(timing, "MAX_CATCH_UP", 2)
    save(**MINUTELY, overlap="wait")
    scheduler = start()
    step(clock, 60, scheduler), step(clock, 60, scheduler), step(clock, 240, scheduler)
    work(clock, scheduler, 3)
    assert (fired(), skipped()) == (["01", "05", "06"], [("02", "missed", 1), ("03", "missed", 2)])


@pytest.mark.parametrize("is_finished", [True, False])
def test_in_an_outage_instants_wait_only_for_an_unfinished_job(start, clock, is_finished):
    save(**MINUTELY, overlap="wait", tolerance=5)
    step(clock, 60, first := start())
    if is_finished:
        drain()
    first.shutdown(), clock.advance(130)
    work(clock, start(), 3)
    expected = (["01"], [("02", "missed", 2)]) if is_finished else (["01", "02", "03"], [])
    assert (fired(), skipped()) == expected


def test_a_line_from_a_clock_that_was_ahead_fires_at_its_true_times(start, clock):
    save(**MINUTELY, overlap="wait")
    scheduler = start()
    step(clock, 60, scheduler), step(clock, 1800, scheduler)
    set_back(clock, 1800), scheduler.shutdown(), drain()
    work(clock, scheduler := start(), 3)
    assert fired() == ["01"]
    work(clock, scheduler, 2, 60)
    assert fired() == ["01", "02", "03"]


def test_a_rule_that_a_clock_jump_has_ended_still_fires_what_was_skipped(start, clock):
    save(rrule="FREQ=MINUTELY;INTERVAL=10;COUNT=2", starts_at=at("10:10"))
    step(clock, 3600, scheduler := start())
    set_back(clock, 3600), scheduler.shutdown()
    work(clock, start(), 4, 600)
    assert (fired(), skipped()) == (["10", "20"], [])


@pytest.mark.parametrize(("age", "pause"), [(60, 1), (600, 6), (40 * DAY, 30)])
def test_a_long_wait_is_looked_at_less_often(start, clock, monkeypatch, age, pause):
    save(**MINUTELY, overlap="wait", ends_at=at("10:02"))
    step(clock, 60, scheduler := start())
    monkeypatch.setattr(firing, "_has_real_clock", lambda: True)
    step(clock, age, scheduler)
    assert Schedule.objects.get().fire_at == store.now() + timedelta(seconds=pause)


def test_that_pause_makes_no_instant_late(start, clock, monkeypatch):
    monkeypatch.setattr(firing, "_has_real_clock", lambda: True)
    save(cron="* * * * *", tolerance=5, overlap="wait")
    step(clock, 60, scheduler := start()), step(clock, 3655, scheduler), drain()
    for _ in range(31):
        step(clock, 1, scheduler)
    assert skipped() == [] and at("11:02") in Schedule.objects.get().owed_instants


@pytest.mark.parametrize("change", [{"ends_at": at("20:00")}, {"time_zone": BERLIN}])
def test_a_waiting_instant_fires_once_if_a_save_reads_an_earlier_time(start, clock, change):
    hourly = {"cron": "0 * * * *", "overlap": "wait", "ends_at": at("12:00")}
    save(**hourly)
    step(clock, 3600, scheduler := start()), step(clock, 3600, scheduler)
    with FakeClock(at("11:59:59")):
        assert save(**hourly | change).next_at > at("12:00")
    work(clock, scheduler, 4)
    assert fired("%H") == ["11", "12"]


def test_an_instant_behind_one_that_was_owed_is_still_too_late(start, clock):
    name, scheduler = save(cron="0 * * * *").name, start()
    clock.advance(3605)
    cursors.set_paused(name, True), cursors.set_paused(name, False)
    step(clock, 5400, scheduler), step(clock, 1, scheduler)
    assert (fired(), [outcome for _, outcome, _ in skipped()]) == ([], ["missed", "missed"])


def test_allowing_overlap_runs_the_instants_that_wait(start, clock):
    save(cron="0 * * * *", overlap="wait")
    step(clock, 3600, scheduler := start()), step(clock, 3 * 3600 + 600, scheduler)
    save(cron="0 * * * *", overlap="allow")
    for _ in range(4):
        step(clock, 1, scheduler)
    assert (fired("%H"), skipped()) == (["11", "12", "13", "14"], [])


def test_an_interval_that_has_run_begins_anew_at_a_later_start(start, clock):
    save(every=7 * DAY, starts_at=at("11:00"))
    work(clock, scheduler := start(), 1, 3600), drain()
    save(every=7 * DAY, starts_at=at("12:00"))
    step(clock, 3600, scheduler)
    assert fired("%d %H") == ["14 11", "14 12"]


def test_an_interval_keeps_its_cadence_while_its_end_is_put_off_again_and_again(start, clock):
    scheduler = start()
    for _ in range(16):
        save(every=7 * DAY, starts_at=at("11:00"), ends_at=clock.now() + timedelta(days=3))
        step(clock, 3600, scheduler), drain(), step(clock, DAY - 3600, scheduler)
    assert fired("%d %H") == ["14 11", "21 11", "28 11"]


@pytest.mark.parametrize(
    ("rule", "second"),
    [("MONTHLY", "11-25 02:30"), ("DAILY", "10-26 02:30"), ("HOURLY", "10-25 03:30")],
)
def test_a_start_in_the_second_pass_of_a_repeated_hour_fires(start, clock, rule, second):
    first = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN)
    save(rrule=f"FREQ={rule};COUNT=2", starts_at=first, time_zone=BERLIN)
    found = [f"{each:%m-%d %H:%M%z}" for each in summary().upcoming]
    assert found == ["10-25 02:30+0100", f"{second}+0100"]


def test_a_start_that_is_on_another_day_in_utc_needs_its_zone(start):
    first = datetime(2026, 3, 1, tzinfo=BERLIN)
    with pytest.raises(InvalidSchedule, match="on another day in UTC"):
        save(rrule="FREQ=MONTHLY", starts_at=first)
    assert save(rrule="FREQ=MONTHLY", starts_at=first, time_zone="UTC").next_at == first
    assert save(rrule="FREQ=DAILY", starts_at=first).next_at == first


def test_allowed_overlap_catches_up_at_once_with_jitter_and_expiry(start, clock):
    save(**MINUTELY, overlap="allow", catch_up="all", jitter=20, expires=100, ends_at=at("10:03"))
    step(clock, 210, start())
    drain()
    assert [each.state for each in enqueued()] == ["cancelled", "done", "done"]


def test_queue_and_priority_beat_the_jobs_and_the_routes(start, clock, settings):
    task = job(name="bill", queue="slow", priority=5)(lambda: None)
    settings.ZMSCHED = {"ROUTES": {"record": "routed"}}
    task.schedule("own", **MINUTELY, queue="billing", priority=0)
    task.schedule("plain", **MINUTELY)
    save(**MINUTELY, queue="direct")  # The replica does not have this job.
    step(clock, 60, start(task))
    found = sorted((each.queue, each.priority) for each in enqueued())
    assert found == [("billing", 0), ("direct", 0), ("slow", 5)]


def test_a_renamed_job_keeps_its_rule_and_its_line(start, clock):
    old, new = job(name="old")(lambda: None), job(name="new", aliases=["old"])(lambda: None)
    old.schedule("c1", **MINUTELY, overlap="wait")
    step(clock, 60, scheduler := start(new)), step(clock, 60, scheduler)
    new.schedule("c1", **MINUTELY, overlap="wait")
    Worker([new]).run_once(), step(clock, 1, scheduler)
    assert (fired(), Schedule.objects.get().name) == (["01", "02"], "new:c1")
    assert new.unschedule("c1")


@pytest.mark.parametrize(
    "damage",
    [
        {"rrule": "FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30"},
        {"rrule": "<b>"},
        {"rrule": None},
        {"starts_at": None},
        {"dtstart": "0001-01-01"},
        {"dtstart": "soon"},
        {"overlap": "maybe"},
    ],
    ids=str,
)
def test_a_damaged_row_breaks_only_itself_until_it_is_saved(start, clock, damage):
    bad, _good = save("bad", **MINUTELY), save("good", **MINUTELY)
    Schedule.objects.filter(pk=bad.pk).update(**damage)
    step(clock, 60, scheduler := start())
    bad.refresh_from_db()
    assert (len(enqueued()), Summary(bad, Cluster.read()).state) == (1, "broken")
    save("bad", **MINUTELY), work(clock, scheduler, 1, 60)
    assert len(enqueued()) == 3


def test_an_end_that_a_rollback_has_left_in_the_row_is_taken_out(start, clock):
    task = cron("* * * * *", runs=CLUSTER)(job(lambda: None))
    start(task).shutdown()
    Schedule.objects.update(ends_at=at("09:00"))
    step(clock, 60, start(task))
    assert fired() == ["01"]


def test_a_large_step_is_refused_unless_the_row_has_it(start, clock):
    with pytest.raises(InvalidSchedule, match="FREQ=MINUTELY;INTERVAL=90"):
        save(cron="*/90 * * * *")
    Schedule.objects.filter(pk=save(cron="@hourly").pk).update(cron="*/90 * * * *")
    save(cron=" */90 * * * *", tolerance=5), work(clock, start(), 2, 3600)
    assert fired("%H:%M") == ["11:00", "12:00"]
    with pytest.raises(InvalidSchedule, match="larger than the field"):
        save(cron="*/91 * * * *")


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"rrule": "FREQ=DAILY"}, InvalidSchedule, "needs starts_at"),
        ({**MINUTELY, "cron": "@daily"}, InvalidSchedule, "either cron, every or rrule"),
        ({**MINUTELY, "ends_at": date(2026, 1, 13)}, InvalidSchedule, "before starts_at"),
        ({**MINUTELY, "ends_at": at("11:00").replace(tzinfo=None)}, InvalidOption, "no time zone"),
        ({**MINUTELY, "overlap": "queue"}, InvalidOption, "'skip' or 'wait' or 'allow'"),
        ({**MINUTELY, "rrule": "FREQ=DAILY;UNTIL=20200101"}, InvalidSchedule, "never fires"),
    ],
)
def test_a_bad_calendar_is_refused_and_the_stored_one_stays(start, options, error, said):
    before = save(cron="@hourly").definition
    with pytest.raises(error, match=said):
        save(**options)
    assert Schedule.objects.get().definition == before


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        (cron("*/90 * * * *", runs=CLUSTER), "an interval of 90 minutes"),
        (cron("@daily", runs=CLUSTER, overlap="wait"), "put it over @job"),
        (cron("@daily", runs=CLUSTER, priority=0), "put it over @job"),
        (cron("@daily", runs=CLUSTER, **MINUTELY), "rrule is no option"),
        (rrule("FREQ=DAILY", runs=CLUSTER), "needs starts_at"),
        (rrule("FREQ=DAILY", runs=CLUSTER, starts_at="today"), "an aware datetime or a date"),
    ],
)
def test_a_bad_declaration_is_one_problem(declared, said):
    [problem] = Registry([declared(lambda: None)]).problems
    assert said in problem
