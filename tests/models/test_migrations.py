"""What users have stored must open and run in every later release. Never edit a fixture."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.core.management import call_command

from django_zmsched import DatabaseLeaseStore, Limit, Scheduler, Worker, cron, job
from django_zmsched.models import Job, Run
from django_zmsched.testing import FakeClock

from .stored import load

STORED_AT = datetime(2026, 1, 14, 10, 30, tzinfo=UTC)
ran = []


@job(name="echo")
def echo(ctx, label, value=None):
    ran.append(label)
    return value


@job(name="limited", limit=Limit("crm", key="{tenant}", running=1, rate="2/h"))
def limited(tenant):
    ran.append("limited")


@job(name="summary")
def summary(ctx):
    ran.append(f"summary of {ctx.batch.jobs.count()}")


@cron("@hourly", name="hourly", runs="once-per-cluster", catch_up="latest")
def hourly():
    ran.append("hourly")


@pytest.mark.django_db
def test_no_migration_is_missing_whatever_the_hosts_auto_field(settings):
    settings.DEFAULT_AUTO_FIELD = "django.db.models.SmallAutoField"
    call_command("makemigrations", "django_zmsched", "--check", "--dry-run", verbosity=0)


def test_rows_of_every_kind_and_state_open_and_run(running, settings):
    load("0001_initial")
    assert set(Job.objects.values_list("state", flat=True)) == set(Job.State.values)
    assert set(Run.objects.values_list("outcome", flat=True)) == set(Run.Outcome.values)
    done, dead = (Job.objects.get(dedupe_key=key) for key in ("done", "dead"))
    assert done.result == [
        STORED_AT,
        STORED_AT.date(),
        Decimal("1.10"),
        timedelta(1),
        {"$zmsched": 1},
    ]
    assert "ValueError: boom" in dead.error and dead.history[0]["event"] == "failed"

    ran.clear()
    with FakeClock(STORED_AT) as clock:
        assert not echo.using(dedupe_key="done").enqueue("again").created
        assert not echo.using(coalesce_key="ready").enqueue("again").created
        assert dead.replay()
        scheduler = running(Scheduler([hourly, echo], leases=DatabaseLeaseStore()))
        worker = Worker([echo, limited, summary], queues=["default"])
        clock.advance(timedelta(hours=2, minutes=30))
        scheduler.tick(), worker.run_once()
        clock.advance(timedelta(days=420))
        worker.run_once()
    expected = "dead later member published ready retrying running stored hourly limited limited"
    assert sorted(ran) == sorted([*expected.split(), "summary of 1"])
    assert [each.queue for each in Job.objects.filter(finished_at=None)] == ["paused"]
