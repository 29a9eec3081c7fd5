"""Beat's entries and django-celery-beat's rows fire when they did."""

import json
import random
from datetime import UTC, datetime, timedelta
from io import StringIO
from types import SimpleNamespace
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
from celery import schedules, signals
from celery.beat import Scheduler as BeatScheduler
from celery.schedules import crontab
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from kombu import Exchange, Queue

from django_zmsched import CronTrigger, DatabaseLeaseStore, Scheduler
from django_zmsched.contrib.celery import adopt, beat
from django_zmsched.models import Job, Schedule
from django_zmsched.testing import drain, enqueued
from tests.adoption.test_tasks import warnings


def test_a_crontab_has_the_instants_that_celery_gives_it(app):
    app.conf.timezone, choose = "Asia/Kolkata", random.Random(1).choice
    for _ in range(150):
        given = crontab(
            choose(["0", "*/15", "*/7", "5,6,7,40"]),
            choose(["*", "3", "*/5", "22-2"]),
            choose(["*", "monday", "mon-fri", "sat,sunday", "*/2", "fri-mon"]),
            choose(["*", "1-7", "13", "*/10", "2-28/2"]),
            choose(["*", "*/3", "2"]),
            app=app,
        )
        options, at = beat.timing_of(app, given), datetime(2027, 1, 1, tzinfo=app.timezone)
        trigger = CronTrigger(options["cron"], options["time_zone"])
        for _ in range(5):
            given.nowfun = lambda at=at: at
            following = trigger.next_after(at).astimezone(app.timezone)
            assert following == at + given.remaining_estimate(at), given
            at = following


@pytest.fixture
def tick(transactional_db, running, clock):
    """Moves the clock, and has two replicas look."""
    replicas = []

    def move(**duration):
        replicas[:] = replicas or [running(Scheduler(leases=DatabaseLeaseStore())) for _ in "ab"]
        for step in ({}, duration):
            clock.advance(timedelta(**step))
            for each in replicas:
                each.tick()

    return move


def test_an_entry_fires_once_whether_or_not_its_last_run_has_ended(app, add, tick, hear):
    published = []
    hear(signals.before_task_publish, lambda sender, **said: published.append(sender))
    options = {"queue": "sums", "expires": 3600}
    app.conf.beat_schedule = {
        "often": {"task": "add", "schedule": crontab(), "args": (1, 2), "options": options},
        "rarely": {"task": "add", "schedule": timedelta(days=30), "kwargs": {"x": 2, "y": 2}},
    }
    tick(minutes=1), tick(minutes=1)
    assert [(job.queue, bool(job.expires_at)) for job in enqueued()] == [("sums", True)] * 2
    assert drain() == 2 and published == ["add"] * 2
    tick(days=30)
    assert drain() == 2 and sorted(job.result for job in enqueued()) == [3, 3, 3, 4]


@pytest.mark.django_db
def test_an_entry_that_cannot_fire_is_named_and_left_to_beat(app, add):
    class Custom(schedules.schedule):
        pass

    app.conf.beat_schedule = {
        "custom": {"task": "add", "schedule": Custom(5)},
        "misspelt": {"task": "ad", "schedule": 5},
        "ours": {"task": "add", "schedule": 5},
    }
    assert "'custom' will not fire: Custom" in warnings() and "no task 'ad'" in warnings()
    fired = []
    scheduler = SimpleNamespace(apply_entry=lambda entry, producer: fired.append(entry.name))
    signals.beat_init.send(sender=Mock(app=app, scheduler=scheduler))
    for name in ("custom", "ours"):
        scheduler.apply_entry(SimpleNamespace(name=name), producer=None)
    assert fired == ["custom"]
    adopt(app, beat=False)
    assert not warnings()


def test_an_entry_of_a_task_on_the_broker_is_sent_there(app, add, tick):
    app.conf.broker_url = "memory://"
    app.conf.beat_schedule = {"far": {"task": "far", "schedule": 5, "options": {"queue": "far"}}}
    adopt(app, tasks=["add"])
    tick(seconds=5), drain()
    with app.connection() as broker:
        assert broker.SimpleQueue("far").get(timeout=1).headers["task"] == "far"


@pytest.fixture
def rows(transactional_db, settings):
    # Without the admin, whose site would keep these models for later tests.
    others = [app for app in settings.INSTALLED_APPS if not app.startswith("django.contrib.admin")]
    settings.INSTALLED_APPS = [*others, "django_celery_beat"]
    config = apps.get_app_config("django_celery_beat")
    with connection.schema_editor() as editor:
        for model in config.get_models():
            editor.create_model(model)
    yield config.models_module
    with connection.schema_editor() as editor:
        for model in reversed(list(config.get_models())):
            editor.delete_model(model)


def import_beat(*flags):
    call_command("zmsched", "import-beat", "--json", *flags, stdout=(out := StringIO()))
    return {
        row["name"]: (row["outcome"], row["text"]) for row in json.loads(out.getvalue())["rows"]
    }


def test_rows_of_every_kind(app, add, rows, clock, tick):
    now, hourly = clock.now(), rows.IntervalSchedule.objects.create(every=1, period="hours")
    first_monday = rows.CrontabSchedule.objects.create(
        minute="0",
        hour="9",
        day_of_month="1-7",
        day_of_week="monday",
        timezone=ZoneInfo("Asia/Tokyo"),
    )
    june = rows.ClockedSchedule.objects.create(clocked_time=datetime(2026, 6, 1, tzinfo=UTC))
    dawn = rows.SolarSchedule.objects.create(event="sunrise", latitude=1, longitude=1)
    app.conf.beat_schedule = {"in the code": {"task": "add", "schedule": crontab(month_of_year=12)}}
    for name, fields in {
        "crontab": {"crontab": first_monday, "queue": "sums"},
        "interval": {"interval": hourly, "last_run_at": now - timedelta(minutes=50)},
        "clocked": {"clocked": june, "one_off": True},
        "one-off": {"interval": hourly, "one_off": True, "start_time": now + timedelta(days=99)},
        "ported": {"crontab": first_monday, "task": "record", "args": '["a"]'},
        "in the code": {"interval": hourly},
        "disabled": {"interval": hourly, "enabled": False},
        "expired": {"interval": hourly, "expires": now},
        "solar": {"solar": dawn},
        "broken": {"interval": hourly, "kwargs": "{'a': 1}"},
        "unknown": {"interval": hourly, "task": "gone"},
    }.items():
        rows.PeriodicTask.objects.create(name=name, **{"task": "add", "args": "[1, 2]", **fields})
    enabled = rows.PeriodicTask.objects.filter(enabled=True).values_list("name", flat=True)

    planned = import_beat("--dry-run")
    assert enabled.count() == 10 and not Schedule.objects.exists() and not Job.objects.exists()
    assert import_beat() == planned and "import-beat" in warnings()
    assert {name: outcome for name, (outcome, _) in planned.items()} == {
        **dict.fromkeys(["crontab", "interval", "ported"], "schedule"),
        **dict.fromkeys(["clocked", "one-off"], "job"),
        **dict.fromkeys(["disabled", "expired"], "left"),
        **dict.fromkeys(["solar", "broken", "unknown"], "stuck"),
        "in the code": "covered",
    }
    assert "kwargs are not JSON" in planned["broken"][1]
    assert sorted(enabled.all()) == ["broken", "expired", "solar", "unknown"]
    assert Schedule.objects.get(name="add:crontab").next_at == datetime(2026, 2, 2, tzinfo=UTC)
    assert [job.due_at for job in enqueued()] == [june.clocked_time, now + timedelta(days=99)]

    before = list(Schedule.objects.values()), list(Job.objects.values())
    import_beat()
    assert (list(Schedule.objects.values()), list(Job.objects.values())) == before
    tick(minutes=10)
    assert drain() == 1 and Job.objects.get(state="done").result == 3


def test_a_ported_row_keeps_its_end(app, rows, clock):
    hourly = rows.IntervalSchedule.objects.create(every=1, period="hours")
    for name, minutes in (("late", 90), ("soon", 30)):
        fields = {"interval": hourly, "expires": clock.now() + timedelta(minutes=minutes)}
        rows.PeriodicTask.objects.create(name=name, task="record", args='["a"]', **fields)
    assert [outcome for outcome, _ in import_beat().values()] == ["schedule", "left"]
    assert Schedule.objects.get().ends_at == clock.now() + timedelta(minutes=90)


@pytest.fixture
def copied(app, add, rows):
    """An entry in the code, and the row that beat has made of it."""
    app.conf.beat_schedule = {"bill": {"task": "add", "schedule": 60, "args": (1, 1)}}
    every = rows.IntervalSchedule.objects.create(every=60, period="seconds")
    return rows.PeriodicTask.objects.create(name="bill", task="add", interval=every)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("first", ["replica", "import"])
def test_an_entry_fires_only_if_its_row_was_enabled(copied, tick, enabled, first):
    copied.enabled = enabled
    copied.save()
    if first == "replica":
        tick(minutes=1)
    assert import_beat()["bill"][0] == ("covered" if enabled else "paused")
    assert import_beat()["bill"][0] == "left"
    tick(minutes=1)
    assert (bool(enqueued()), Schedule.objects.get().paused) == (enabled, not enabled)
    call_command("zmsched", "resume", "bill"), import_beat()
    assert not Schedule.objects.get().paused


def test_a_disabled_row_whose_entry_has_fired_since_is_left_to_a_person(copied, rows, tick, clock):
    tick(minutes=1)
    rows.PeriodicTask.objects.update(enabled=False, date_changed=clock.now() - timedelta(days=1))
    outcome, text = import_beat()["bill"]
    assert (
        outcome == "firing" and "zmsched pause bill" in text and not Schedule.objects.get().paused
    )


def test_a_row_keeps_its_exchange_and_routing_key(app, add, rows, tick):
    app.conf.task_queues = [Queue("celery"), Queue("videos", Exchange("media"), "video")]
    route = {"exchange": "media", "routing_key": "video"}
    route["interval"] = rows.IntervalSchedule.objects.create(every=1, period="hours")
    rows.PeriodicTask.objects.create(name="task", task="add", args="[1, 2]", **route)
    rows.PeriodicTask.objects.create(name="job", task="record", args='["a"]', **route)
    assert "its queue, 'videos', is not" in import_beat()["job"][1]
    tick(hours=1)
    assert [job.queue for job in enqueued()] == ["videos"]


def test_a_row_goes_through_beats_scheduler_for_sentry_to_see(app, add, rows, tick, monkeypatch):
    seen, real = [], BeatScheduler.apply_entry
    monkeypatch.setattr(
        BeatScheduler, "apply_entry", lambda *its: seen.append(its[1]) or real(*its)
    )
    tokyo = rows.CrontabSchedule.objects.create(
        minute="0", hour="9", day_of_month="1-7", day_of_week="1", timezone=ZoneInfo("Asia/Tokyo")
    )
    rows.PeriodicTask.objects.create(name="monthly", task="add", args="[1, 2]", crontab=tokyo)
    import_beat(), tick(days=30), drain()
    [entry] = seen
    assert (entry.name, str(entry.schedule.tz)) == ("monthly", "Asia/Tokyo")
    assert entry.schedule == crontab(0, 9, 1, "1-7") and Job.objects.get().result == 3


def test_an_error_in_sending_an_entry_is_its_jobs(app, add, tick):
    app.conf.beat_schedule = {"short": {"task": "add", "schedule": 5, "args": [1]}}
    tick(seconds=5), drain()
    assert (Job.objects.get().state, Job.objects.get().error_type) == ("dead", "TypeError")
