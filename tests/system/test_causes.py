"""Real replicas say why they missed instants, when their database was away."""

from datetime import timedelta

import pytest

from django_zmsched.models import Replica
from django_zmsched.reports import runs
from django_zmsched.store import db
from tests.support.waiting import until
from tests.system.test_outages import proxy, servers  # noqa: F401
from tests.system.test_replicas import TICKING, more_ticks


def instants_pass(count):
    end = db.now() + timedelta(seconds=count)
    until(lambda: db.now() > end)


def history():
    return [(each.run, each.why) for each in runs.stories(runs.history().order_by("scheduled_for"))]


def blamed(words):
    return [run for run, why in history() if words in why]


@servers
@pytest.mark.slow
@pytest.mark.parametrize("restarted", [False, True], ids=["through it", "restarted in it"])
def test_an_outage_is_not_taken_for_the_lack_of_a_replica(fleet, proxy, restarted):  # noqa: F811
    replica = fleet.start(zmsched=TICKING)
    more_ticks(1), proxy.refuse(), proxy.cut()
    if restarted:
        replica.kill()
        replica = fleet.start(zmsched=TICKING)
    replica.says("The database is unavailable")
    instants_pass(3), proxy.refuse(False)
    first = until(lambda: blamed("could not use the database"), explain=history)[0]
    assert first.cause.by == Replica.objects.latest("id").name
    # Between the kill and the restart there was indeed none.
    assert all(
        restarted and run.cause.until <= first.cause.since for run in blamed("No replica was")
    )
