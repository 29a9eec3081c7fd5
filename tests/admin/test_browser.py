"""Every page and action in chromium, under a strict content security policy."""

import shutil
import socket
from contextlib import closing
from datetime import timedelta

import pytest
from axe_playwright_python.sync_playwright import Axe
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.db import connections
from django.test.testcases import LiveServerThread
from playwright.sync_api import expect, sync_playwright

from django_zmsched import batch
from django_zmsched.models import Batch, Job, Lease, Sample, Schedule
from django_zmsched.store import db, snapshots
from tests.app import tasks
from tests.support import scenes
from tests.support.scenes import SECRET, fresh
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite", "postgresql")
expect.set_options(timeout=30_000)


def strict_policy(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware


@pytest.fixture
def server(transactional_db, settings):
    """One for each test, since a server reads its middleware once."""
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.strict_policy"]
    thread = LiveServerThread("127.0.0.1", StaticFilesHandler)
    thread.start()
    thread.is_ready.wait()
    yield f"http://127.0.0.1:{thread.port}"
    thread.terminate()


@pytest.fixture
def page(require, server, admin_client, monkeypatch):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "chromium")
    # Playwright keeps an event loop in this thread, in which nothing else runs.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(base_url=f"{server}/admin/django_zmsched/")
        session = admin_client.cookies["sessionid"].value
        page.context.add_cookies([{"name": "sessionid", "value": session, "url": server}])
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and complaints.append(line))
        yield page
        browser.close()
        connections.close_all()  # Under an event loop, this thread has had others than its own.
    assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def says(page, text):
    expect(page.locator("main")).to_contain_text(text)


@pytest.mark.only("sqlite")
@pytest.mark.slow
def test_every_page_is_accessible_in_light_and_in_dark_on_a_phone(page):
    scenes.replica(schedules={"nightly": "f"}, local={"cache": "every 8 s"})
    rows = [
        scenes.ran(batch([tasks.fail.using(attempts=1).prepare()])),
        scenes.dead(dedupe_key="k" * 1000),
        scenes.run(error=SECRET),
        tasks.record.schedule("tenant", cron="@daily", payload={"key": "a"}),
    ]
    scenes.coded_schedule()
    scenes.held_lease()
    scenes.changed(scenes.due("unknown"), stage="held", limit_key="crm:7")
    Sample.objects.create(minute=db.now(), replica="web-1", done=5, failed=1, lags={"0.1": 6})
    lists = [
        "./",
        "job/",
        "job/dead/",
        "job/names/",
        "schedule/",
        "run/",
        "lease/",
        "batch/",
        "limitkey/",
    ]
    details = [f"{row._meta.model_name}/{row.pk}/change/" for row in rows]
    faults = []
    for url in [*lists, *details, "schedule/add/", f"schedule/{rows[-1].pk}/delete/"]:
        response = page.goto(url)
        assert (response.ok, "content-security-policy" in response.headers) == (True, True)
        for refresh in page.get_by_label("Refresh").all():
            refresh.uncheck()
        for scheme, width in ("light", 1280), ("dark", 375):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            results = Axe().run(page, context={"exclude": [["#header"]]})  # That is Django's.
            if results.violations_count:
                faults.append(f"{url} in {scheme}: {results.generate_report()}")
            assert page.evaluate("document.documentElement.scrollWidth") <= width, url
    assert not faults, "\n".join(faults)


@pytest.mark.only("postgresql")
def test_the_overview_shows_an_old_snapshots_application_as_text(page, monkeypatch):
    monkeypatch.setattr(snapshots, "OLD", timedelta(0))
    name = "<img src=x onerror=alert(1)> nightly report"
    scenes.replica()
    with closing(connections["default"].copy()) as reader, reader.cursor() as cursor:
        cursor.execute(f"SET application_name = '{name}'")
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        page.set_viewport_size({"width": 375, "height": 800})
        page.goto("./")
        expect(page.locator(".zm-problems .zm-warning")).to_contain_text(name)
        says(page, "Work is flowing")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_the_overview_refreshes_itself_and_says_when_it_cannot(page):
    page.clock.install()
    page.goto("./")
    says(page, "No replica is running")
    scenes.replica()
    page.clock.fast_forward(5000)
    says(page, "Work is flowing")
    page.context.clear_cookies()
    page.clock.fast_forward(5000)
    expect(page.get_by_text("Cannot refresh")).to_be_visible()


@pytest.mark.slow
def test_finding_and_moving_a_job_by_keyboard(page):
    job = scenes.later(dedupe_key="renewal:42")
    page.goto("./")

    def tab_to(target):
        for _ in range(60):
            if target.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"The keyboard does not reach {target}")

    tab_to(page.get_by_role("searchbox"))
    page.keyboard.type("renewal:42\n")
    for role, name in ("link", "record"), ("button", "Move"):
        tab_to(page.get_by_role(role, name=name, exact=True))
        with page.expect_navigation():
            page.keyboard.press("Enter")
    tab_to(page.get_by_label("New date"))
    page.keyboard.type("2099-03-01 09:00Z\n")
    says(page, "to 2099-03-01 09:00:00 UTC")
    assert fresh(job).due_at.year == 2099


def test_actions_on_jobs_queues_and_batches(page):
    dead = scenes.dead()
    page.goto(f"job/{dead.pk}/change/")
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator("pre").get_by_text(f"ValueError: {SECRET}")).to_be_visible()
    page.goto("job/dead/")
    press(page, "Replay all")
    press(page, "Confirm")
    says(page, "No job is dead")

    jobs = [scenes.later(queue="mail") for _ in range(2)]
    page.goto("job/?queue=mail")
    page.get_by_label("Select all on this page").check()
    press(page, "Run now")
    says(page, "This runs 2 of them early")
    press(page, "Confirm")
    says(page, "Run now. 2 jobs were changed")
    page.get_by_label("Act on").select_option(label="All 2 that match")
    press(page, "Cancel")
    says(page, "every job that matches")
    press(page, "Confirm")
    says(page, "Cancelled. 2 jobs were changed")
    assert set(Job.objects.filter(state="cancelled")) == set(jobs)

    page.goto("./")
    press(page, "Pause")
    says(page, "Queue default is paused")
    press(page, "Resume")
    says(page, "Queue default is resumed")

    page.goto(f"batch/{batch([tasks.record.prepare('a')]).pk}/change/")
    press(page, "Cancel the batch")
    press(page, "Cancel its jobs")
    says(page, "1 job was cancelled")


@pytest.mark.slow
def test_actions_on_schedules_and_leases(page):
    page.goto("schedule/")
    page.get_by_role("link", name="Add a schedule").click()
    page.get_by_label("Job", exact=True).select_option("record")
    for label, text in ("Name", "tenant"), ("Cron", "0 9 * * MON"), ("Payload", '{"key": "a"}'):
        page.get_by_label(label).fill(text)
    press(page, "Preview")
    says(page, "09:00:00 UTC")
    press(page, "Save")
    says(page, "was saved")
    page.get_by_label("Time zone").fill("Asia/Tokyo")
    press(page, "Save")
    says(page, "09:00:00 JST")
    for button, message in ("Pause", "is paused"), ("Resume", "resumed"), ("Run now", "requested"):
        press(page, button)
        says(page, message)
    page.get_by_role("link", name="Delete").click()
    press(page, "Delete")
    says(page, "was deleted")
    assert not Schedule.objects.exists()

    scenes.held_lease()
    page.get_by_role("link", name="Leases").click()
    expect(page.get_by_role("row", name="nightly")).to_contain_text("held web-1")
    press(page, "Release")
    says(page, "web-1 loses the lease")
    press(page, "Release")
    says(page, "nightly is released")
    assert Lease.objects.get().released


@pytest.mark.slow
def test_enter_does_nothing_and_a_double_click_acts_once_on_a_relayed_job(page):
    sent = scenes.changed(scenes.later(), state="published", replica="web-1")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.goto("job/")
    page.get_by_label("Select record").check()
    page.keyboard.press("Enter")
    press(page, "Cancel")
    says(page, "published record")
    assert len(posts) == 1
    busy = page.evaluate("""() => {
        const button = document.querySelector("#zm .zm-primary");
        button.click(), button.click();
        return !document.getElementById("zm-busy").hidden;
    }""")
    says(page, "1 job was changed")
    assert busy and len(posts) == 2
    assert [each["event"] for each in fresh(sent).history] == ["cancelled"]


@pytest.mark.slow
def test_a_page_that_is_not_current_says_so_and_a_schedules_page_refreshes(page):
    row = tasks.record.schedule("tenant", cron="@daily", payload={"key": "a"})
    page.clock.install()
    page.goto(f"schedule/{row.pk}/change/")
    page.get_by_label("Time zone").fill("Asia/Tok")
    Schedule.objects.update(paused=True)
    page.clock.fast_forward(5000)
    says(page, "until it is resumed")
    expect(page.get_by_label("Time zone")).to_have_value("Asia/Tok")
    page.get_by_text("In the database").select_text()
    page.clock.fast_forward(20_000)
    expect(page.get_by_text("It does not refresh while you select")).to_be_visible()
    page.goto("job/")
    page.clock.fast_forward(40_000)
    expect(page.get_by_text("Not current")).to_be_visible()


LISTS = ["./", "job/", "job/dead/", "job/names/", "schedule/", "run/", "lease/", "batch/"]


@pytest.fixture
def long_names():
    name = "shop.billing.tasks." + "send_contract_renewal_reminder_" * 5
    scenes.replica(schedules={name: "f"})
    scenes.changed(scenes.dead(dedupe_key=name), name=name, queue=name[:90], error_type=name)
    scenes.coded_schedule(name), scenes.held_lease(name)
    Batch.objects.filter(pk=batch([tasks.record.prepare("a")]).pk).update(name=name)


def assert_nothing_is_cut_off(page, root=""):
    for url in LISTS:
        assert page.goto(root + url).ok
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
            assert max(page.locator("#zm tbody :is(th, td)").evaluate_all(edges)) <= width, url


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("language", ["en", "he"])
@pytest.mark.slow
def test_lists_keep_every_column_in_sight(page, long_names, settings, language):
    settings.LANGUAGE_CODE = language
    assert_nothing_is_cut_off(page)
    assert page.locator("#zm").evaluate("ours => getComputedStyle(ours).direction") == "ltr"


@pytest.mark.only("sqlite")
@pytest.mark.slow
def test_the_pages_work_inside_unfold(page, long_names, fleet, settings):
    port = free_port()
    apps = ["unfold", *settings.INSTALLED_APPS]
    fleet.manage("runserver", f"127.0.0.1:{port}", "--noreload", "--insecure", INSTALLED_APPS=apps)

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    until(listens)
    root, job = f"http://127.0.0.1:{port}/admin/django_zmsched/", scenes.later()
    assert_nothing_is_cut_off(page, root)
    page.goto(f"{root}job/{job.pk}/change/")
    expect(page.get_by_role("link", name="Job names")).to_be_visible()
    press(page, "Cancel"), press(page, "Confirm")
    expect(page.get_by_text("1 job was changed")).to_be_visible()
    assert page.locator("link[href*=unfold]").count() and fresh(job).state == "cancelled"
