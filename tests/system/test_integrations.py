"""Integrations on their default settings, which patch too much to share a process with tests."""

import json

import pytest

from django_zmsched import enqueue
from django_zmsched.models import Replica
from tests.support.waiting import until

pytestmark = pytest.mark.once
SECRET = "s3cret-" + "argument"
SENTRY = """
import json, sentry_sdk
from sentry_sdk.transport import Transport

class Kept(Transport):
    def capture_envelope(self, envelope):
        with open({path!r}, "a") as kept:
            for item in envelope.items:
                print(json.dumps([item.type, item.get_bytes().decode()]), file=kept)

sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Kept, traces_sample_rate=1)
import django; django.setup()
from django_zmsched import job
from tests.app import tasks

@job(name="parent", attempts=1)
def parent(secret):
    tasks.record.using(delay=600).enqueue(secret)
    tasks.note("own")
    raise ValueError
tasks.parent = parent
"""


def with_sentry(fleet, tmp_path, **zmsched):
    (kept := tmp_path / "kept").touch()
    replica = fleet.start(prelude=SENTRY.format(path=str(kept)), zmsched=zmsched)
    return replica, lambda: [json.loads(line) for line in kept.read_text().splitlines()]


def test_a_child_jobs_arguments_do_not_reach_sentry(fleet, tmp_path):
    middleware = ["django_zmsched.contrib.sentry.SentryMiddleware"]
    replica, sent = with_sentry(fleet, tmp_path, MIDDLEWARE=middleware)
    assert enqueue("parent", {"secret": SECRET}).wait(30).state == "dead" and replica.stop() == 0
    [event] = [body for kind, body in sent() if kind == "event"]
    assert "app_effect" in event and SECRET not in str(sent())


@pytest.mark.slow
def test_an_isolated_job_reports_to_sentry_once_from_its_own_process(fleet, tmp_path):
    middleware = ["django_zmsched.contrib.sentry.SentryMiddleware"]
    options = {"MIDDLEWARE": middleware, "JOB_DEFAULTS": {"isolated": True}}
    replica, sent = with_sentry(fleet, tmp_path, **options)
    assert enqueue("parent", {"secret": SECRET}).wait(30).state == "dead" and replica.stop() == 0
    [event] = [body for kind, body in sent() if kind == "event"]
    assert "app_effect" in event and SECRET not in str(sent())


def test_an_idle_replica_sends_sentry_no_spans(fleet, tmp_path):
    replica, sent = with_sentry(fleet, tmp_path)
    first = until(Replica.objects.first).beat_at
    until(lambda: Replica.objects.filter(beat_at__gt=first).exists())
    assert replica.stop() == 0 and "django_zmsched_" not in str(sent())


def test_opentelemetry_without_a_propagator(fleet):
    middleware = ["django_zmsched.contrib.opentelemetry.OpenTelemetryMiddleware"]
    fleet.start(zmsched={"MIDDLEWARE": middleware}, env={"OTEL_PROPAGATORS": "none"})
    assert enqueue("record", {"key": "a"}, attempts=1).wait(30).state == "done"
