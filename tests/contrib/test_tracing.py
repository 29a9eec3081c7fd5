"""Traces and correlation ids."""

import logging
import subprocess
import sys
from functools import cache

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.urls import path
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from django_zmsched import InvalidOption, Scheduler, conf
from django_zmsched.contrib.correlation import CorrelationIdFilter, correlate
from django_zmsched.testing import drain, enqueued
from tests.app import observed
from tests.app.observed import MARKER

pytestmark = pytest.mark.once


def view(request):
    observed.logger.warning("in the view")
    observed.flaky.enqueue(MARKER)
    return HttpResponse(status=409)


urlpatterns = [path("", view)]


@pytest.fixture
def exporter():
    return _installed_exporter()


@cache
def _installed_exporter():
    """OpenTelemetry takes one provider in a process, whichever module asks first."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def traces(db, settings, exporter):
    """A function that gives the finished spans of each trace, in the order of their starts."""
    settings.ZMSCHED = {
        "MODULES": ["observed"],
        "MIDDLEWARE": ["django_zmsched.contrib.opentelemetry.OpenTelemetryMiddleware"],
    }
    exporter.clear()

    def read():
        found = {}
        for span in sorted(exporter.get_finished_spans(), key=lambda span: span.start_time):
            assert MARKER not in span.to_json()
            found.setdefault(span.context.trace_id, []).append(span)
        return list(found.values())

    return read


def test_one_trace_leads_from_the_request_to_each_attempt(traces):
    with trace.get_tracer("web").start_as_current_span("request"), correlate("r-1"):
        job = observed.flaky.enqueue(MARKER)
    drain()

    [[request, enqueue, failed, done, enqueue_child, child]] = traces()
    assert [enqueue.name, failed.name, child.name] == ["enqueue flaky", "run flaky", "run child"]
    parents = [span.parent.span_id for span in (enqueue, failed, done, enqueue_child, child)]
    assert parents == [s.context.span_id for s in (request, enqueue, enqueue, done, enqueue_child)]
    assert (failed.status.status_code, done.status.is_ok) == (StatusCode.ERROR, True)
    assert failed.events[0].attributes["exception.type"] == "ValueError"
    assert done.attributes["messaging.operation.name"] == "run"
    assert done.attributes["messaging.message.id"] == str(job.id)
    assert done.attributes["zmsched.attempt"] == 2
    assert child.attributes["messaging.message.conversation_id"] == "r-1"


def test_each_firing_begins_a_trace(clock, traces):
    scheduler = Scheduler(leases=conf.lease_store())
    scheduler.tick()
    clock.advance(90)
    scheduler.tick()
    scheduler.shutdown()
    drain()

    assert sorted([span.name for span in spans] for spans in traces()) == [
        ["enqueue doomed", "run doomed"],
        ["run Plain.Nightly", "enqueue child", "run child"],
        ["run local"],
    ]


def test_a_timeout_is_an_error_and_a_snooze_is_none(traces):
    observed.snoozer.enqueue()
    observed.slow.enqueue(MARKER)
    drain()

    [_, snoozed], [_, slow] = traces()
    assert (snoozed.status.is_ok, slow.status.is_ok) == (True, False)
    assert slow.attributes["zmsched.aborted"] == "timeout"


@pytest.fixture
def site(db, settings):
    settings.ZMSCHED = {"MODULES": ["observed"]}
    settings.ROOT_URLCONF = __name__
    settings.MIDDLEWARE = ["django_zmsched.contrib.correlation.RequestIdMiddleware"]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_requests_id_is_on_every_line_that_follows(site, client, async_client, caplog, kind):
    caplog.set_level(logging.DEBUG, "django_zmsched")
    caplog.handler.addFilter(stamp := CorrelationIdFilter())
    get = client.get if kind == "sync" else async_to_sync(async_client.get)
    get("/", headers={"X-Request-ID": "r-1"})
    drain()
    observed.logger.warning("elsewhere")
    caplog.handler.removeFilter(stamp)

    *following, last = caplog.records
    assert {record.correlation_id for record in following} == {"r-1"}
    assert {each.name for each in following} >= {"django.request", "django_zmsched"}
    assert {"in the view", "in the parent", "in the child"} <= set(caplog.messages)
    assert last.correlation_id == "-"
    assert MARKER not in caplog.text + str([vars(record) for record in caplog.records])


def test_a_header_that_is_no_id_is_replaced(site, client):
    for header in ("", "two words", "x" * 201):
        client.get("/", headers={"X-Request-ID": header})

    assert [len(id) for id in {job.correlation_id for job in enqueued()}] == [32] * 3


def test_an_id_given_to_the_job_goes_before_that_of_the_block(site):
    with correlate("block"):
        assert observed.child.using(correlation_id="own").enqueue(1).correlation_id == "own"
    assert observed.child.enqueue(1).correlation_id is None
    with pytest.raises(InvalidOption, match="one line"), correlate("two\nlines"):
        pass


@pytest.mark.parametrize(
    ("extra", "library"),
    [("opentelemetry", "opentelemetry"), ("sentry", "sentry_sdk"), ("celery", "celery")],
)
def test_a_missing_extra_is_named(extra, library):
    program = f"import sys; sys.modules[{library!r}] = None; import django_zmsched.contrib.{extra}"
    run = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True)

    assert f'pip install "django-zmsched[{extra}]"' in run.stderr
