"""What someone on call does about workflows and relayed jobs, in chromium."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from django_zmsched import job
from django_zmsched.declare import registry
from django_zmsched.models import Job, Schedule
from django_zmsched.store import db
from django_zmsched.store.jobs import changes, lifecycle
from django_zmsched.testing import drain
from tests.admin.test_browser import page, press, says, server  # noqa: F401
from tests.admin.test_consequences import DAY, dunning
from tests.admin.test_tenants import book, mail, sync
from tests.app import tasks
from tests.support import scenes
from tests.support.hands import HandWorker
from tests.support.scenes import fresh
from tests.support.waiting import until
from tests.system.test_relay import reaches, site  # noqa: F401

# ruff: noqa: F811
pytestmark = [pytest.mark.only("sqlite", "postgresql"), pytest.mark.slow]


def test_a_question_is_asked_again_about_the_next_sleep(page, clock, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    sent = scenes.ran(dunning.enqueue())
    page.goto(f"job/{sent.pk}/change/")
    press(page, "Run now")
    says(page, "Sleeping in “notice”")
    clock.advance(600), drain()
    press(page, "Confirm")
    says(page, "1 job has moved on since you were asked")
    assert fresh(sent).next_attempt_at == clock.now() + 14 * DAY
    page.get_by_role("link", name="Go back").click()
    press(page, "Move")
    for typed, answer in [
        ("2027-06-01 14.45", "write 2027-06-01 14:45+02:00"),
        (
            "2027-06-01 14.45+02:00",
            "Moved from 2026-01-28 11:10:00 CET to 2027-06-01 14:45:00 CEST",
        ),
    ]:
        page.get_by_label("New date").fill(typed)
        press(page, "Confirm")
        says(page, answer)


def test_from_a_parent_to_its_dead_child_and_a_cancel_that_reaches_a_relayed_one(page, clock):
    children = [tasks.record.using(delay=60).prepare(str(n)) for n in range(39)]
    children.append(tasks.fail.using(attempts=1).prepare())
    parent = scenes.ran(job(name="many")(lambda ctx: ctx.gather("all", children)).enqueue())
    relayed = scenes.changed(Job.objects.filter(name="record").last(), state="running")
    lifecycle.publish(relayed, db.now(), 60), changes.save([relayed], db.now())
    page.goto(f"job/{parent.pk}/change/")
    page.get_by_role("link", name="and 20 more").click()
    page.get_by_role("link", name="Dead", exact=True).click()
    page.get_by_role("link", name="fail", exact=True).click()
    says(page, "raised ValueError: boom")
    page.get_by_role("link", name=str(parent)).click()
    press(page, "Cancel")
    says(page, "39 unfinished children are cancelled with their parents")
    press(page, "Confirm")
    says(page, "40 jobs were changed. That includes 39 jobs")
    page.goto(f"job/{relayed.pk}/change/")
    says(page, "Cancelled while published, by admin in the admin")


@pytest.mark.only("postgresql")
def test_a_relayed_job_that_is_picked_up_during_the_question_and_runs_on(page, site, tmp_path):
    site.relay({"LEASE": 30})
    sent = reaches(tasks.gated.using(queue="relayed").enqueue(str(tmp_path)), "published")
    page.goto(f"job/{sent.pk}/change/")
    press(page, "Cancel")
    says(page, "Published, not picked up")
    site.worker({"LEASE": 30}, pool="threads")
    until((tmp_path / "started").exists)
    press(page, "Confirm")
    says(page, "1 job is running, and will be told to stop")
    press(page, "Confirm")
    says(page, "1 job was changed. 1 was running, and is told to stop")
    assert not (tmp_path / "ended").exists()
    (tmp_path / "go").touch()
    until((tmp_path / "ended").exists)
    says(page, "The handler may have run on, and had its effect")


def test_the_form_shows_the_parameters_of_the_chosen_job(page):
    page.goto("schedule/add/")
    payload = page.get_by_label("Payload")
    for name, takes in [
        ("poison", "The job takes no arguments."),
        ("record", "A JSON object of the job's arguments: key: any, detail: any (optional)"),
    ]:
        page.get_by_label("Job", exact=True).select_option(name)
        expect(payload).to_have_accessible_description(takes)
    for label, text in ("Name", "tenant"), ("Interval", "1:30"), ("Payload", '{"key": "a"}'):
        page.get_by_label(label).fill(text)
    press(page, "Save")
    says(page, "write 1 h 30 min or 1 min 30 s")
    page.get_by_label("Interval").fill("1h30m")
    press(page, "Save")
    says(page, "was saved")
    assert Schedule.objects.get().every.total_seconds() == 5400


@pytest.mark.parametrize("width", [375, 1280])
def test_the_notice_at_the_bottom_never_hides_the_focus(page, width):
    for _ in range(30):
        scenes.later()
    page.set_viewport_size({"width": width, "height": 500})
    page.clock.install()
    page.goto("job/")
    is_in_sight = """() => {
        const focused = document.activeElement, box = focused.getBoundingClientRect();
        return focused.contains(document.elementFromPoint(box.left + 3, box.bottom - 3));
    }"""
    page.keyboard.press("Tab")
    tenth = page.get_by_role("link", name="record").nth(10)
    tenth.evaluate("""link => {
        link.focus();
        scrollBy(0, link.getBoundingClientRect().bottom - innerHeight + 25);
    }""")
    page.clock.fast_forward(40_000)
    expect(page.get_by_text("Not current")).to_be_visible()
    for _ in range(20):
        until(lambda: page.evaluate(is_in_sight))
        page.keyboard.press("Tab")


def test_a_full_key_gets_a_larger_size_and_a_cancel_names_its_clean_ups(page, monkeypatch):
    project = registry.load([sync, mail, book])
    monkeypatch.setattr(registry, "project", lambda: project)
    scenes.replica(jobs=[*project.jobs])
    *_, held = (sync.enqueue(who) for who in "aaa")
    HandWorker([sync], slots=9).claim()
    page.goto(f"job/{held.pk}/change/")
    says(page, "Held back by the limit tenant:a (running=1). 1 job is running.")
    page.goto("limitkey/")
    page.get_by_role("row", name="tenant:a").get_by_role("button", name="Change size").click()
    page.get_by_label("Rate").fill("soon")
    press(page, "Save")
    says(page, "rate must be like")
    page.get_by_label("Rate").fill(""), page.get_by_label("Running").fill("5")
    press(page, "Save")
    says(page, "set by admin in the admin")
    assert not Axe().run(page, context={"exclude": [["#header"]]}).violations_count
    assert len(HandWorker([sync], slots=9).claim()) == 1
    press(page, "Reset")
    says(page, "tenant:a is back to the size in the code")
    page.goto(f"job/{scenes.ran(book.enqueue()).pk}/change/")
    press(page, "Cancel")
    says(page, "Cancelling enqueues 1 clean-up: seat (mail).")
    press(page, "Confirm")
    page.get_by_role("link", name="mail", exact=True).click()
    says(page, "Fair key")
