"""What an operator does to a schedule leaves its calendar true."""

from dataclasses import replace
from datetime import timedelta

import pytest

from django_zmsched import DatabaseLeaseStore, Scheduler, Worker, cron, interval, job
from django_zmsched.models import Run, Schedule
from django_zmsched.reports import runs
from django_zmsched.reports.replicas import Cluster
from django_zmsched.reports.schedules import Summary
from django_zmsched.store.schedules import cursors, definitions
from django_zmsched.testing import drain
from tests.app.tasks import record

CLUSTER = {"runs": "once-per-cluster"}


@pytest.fixture(params=["plain", "durable"])
def declare(request, running, clock):
    """Starts a scheduler with one schedule. Returns a function that lets it do all that is due."""

    def start(trigger, **options):
        handler = lambda: None  # noqa: E731
        target = job(name="bill")(handler) if request.param == "durable" else handler
        decorate = cron if isinstance(trigger, str) else interval
        task = decorate(trigger, name="bill", **CLUSTER, **options)(target)
        scheduler = running(Scheduler([task], leases=DatabaseLeaseStore()))

        def catch_up(turns=1):
            for _ in range(turns):
                scheduler.tick(), Worker([task]).run_once(), clock.advance(0.2)

        scheduler.tick()
        return catch_up

    return start


def history():
    ran = {"done": "ran", "enqueued": "ran"}
    return [
        (f"{run.scheduled_for:%M:%S}", ran.get(run.outcome, run.outcome), run.count)
        for run in Run.objects.order_by("scheduled_for")
    ]


def why(**which):
    return runs.Story(runs.history().get(**which)).why


def summary():
    return Summary(Schedule.objects.get(), Cluster.read())


@pytest.mark.parametrize(
    ("catch_up", "outage"),
    [
        ("all", [("01:00", "ran", 1), ("02:00", "ran", 1), ("03:00", "ran", 1)]),
        ("latest", [("01:00", "missed", 2), ("03:00", "ran", 1)]),
        ("none", [("01:00", "missed", 2), ("03:00", "missed", 1)]),
    ],
)
def test_a_pause_takes_in_only_its_own_instants(declare, clock, catch_up, outage):
    work = declare("* * * * *", catch_up=catch_up)
    clock.advance(190), cursors.set_paused("bill", True)
    clock.advance(60), work()
    assert ("03:00", "ran", 1) not in history()
    clock.advance(60), cursors.set_paused("bill", False), work(5)
    assert history() == [*outage, ("04:00", "paused", 2)]
    clock.advance(50), work()
    assert history()[-1] == ("06:00", "ran", 1) and Schedule.objects.get().owed is None


def test_two_pauses_in_one_outage_lose_nothing_between_them(declare, clock):
    work = declare("* * * * *", catch_up="all")
    for paused in (True, False, True, False):
        clock.advance(61), cursors.set_paused("bill", paused)
    assert "2 instants from before a pause" in summary().explanation
    work(4)
    assert [outcome for _, outcome, _ in history()] == ["ran", "paused", "ran", "paused"]


def test_a_brief_pause_does_not_drop_an_instant_within_its_tolerance(declare, clock):
    work = declare("0 * * * *")
    clock.advance(3614), cursors.set_paused("bill", True), cursors.set_paused("bill", False), work()
    assert history() == [("00:00", "ran", 1)]


@pytest.mark.parametrize("catch_up", ["all", "none"])
def test_a_new_zone_keeps_what_is_owed_or_says_why_not(db, clock, catch_up):
    options = {"cron": "* * * * *", "catch_up": catch_up, "payload": {"key": "a"}}
    record.schedule("x", **options), clock.advance(134)
    record.schedule("x", time_zone="Asia/Tokyo", **options)
    scheduler = Scheduler([record], leases=DatabaseLeaseStore())
    for _ in range(4):
        scheduler.tick(), drain(), clock.advance(0.2)
    if catch_up == "all":
        assert history() == [("01:00", "ran", 1), ("02:00", "ran", 1)]
    else:
        assert why().endswith("It had not started when the schedule was changed or deleted.")


def test_run_now_leaves_an_intervals_next_instant_where_the_page_shows_it(declare, clock):
    work = declare(600)
    clock.advance(600), work()
    shown = summary()._cursor
    clock.advance(500), cursors.request_run("bill"), work()
    assert summary()._cursor == shown
    clock.advance(shown - clock.now()), work()
    assert list(Run.objects.order_by("pk").values_list("manual", flat=True)) == [False, True, False]
    assert Run.objects.latest("pk").scheduled_for == shown


def test_a_late_run_says_so(declare, clock):
    work = declare(60)
    clock.advance(180), work()
    assert why().startswith("It fired 2 min after its instant.")


def test_an_instant_within_its_tolerance_is_not_blamed_on_that(declare, clock):
    work = declare("*/10 * * * * *")
    clock.advance(timedelta(seconds=24)), work()
    assert "fired nothing from" in why(outcome="missed")


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ({"cron": "* * * * *", "catch_up": "all", "overlap": "skip"}, ["ran", "still-running"]),
        ({"every": 60}, ["ran"]),
    ],
    ids=str,
)
def test_a_pause_owes_nothing_that_a_long_run_had_ruled_out(db, clock, when, expected):
    row = record.schedule("x", payload={"key": "a"}, **when)
    scheduler = Scheduler([record], leases=DatabaseLeaseStore())
    clock.advance(60), scheduler.tick(), clock.advance(190), drain(), clock.advance(10)
    cursors.set_paused(row.name, True), cursors.set_paused(row.name, False), scheduler.tick()
    assert [outcome for _, outcome, _ in history()] == expected


def test_disabling_a_schedule_accounts_for_what_it_owed(declare, clock):
    declare("* * * * *", catch_up="all")
    clock.advance(130), cursors.set_paused("bill", True)
    row = Schedule.objects.get()
    definitions._redefine(row, replace(row.definition, enabled=False), "f", clock.now())
    assert history() == [("01:00", "missed", 1), ("02:00", "missed", 1)] and row.owed is None


def test_an_interval_that_waits_for_a_manual_run_says_so_and_then_fires(db, clock):
    row = record.schedule("x", every=60, payload={"key": "a"})
    scheduler = Scheduler([record], leases=DatabaseLeaseStore())
    cursors.request_run(row.name), scheduler.tick(), clock.advance(200), scheduler.tick()
    assert (summary().state, Run.objects.count()) == ("active", 1)
    assert summary().explanation == "Its next run waits for the one in progress."
    drain(), clock.advance(1), scheduler.tick()
    assert history() == [("00:00", "ran", 1), ("01:00", "ran", 1)]
