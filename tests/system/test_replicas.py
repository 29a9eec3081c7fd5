"""`runscheduler` as real processes, with real signals."""

import gc
import io
import signal
from collections import Counter

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from django_zmsched import enqueue_many
from django_zmsched.models import Job, Lease, Replica, Run
from tests.app import tasks
from tests.app.models import Effect
from tests.support.databases import from_url
from tests.support.scenes import wait_for_a_beat
from tests.support.threads import in_thread
from tests.support.waiting import until

TICKING = {"MODULES": ["tasks", "ticking"]}
LAGGING = """
import time, django; django.setup()
from django_zmsched.store.schedules import cursors as schedules
due = schedules.due
schedules.due = lambda *args: (due(*args), time.sleep(0.3))[0]
"""
SKEWED = """
import datetime, time, django.utils.timezone as timezone
from django_zmsched.clock import SystemClock
real, real_ns = time.time, time.time_ns
time.time, time.time_ns = lambda: real() + {0}, lambda: real_ns() + {0} * 10**9
now = lambda *_: datetime.datetime.fromtimestamp(time.time(), datetime.UTC)
timezone.now = SystemClock.now = now
"""


def ticks():
    return Effect.objects.filter(key__startswith="tick")


def more_ticks(count):
    target = ticks().count() + count
    until(lambda: ticks().count() >= target, timeout=60)


def assert_each_started_once():
    assert set(Counter(ticks().values_list("key", flat=True)).values()) == {1}


def assert_every_instant_is_accounted_for():
    runs = list(Run.objects.order_by("scheduled_for"))
    instants = [int(r.scheduled_for.timestamp()) + n for r in runs for n in range(r.count)]
    assert instants == list(range(instants[0], instants[-1] + 1))
    assert sum(run.outcome == "done" for run in runs) == ticks().count()


def marks(folder, word):
    return (folder / word).read_text().split() if (folder / word).exists() else []


def test_each_instant_starts_once_while_three_replicas_come_and_go(fleet):
    replicas = [fleet.start(zmsched=TICKING) for _ in range(3)]
    for turn, number in enumerate([signal.SIGTERM, signal.SIGINT, signal.SIGTERM]):
        for each in replicas:
            each.says("local ran")
        more_ticks(1)
        replicas[turn].signal(number)
        assert replicas[turn].wait() == 0
        replicas[turn] = fleet.start(zmsched=TICKING)
    for each in replicas:
        each.says("local ran")
    assert [each.stop() for each in replicas] == [0, 0, 0]
    assert_each_started_once()
    assert_every_instant_is_accounted_for()
    assert Lease.objects.get().released and not Replica.objects.exists()


@pytest.mark.slow
def test_a_lagging_replica_starts_nothing_twice_though_history_is_pruned(fleet):
    replicas = [fleet.start(zmsched=TICKING, prelude=each) for each in ("", "", LAGGING)]
    until(lambda: Replica.objects.count() == 3)
    target = ticks().count() + 5
    until(lambda: Run.objects.exclude(finished_at=None).delete() and ticks().count() >= target)
    assert [each.stop() for each in replicas] == [0, 0, 0]
    assert_each_started_once()


@pytest.mark.parametrize("skew", [180, -180])
@pytest.mark.slow
def test_a_host_that_is_minutes_off_changes_nothing(fleet, tmp_path, skew):
    held = tasks.gated.enqueue(str(tmp_path))
    fleet.start(zmsched={"LEASE": 20})
    until(lambda: marks(tmp_path, "started"))
    later = tasks.record.using(delay=150).enqueue("later")
    skewed = fleet.start(zmsched=TICKING, prelude=SKEWED.format(skew), env={"TZ": "Asia/Tokyo"})
    more_ticks(3)
    assert skewed.stop() == 0
    assert all(0 <= float(late) < 30 for late in ticks().values_list("detail", flat=True))
    assert_each_started_once()
    assert_every_instant_is_accounted_for()
    assert (len(marks(tmp_path, "started")), Job.objects.get(pk=held.pk).history) == (1, [])
    assert Job.objects.get(pk=later.pk).state == "pending"


@pytest.mark.only("sqlite")
def test_default_sqlite_is_never_locked_for_two_replicas_and_a_web_process(fleet):
    replicas = [fleet.start(zmsched=TICKING) for _ in range(2)]
    enqueue_many(tasks.record_atomic.prepare("bulk") for _ in range(300))
    until(lambda: Effect.objects.filter(key="bulk").exists())

    def web():
        for number in range(30):
            with transaction.atomic():
                tasks.record.using(dedupe_key=str(number)).enqueue("web")
                tasks.note("request")
            tasks.note("request")

    in_thread(web).result(90)
    until(lambda: not Job.objects.exclude(state="done").exists(), timeout=90)
    assert [each.stop() for each in replicas] == [0, 0]
    assert set(Job.objects.values_list("attempts", flat=True)) == {1}
    assert not any("locked" in each.output for each in replicas)


@pytest.mark.once
@pytest.mark.slow
def test_on_an_empty_database_check_and_migrate_work_and_runscheduler_says_to_migrate(
    fleet, tmp_path
):
    empty = {"database": from_url(f"sqlite://{tmp_path}/empty.sqlite3"), "zmsched": TICKING}
    assert fleet.manage("check", **empty).wait() == 0
    refused = fleet.start(**empty)
    assert refused.wait() == 1
    assert (
        refused.output == "CommandError: django_zmsched is not migrated. Run: manage.py migrate\n"
    )
    assert fleet.manage("migrate", **empty).wait() == 0
    assert fleet.start("--burst", **empty).wait() == 0


@pytest.mark.once
def test_importing_and_setting_up_makes_no_query_and_no_thread(fleet):
    prelude = """
import threading, django_zmsched, django
from django_zmsched import cron, job
django.setup()
from django.db import connection
from django_zmsched.declare import registry
[getattr(django_zmsched, name) for name in django_zmsched.__all__], registry.discover()
assert connection.connection is None and threading.active_count() == 1
"""
    assert fleet.manage("check", prelude=prelude, zmsched=TICKING).wait() == 0


def test_burst_runs_what_is_due_and_says_what_it_serves(fleet):
    enqueue_many(tasks.record.using(queue=queue).prepare(queue) for queue in "aabc")
    tasks.record.using(queue="a", delay=3600).enqueue("later")
    process = fleet.start(
        "--burst", "--queues", " a,", "--queues=b", "--concurrency=3", zmsched=TICKING
    )
    assert process.wait() == 0
    of_jobs = Effect.objects.exclude(key__startswith="tick")
    assert sorted(of_jobs.values_list("key", flat=True)) == ["a", "a", "b"]
    assert "tick   * * * * * * (UTC), once-per-cluster, next 20" in process.output
    assert "record.atomic" in process.output and "Queues: a, b; 3 jobs at a" in process.output


@pytest.mark.django_db
def test_burst_inside_a_test_and_the_flags_that_leave_a_half_out():
    sent = tasks.record.enqueue("a")
    call_command("runscheduler", "--burst", "--no-jobs", stdout=(said := io.StringIO()))
    assert "Jobs" not in said.getvalue() and Job.objects.get().state == "pending"
    call_command("runscheduler", "--burst", "--no-schedules", stdout=(said := io.StringIO()))
    assert "Schedules" not in said.getvalue() and sent.wait(0).state == "done"


@pytest.mark.only("postgresql")
def test_burst_leaves_no_connection_that_would_keep_a_test_database_from_being_dropped(
    transactional_db,
):
    def others():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pid FROM pg_stat_activity WHERE datname = current_database()")
            return set(cursor.fetchall())

    before, _ = others(), gc.disable()
    try:
        call_command("runscheduler", burst=True, queues=["default"], verbosity=0)
        until(lambda: others() <= before)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--no-jobs", "--no-schedules"], "nothing to do"),
        (["--concurrency", "0"], "a whole number above 0"),
        (["--queues", " , "], "names no queue"),
        *(([f"--max-seconds={n}"], "--max-seconds must be") for n in (0, -1, "nan", "inf", 1e99)),
        (["--max-seconds=soon"], "invalid float value"),
    ],
)
def test_bad_flags(flags, said):
    with pytest.raises(CommandError, match=said):
        call_command("runscheduler", *flags)


def test_sigterm_waits_out_the_grace_and_a_second_signal_skips_it(fleet, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    process = fleet.start(zmsched={"GRACE": 3600})
    until(lambda: marks(tmp_path, "started"))
    process.signal(signal.SIGTERM)
    process.says("Stopping")
    unclaimed = tasks.record.enqueue("a")
    wait_for_a_beat()
    process.signal(signal.SIGINT)
    assert process.wait() == 0
    assert set(Job.objects.values_list("pk", "state", "attempts", "crashes")) == {
        (each.pk, "pending", 0, 0) for each in (sent, unclaimed)
    }


@pytest.mark.once
def test_without_unix_signals_fork_or_zone_data_it_starts_and_stops(fleet):
    prelude = """
import os, signal, sys, zoneinfo
for name in "SIGQUIT SIGALRM SIGHUP SIGUSR1 alarm setitimer".split():
    delattr(signal, name)
del os.fork
sys.modules["resource"] = None
zoneinfo.reset_tzpath([])
"""
    process = fleet.start(prelude=prelude, zmsched=TICKING)
    assert tasks.record.enqueue("a").wait(30).state == "done"
    more_ticks(1)
    assert process.stop() == 0 and "Traceback" not in process.output
