"""Integrations on their default settings, which patch too much to share a process with tests."""

import json

import pytest

from django_zmsched import enqueue
from django_zmsched.models import Replica
from tests.support.waiting import until

SECRET = "s3cret-" + "argument"
START = """
import json, sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

class Kept(Transport):
    def capture_envelope(self, envelope):
        with open({path!r}, "a") as kept:
            for item in envelope.items:
                print(json.dumps([item.type, item.get_bytes().decode()]), file=kept)

logs = LoggingIntegration(event_level=40)
sentry_sdk.init(
    "http://key@127.0.0.1:9/1", transport=Kept, traces_sample_rate=1, integrations=[logs]
)
"""
PARENT = """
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
    replica = fleet.start(prelude=START.format(path=str(kept)) + PARENT, zmsched=zmsched)
    return replica, lambda: [json.loads(line) for line in kept.read_text().splitlines()]


@pytest.mark.once
def test_a_child_jobs_arguments_do_not_reach_sentry(fleet, tmp_path):
    middleware = ["django_zmsched.contrib.sentry.SentryMiddleware"]
    replica, sent = with_sentry(fleet, tmp_path, MIDDLEWARE=middleware)
    assert enqueue("parent", {"secret": SECRET}).wait(30).state == "dead" and replica.stop() == 0
    [event] = [body for kind, body in sent() if kind == "event"]
    assert "app_effect" in event and SECRET not in str(sent())


@pytest.mark.slow
@pytest.mark.once
def test_an_isolated_job_reports_to_sentry_once_from_its_own_process(fleet, tmp_path):
    middleware = ["django_zmsched.contrib.sentry.SentryMiddleware"]
    options = {"MIDDLEWARE": middleware, "JOB_DEFAULTS": {"isolated": True}}
    replica, sent = with_sentry(fleet, tmp_path, **options)
    assert enqueue("parent", {"secret": SECRET}).wait(30).state == "dead" and replica.stop() == 0
    [event] = [body for kind, body in sent() if kind == "event"]
    assert "app_effect" in event and SECRET not in str(sent())


@pytest.mark.only("postgresql")
@pytest.mark.slow
@pytest.mark.parametrize("when", ["first", "last"])
def test_without_the_middleware_no_kind_of_job_sends_its_arguments(fleet, tmp_path, when):
    start = START.format(path=str(kept := tmp_path / "kept"))
    options = {
        "zmsched": {"MODULES": ["tasks", "secretive"]},
        "TASKS": {"default": {"BACKEND": "django_zmsched.backend.ZmschedBackend"}},
        "env": {"START_SENTRY": start},
    }
    code = f"from tests.app.secretive import enqueue_each; enqueue_each({SECRET!r})"
    assert fleet.manage("shell", "-c", code, **options).wait() == 0
    assert fleet.start("--burst", prelude=start * (when == "first"), **options).wait() == 0
    items = [json.loads(line) for line in kept.read_text().splitlines()]
    events = [json.loads(body) for kind, body in items if kind == "event"]
    failed = {event["exception"]["values"][-1]["value"] for event in events}
    assert failed == {"thread", "isolated", "async", "bulk", "workflow", "framework", "adopted"}
    assert not [body for _, body in items if SECRET in body]


@pytest.mark.once
def test_a_project_without_sentry_or_tenants_imports_neither_and_has_no_hooks(fleet):
    code = """
import sys
from django_zmsched.declare import middleware
from django_zmsched.testing import drain
from tests.app.tasks import fail
fail.enqueue()
assert drain() == 1 and middleware.hooks() == ([], [])
assert not {"sentry_sdk", "django_tenants"} & sys.modules.keys()
"""
    assert fleet.manage("shell", "-c", code).wait() == 0


@pytest.mark.once
def test_an_idle_replica_sends_sentry_no_spans(fleet, tmp_path):
    replica, sent = with_sentry(fleet, tmp_path)
    first = until(Replica.objects.first).beat_at
    until(lambda: Replica.objects.filter(beat_at__gt=first).exists())
    assert replica.stop() == 0 and "django_zmsched_" not in str(sent())


@pytest.mark.once
def test_opentelemetry_without_a_propagator(fleet):
    middleware = ["django_zmsched.contrib.opentelemetry.OpenTelemetryMiddleware"]
    fleet.start(zmsched={"MIDDLEWARE": middleware}, env={"OTEL_PROPAGATORS": "none"})
    assert enqueue("record", {"key": "a"}, attempts=1).wait(30).state == "done"
