"""Time limits and crashes, with real processes."""

import pytest
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from django_zmsched.models import Job
from tests.app.models import Effect
from tests.support.waiting import until

ADOPTED = {"MODULES": ["tasks", "adopted"]}


def test_time_limits(app, fleet):
    fleet.start(zmsched=ADOPTED)
    gentle = app.send_task("gentle")
    stubborn = app.send_task("stubborn", time_limit=0.5, link_error=app.signature("errback"))
    assert gentle.get(60) is True
    with pytest.raises(TimeLimitExceeded):
        stubborn.get(60)
    until(Effect.objects.exists)
    assert [each.key for each in Effect.objects.all()] == ["TimeLimitExceeded"]


def test_only_a_task_with_acks_late_runs_again_after_a_crash(app, fleet):
    first = fleet.start(zmsched=ADOPTED)
    early, late = app.send_task("early"), app.send_task("late", [first.pid])
    until(lambda: early.state == late.state == "WORKING")
    assert early.info == {"pid": first.pid}
    first.kill()
    fleet.start(zmsched=ADOPTED)
    assert late.get(60) is None
    with pytest.raises(WorkerLostError):
        early.get(60)
    assert Job.objects.get(name="early").reason == "crashed"
