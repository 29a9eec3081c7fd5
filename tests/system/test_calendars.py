"""Calendars on real replicas, of this release and of the last."""

from datetime import timedelta

import pytest
from django.db import connection

from django_zmsched.models import Run, Schedule
from django_zmsched.store import db
from tests.app.tasks import record
from tests.chaos.upgrade.releases import Release, unpack_old
from tests.support.replicas import database_of
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_release_1_1_leaves_calendars_alone_and_this_one_runs_them(fleet, tmp_path, request):
    (root := tmp_path / "old").mkdir()
    if not unpack_old(root):
        pytest.skip("release 1.1 is not in this clone's history")
    old = Release(root, tmp_path / "logs", database_of(connection), {"zmsched": {}})
    request.addfinalizer(old.close)
    first = db.now().replace(microsecond=0) + timedelta(seconds=2)
    last, common = first + timedelta(seconds=1), {"catch_up": "all", "payload": {"key": "a"}}
    record.schedule("rule", rrule="FREQ=SECONDLY;COUNT=2", starts_at=first, **common)
    record.schedule("bounded", cron="* * * * * *", starts_at=first, ends_at=last, **common)
    record.schedule("plain", cron="* * * * * *", payload={"key": "a"})

    old.start()
    until(Run.objects.filter(name="record:plain", scheduled_for__gt=last).exists)
    calendars = Run.objects.exclude(name="record:plain")
    assert not calendars.exists() and not Schedule.objects.exclude(error="").exists()

    fleet.start(), fleet.start()
    until(lambda: sum(row.ended for row in Schedule.objects.all()) == 2)
    found = sorted(calendars.values_list("scheduled_for", "outcome"))
    assert found == [(first, "enqueued")] * 2 + [(last, "enqueued")] * 2
