"""What somebody on call reads in chromium, after a real replica is killed or loses its lease."""

import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from django_zmsched.models import Replica, Run
from django_zmsched.store import db
from tests.admin.test_browser import page, press, says, server  # noqa: F401
from tests.support.waiting import until

# ruff: noqa: F811
pytestmark = [pytest.mark.only("sqlite", "postgresql"), pytest.mark.slow]
LINGERING = {"MODULES": ["lingering"]}


def follow(page, name):
    page.locator("#zm").get_by_role("link", name=name, exact=True).first.click()


def recorded(outcome):
    return until(Run.objects.filter(outcome=outcome).first)


def test_after_a_release_the_pages_lead_to_the_cause_of_the_silence(page, fleet):
    fleet.start(zmsched={**LINGERING, "RESUME_AFTER": 600})
    recorded("still-running")
    page.goto("lease/"), follow(page, "linger")
    says(page, "Its last run has not ended")
    follow(page, "See that run"), says(page, "running")
    assert str(recorded("running").pk) in page.url

    page.goto("lease/"), press(page, "Release")
    says(page, "rests for 10 min. No other replica can fire the schedule")
    press(page, "Release"), follow(page, "See its last run")
    says(page, "Its lease was released by admin in the admin.")
    until(lambda: recorded("lost").loss.until)
    follow(page, "linger")
    expect(page.locator(".zm-pill.zm-resting")).to_be_visible()
    says(page, re.compile(r"waits out RESUME_AFTER until \d{4}-"))
    told = fleet.manage("zmsched", "schedules")
    assert told.wait() == 0 and "resting" in told.output and "released by admin" in told.output


def test_after_a_kill_they_say_that_no_replica_was_running(page, fleet):
    killed = fleet.start(zmsched=LINGERING)
    name = recorded("running").replica
    killed.kill()
    until(lambda: db.now() > Replica.objects.get().expires_at + timedelta(seconds=0.1))
    following = fleet.start(zmsched=LINGERING)
    recorded("done"), following.stop()
    assert not Replica.objects.exists()
    page.goto("run/")
    says(page, "No replica was running this schedule from")
    says(page, f"the last one, {name}, had died")
    says(page, "Its replica died or lost touch with the database")
