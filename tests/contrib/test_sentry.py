"""Sentry's real SDK, with a transport that keeps what it is given."""

import logging

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from django_zmsched import Scheduler, conf
from django_zmsched.contrib import sentry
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


def test_long_and_foreign_names_get_slugs_of_their_own():
    names = ["a." + "x" * 60, "b." + "x" * 60, "日報", "週報", "42"]
    slugs = {sentry._slug(name) for name in names}

    assert len(slugs) == len(names)
    assert all(len(slug) <= 50 and slug.isascii() and not slug.isdigit() for slug in slugs)
