"""Sentry's real SDK, with a transport that keeps what it is given."""

import logging
from datetime import UTC, datetime, timedelta

import pytest
import sentry_sdk
from cronsim import CronSim
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from django_zmsched import InvalidPayload, ScheduleContext, Scheduler, conf, cron, interval, rrule
from django_zmsched.contrib import sentry_monitors
from django_zmsched.declare import registry
from django_zmsched.declare.registry import Registry
from django_zmsched.testing import drain
from tests.app import observed
from tests.app.observed import MARKER

pytestmark = pytest.mark.once


class Kept(Transport):
    def __init__(self):
        super().__init__()
        self.items = []

    def capture_envelope(self, envelope):
        self.items += envelope.items

    def of(self, kind):
        assert not any(MARKER.encode() in item.get_bytes() for item in self.items)
        return [item.payload.json for item in self.items if item.type == kind]


@pytest.fixture(params=[None, logging.ERROR], ids=["quiet logs", "logs as events"])
def sent(request, db, settings):
    settings.ZMSCHED = {
        "MODULES": ["observed"],
        "MIDDLEWARE": ["django_zmsched.contrib.sentry.SentryMiddleware"],
    }
    sentry_sdk.init(
        transport=(kept := Kept()),
        # The others would patch the standard library for the rest of the suite.
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=request.param)],
    )
    yield kept
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_an_error_is_sent_once_with_its_job_and_without_its_locals(sent):
    job = observed.flaky.using(correlation_id="r-1").enqueue(MARKER)
    observed.snoozer.enqueue()
    drain()

    [event] = sent.of("event")
    assert event["exception"]["values"][-1]["type"] == "ValueError"
    assert event["tags"] == {
        "zmsched.name": "flaky",
        "zmsched.job_id": str(job.id),
        "zmsched.attempt": "1",
        "zmsched.correlation_id": "r-1",
    }
    assert sentry_sdk.get_traceparent().startswith(event["contexts"]["trace"]["trace_id"])


def test_a_timeout_is_sent_once(sent):
    job = observed.slow.enqueue(MARKER)
    drain()

    [event] = sent.of("event")
    assert event["exception"]["values"][-1]["type"] == "TimeoutError"
    assert event["tags"]["zmsched.job_id"] == str(job.id)


def test_errors_outside_jobs_keep_their_locals(sent):
    drain()
    try:
        raise ValueError
    except ValueError:
        sentry_sdk.capture_exception()

    [event] = sent.of("event")
    assert "sent" in event["exception"]["values"][0]["stacktrace"]["frames"][0]["vars"]


def test_an_enqueue_that_fails_keeps_only_the_locals_of_its_caller(sent):
    try:
        observed.flaky.enqueue(object())
    except InvalidPayload:
        sentry_sdk.capture_exception()

    [event] = sent.of("event")
    caller, *ours = event["exception"]["values"][-1]["stacktrace"]["frames"]
    assert "sent" in caller["vars"] and ours and not any("vars" in each for each in ours)


def test_cluster_schedules_check_in_and_stored_ones_do_not(clock, sent):
    observed.child.schedule("durable", every=90, payload={"secret": MARKER})
    scheduler = Scheduler(leases=conf.lease_store())
    scheduler.tick()
    clock.advance(90)
    scheduler.tick()
    scheduler.shutdown()
    assert drain() == 3

    check_ins = sent.of("check_in")
    assert [(each["monitor_slug"], each["status"]) for each in check_ins] == [
        ("plain-nightly", "in_progress"),
        ("plain-nightly", "ok"),
        ("durable", "in_progress"),
        ("durable", "error"),
    ]
    assert check_ins[0]["check_in_id"] == check_ins[1]["check_in_id"]
    assert check_ins[0]["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "1 11 * * wed-7"},
        "timezone": "CET",
        "checkin_margin": 1,
        "max_runtime": 5,
    }
    every = check_ins[2]["monitor_config"]["schedule"]
    assert every == {"type": "interval", "value": 2, "unit": "minute"}


def test_sentry_is_told_no_schedule_that_it_cannot_express(clock, sent, monkeypatch, caplog):
    assert sentry_monitors.monitor(spec_of("@daily", ends_at=clock.now()), clock.now()) is None
    options = {"runs": "once-per-cluster", "name": "payroll", "starts_at": clock.now()}
    task = rrule("FREQ=SECONDLY;INTERVAL=30", **options)(lambda: None)
    monkeypatch.setitem(
        registry.project().schedules, "payroll", Registry([task]).schedules["payroll"]
    )
    sentry_monitors._say_unmonitored.cache_clear()
    scheduler = Scheduler([task], leases=conf.lease_store())
    for _ in range(4):
        scheduler.tick(), clock.advance(30)
    scheduler.shutdown()
    check_ins = [(each["status"], each.get("monitor_config")) for each in sent.of("check_in")]
    assert check_ins == [("in_progress", None), ("ok", None)] * 2
    assert caplog.text.count("Sentry cannot express when payroll fires") == 1


def test_long_and_foreign_names_get_slugs_of_their_own():
    names = ["a." + "x" * 60, "b." + "x" * 60, "日報", "週報", "42"]
    slugs = {sentry_monitors.slug_of(name) for name in names}

    assert len(slugs) == len(names)
    assert all(len(slug) <= 50 and slug.isascii() and not slug.isdigit() for slug in slugs)


def spec_of(when, **options):
    declare = cron if isinstance(when, str) else interval
    task = declare(when, runs="once-per-cluster", name="t", **options)(lambda: None)
    return Registry([task]).schedules["t"]


@pytest.mark.parametrize(
    "expression",
    ["30 2 * * *", "0 */2 * * *", "*/20 2 * * *", "15 0-23 * * *", "0 9 * * FRIL", "0 9 * * sun#2"],
)
@pytest.mark.parametrize("start", ["2027-03-26T00Z", "2027-10-29T00Z"])
def test_sentrys_calendar_expects_nothing_that_we_do_not_fire(expression, start):
    """cronsim is the library with which Sentry works out the next check-in."""
    spec = spec_of(expression, time_zone="Europe/Berlin")
    instant = spec.timing.after(datetime.fromisoformat(start))
    for _ in range(80):
        config, following = sentry_monitors.monitor(spec, instant), spec.timing.after(instant)
        expected = next(CronSim(config["schedule"]["value"], spec.timing.local(instant)))
        assert following <= expected.astimezone(UTC) + timedelta(minutes=config["checkin_margin"])
        assert config["checkin_margin"] == 1 or following.month == 3
        instant = following


@pytest.mark.parametrize("timeout", [None, timedelta(days=30)])
def test_the_run_time_is_always_given_and_within_sentrys_bound(timeout):
    config = sentry_monitors.monitor(spec_of("@daily", timeout=timeout), datetime.now(UTC))
    assert config["max_runtime"] == 7 * 24 * 60


@pytest.mark.parametrize(("when", "a_minute"), [("*/5 * * * * *", 2), (5, 1)])
def test_a_quick_schedule_stays_within_six_check_ins_a_minute(sent, monkeypatch, when, a_minute):
    monkeypatch.setitem(registry.project().schedules, "t", spec_of(when))
    for second in range(0, 120, 5):
        instant = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
        with sentry_monitors.checked_in(ScheduleContext("t", instant, None, None)):
            pass
    assert len(sent.of("check_in")) == 2 * a_minute
