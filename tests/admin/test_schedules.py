"""The pages of schedules, runs and leases."""

import io
import json
import re
import sys
from datetime import timedelta
from functools import partial
from io import StringIO

import pytest
from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.contrib.auth.models import Permission
from django.core.management import call_command

from django_zmsched import DatabaseLeaseStore, Scheduler, Worker, job, payloads
from django_zmsched.declare import jobspec, registry
from django_zmsched.models import Job, Lease, Run, Schedule
from django_zmsched.reports import crons
from django_zmsched.store import db
from django_zmsched.store.jobs import claims, lifecycle
from django_zmsched.store.schedules import runs
from tests.admin.test_jobs import ROOT, act, staff, text_of  # noqa: F401
from tests.app import tasks
from tests.declare.test_roundtrip import NOON, Open
from tests.declare.test_shapes import taking
from tests.support import scenes
from tests.support.costs import statements
from tests.support.scenes import fresh

SCHEDULES, RUNS, LEASES = f"{ROOT}schedule/", f"{ROOT}run/", f"{ROOT}lease/"
NEW = {"job": "record", "name": "tenant-42", "cron": "0 9 * * mon", "payload": '{"key": "a"}'}
pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]


def test_states(admin_client):
    scenes.replica(schedules={"active": "f", "disabled": "f", "paused": "f"}, local={"cache": "x"})
    for name in ("active", "inert", "paused"):
        scenes.coded_schedule(name)
    scenes.coded_schedule("disabled", enabled=False)
    broken = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    Schedule.objects.filter(pk=broken.pk).update(name="broken", cron="x", error="bad", fire_at=None)
    Schedule.objects.filter(name="paused").update(paused=True)
    response = admin_client.get(SCHEDULES)
    rows = response.context["rows"]
    assert [each.state for each in rows] == [each.row.name for each in rows]
    assert [each.row.name for each in rows if each.next_at] == ["active"]
    assert response.context["local"] == [("cache", "x", 1)]
    assert "Schedule broken is broken" in text_of(admin_client)


def test_a_schedule_shows_its_next_instants_and_why_one_did_not_run(admin_client):
    scenes.replica(schedules={"nightly": "f"})
    row = scenes.coded_schedule(time_zone="Europe/Berlin")
    scenes.run(outcome="missed", count=3)
    text = text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")
    assert [day for day in range(14, 22) if f"01-{day} 02:30:00 CET" in text] == [*range(15, 20)]
    assert "No replica could start it within the tolerance." in text


def test_an_edited_payload_wins_over_its_note(admin_client, monkeypatch):
    spec = jobspec.spec_of(typed := taking(Open)[0])
    monkeypatch.setitem(registry.project().jobs, "typed", spec)
    row = typed.schedule("x", cron="@daily", payload={"value": Open(at=NOON)})
    edited = row.payload_json.replace("2027", "2028", 1).replace("null", "7", 1)
    admin_client.post(f"{SCHEDULES}{row.pk}/change/", {"cron": "@daily", "payload": edited})
    got = spec.handler.loaded(payloads.decode(fresh(row).payload_json))["value"]
    assert got.model_dump(exclude_unset=True) == {"anything": 7, "at": NOON.replace(year=2028)}


@pytest.mark.once
def test_words_follow_our_rule_for_days(monkeypatch):
    pytest.importorskip("cron_descriptor")
    assert crons.describe("@daily") == "At 00:00"
    assert crons.describe("0 30 2 * * *") == "At 02:30"
    either = crons.describe("0 9 13 * FRI")
    assert either == "At 09:00, on day 13 of the month; or: At 09:00, only on Friday"
    assert "or:" not in crons.describe("0 9 */2 * FRI")
    monkeypatch.setitem(sys.modules, "cron_descriptor", None)
    assert crons.describe("@daily") == ""
    assert "django-zmsched[describe]" in crons.describe_needs()


@pytest.mark.parametrize(
    ("change", "why"),
    [({"job_name": "gone"}, "is gone from the code"), ({"payload_json": "{}"}, "missing argument")],
)
def test_a_stored_schedule_that_a_deploy_left_behind_is_broken(admin_client, change, why):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    assert admin_client.get(SCHEDULES).context["rows"][0].state == "active"
    Schedule.objects.update(**change)
    assert admin_client.get(SCHEDULES).context["rows"][0].state == "broken"
    assert why in text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")


def test_pause_resume_and_run_now(admin_client):
    row = scenes.coded_schedule()
    assert "It is gone from the code" in act(admin_client, "run", row, url=SCHEDULES).text
    scenes.replica(schedules={"nightly": "f"})
    act(admin_client, "pause", row, url=SCHEDULES)
    assert fresh(row).paused
    act(admin_client, "resume", row, url=SCHEDULES)
    act(admin_client, "run", row, url=SCHEDULES)
    assert (fresh(row).paused, row.run_requested, LogEntry.objects.count()) == (False, True, 3)


def test_preview_add_edit_and_delete(admin_client):
    data = {**NEW, "time_zone": "Asia/Tokyo"}
    preview = admin_client.post(f"{SCHEDULES}add/", {**data, "_preview": ""})
    assert "2026-01-19 09:00:00 JST" in preview.text
    assert not Schedule.objects.exists()
    url = admin_client.post(f"{SCHEDULES}add/", data).url
    row = Schedule.objects.get(name="record:tenant-42", cron="0 9 * * MON")
    assert "already has a schedule" in admin_client.post(f"{SCHEDULES}add/", data).text
    admin_client.post(url, {"every": "90", "time_zone": "UTC", "payload": '{"key": "b"}'})
    assert (fresh(row).cron, row.every) == ("", timedelta(seconds=90))
    assert row.payload_json == '{"key":"b"}'
    admin_client.post(f"{SCHEDULES}{row.pk}/delete/")
    assert not Schedule.objects.exists()
    flags = LogEntry.objects.order_by("pk").values_list("action_flag", flat=True)
    assert list(flags) == [ADDITION, CHANGE, DELETION]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"job": "os.system"}, "not one of the available choices"),
        ({"cron": "61 * * * *"}, "minute field"),
        ({"cron": ""}, "either a cron expression, a rule or an interval"),
        ({"time_zone": "Mars/Base"}, "Mars/Base"),
        ({"tolerance": "0"}, "tolerance must be a positive duration, not 0 s"),
        ({"expires": "-5"}, "not -5 s"),
        ({"payload": "{"}, "line 1 column 2"),
        ({"payload": "[]"}, "payload must be"),
        ({"payload": '{"kye": 1}'}, "takes no argument"),
    ],
)
def test_a_bad_definition_is_refused(admin_client, change, complaint):
    assert complaint in admin_client.post(f"{SCHEDULES}add/", NEW | change).text
    assert not Schedule.objects.exists()


def test_without_the_data_permission_an_edit_keeps_the_payload(client, django_user_model):
    user = django_user_model.objects.create_user("operator", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="change_schedule"))
    client.force_login(user)
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    client.post(f"{SCHEDULES}{row.pk}/change/", {"cron": "@hourly", "payload": '{"key": "b"}'})
    assert (fresh(row).cron, row.payload_json) == ("@hourly", '{"key":"a"}')
    assert client.post(f"{SCHEDULES}add/", NEW).status_code == 403
    assert client.post(f"{SCHEDULES}{row.pk}/delete/").status_code == 403


def test_an_edit_keeps_what_the_payloads_note_says(admin_client):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    noted = payloads.encode(payloads.Noted({"key": "a"}, {"key": {"member": 1}}), "payload")
    Schedule.objects.update(payload_json=noted)
    assert "&quot;note&quot;" in admin_client.get(f"{SCHEDULES}{row.pk}/change/").text
    admin_client.post(f"{SCHEDULES}{row.pk}/change/", {"cron": "@hourly", "payload": noted})
    assert (fresh(row).cron, row.payload_json) == ("@hourly", noted)


def test_a_schedule_of_the_code_cannot_be_edited(admin_client):
    url = f"{SCHEDULES}{scenes.coded_schedule().pk}"
    assert admin_client.post(f"{url}/change/", NEW).status_code == 403
    assert admin_client.post(f"{url}/delete/").status_code == 403


def test_runs_are_filtered(admin_client):
    wanted, *_ = scenes.run("a", "failed"), scenes.run("a", "done"), scenes.run("b", "failed")
    response = admin_client.get(f"{ROOT}run/", {"name": "a", "outcome": "failed"})
    assert [each.run for each in response.context["stories"]] == [wanted]


def test_leases(admin_client, clock):
    store = DatabaseLeaseStore()
    for key, seconds in ("a", 60), ("b", 10), ("c", 60):
        store.acquire(key, "web-1", timedelta(seconds=seconds))
    store.release("c", "web-1")
    clock.advance(15)
    text = text_of(admin_client, LEASES)
    for row in "a held web-1 45 s", "b expired web-1 ended 5 s ago", "c released web-1":
        assert row in text


def test_a_forced_release_fences_the_holder_that_was_shown(admin_client):
    run, lease = scenes.held_lease(), Lease.objects.get()
    act(admin_client, "release", lease, url=LEASES, holder="web-0", post="yes")
    assert not fresh(lease).released
    act(admin_client, "release", lease, url=LEASES, holder="web-1", post="yes")
    assert (fresh(lease).released, fresh(run).outcome) == (True, "lost")
    assert not runs.fence(run.id, 60)


def test_a_schedules_page_has_its_whole_definition_with_nothing_rounded(admin_client):
    chosen = {"every": 88200, "tolerance": 3601.5, "jitter": 90061, "expires": 172801}
    row = tasks.record.schedule("x", payload={"key": "a"}, **chosen)
    text = text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")
    for fact in (
        *("every 1 d 30 min", "Tolerance 1 h 1.5 s", "Jitter 1 d 1 h 1 min 1 s"),
        *("Expires 2 d 1 s", "Queue default", "Priority 0"),
    ):
        assert fact in text
    assert "Every 1 d 30 min" in text_of(admin_client, SCHEDULES)
    assert "every 1 d 30 min" in zmsched("schedules")


def test_a_link_to_one_schedule_or_its_runs_lists_no_other(admin_client):
    for name in ("tenant-4", "tenant-42"):
        tasks.record.schedule(name, cron="@daily", payload={"key": "a"})
    scenes.run("record:tenant-42")
    for page in (SCHEDULES, RUNS):
        assert "tenant-42" not in text_of(admin_client, page, name="record:tenant-4")
    assert "tenant-42" in text_of(admin_client, RUNS, name="tenant-4")


def zmsched(*arguments):
    call_command("zmsched", *arguments, stdout=(out := StringIO()))
    return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()


def fire(task, clock, times=1):
    """Lets a schedule over this job fire, and returns the page of its first run."""
    task.schedule("x", cron="* * * * *")
    scheduler = Scheduler([task], leases=DatabaseLeaseStore())
    for _ in range(times):
        scheduler.tick(), clock.advance(60), scheduler.tick()
    return f"{RUNS}{Run.objects.get(outcome='enqueued').pk}/change/"


def test_a_durable_run_gives_the_times_and_the_replica_of_its_job(admin_client, clock):
    url = fire(task := job(name="nap")(lambda ctx: ctx.sleep("night", 30)), clock)
    text = text_of(admin_client, url)
    assert "Its job is waiting to run" in text and "Enqueued 2026-01-14 10:01:00" in text
    assert not re.search("Finished|Replica|started", text)
    Worker([task]).run_once()
    assert "has begun, and now sleeps or waits. Sleeping in “night”" in text_of(admin_client, url)
    assert "nap:x waiting" in text_of(admin_client, RUNS, outcome="waiting")
    clock.advance(40), Worker([task]).run_once()
    worker, scheduler = Job.objects.get().replica, Run.objects.get().replica
    assert f"Replica {worker} Last started" in (text := text_of(admin_client, url))
    assert "Finished 2026-01-14 10:01:40" in text
    for listed in text_of(admin_client, RUNS), zmsched("schedules", "nap"):
        assert worker in listed and scheduler not in listed
    Job.objects.all().delete()
    assert not re.search("Finished|Replica|/job/.*/change", admin_client.get(url).text)


def test_a_relayed_run_names_the_worker_and_not_the_relay(admin_client, clock):
    url = fire(job(name="far")(lambda: None), clock)
    claims.claim("relay-1", "default", ["far"], 1), Job.objects.update(started_at=None)
    assert "is claimed by a replica, and has yet to start" in text_of(admin_client, url)
    lifecycle.publish(sent := Job.objects.get(), clock.now(), 60), sent.save()
    assert "published to the broker, and not yet picked up" in text_of(admin_client, url)
    assert "relay-1" not in text_of(admin_client, RUNS)
    lifecycle.pick_up(sent, clock.now(), "celery-1"), sent.save()
    assert "running celery-1" in text_of(admin_client, RUNS)


def test_the_job_that_blocks_is_linked_from_everywhere_but_only_for_its_viewers(staff, clock):  # noqa: F811
    fire(job(name="slow")(lambda: None), clock, times=17)
    blocker, row = Job.objects.get().pk, Schedule.objects.get()
    skipped = f"{RUNS}{Run.objects.latest('scheduled_for').pk}/change/"
    own, link = f"{SCHEDULES}{row.pk}/change/", f"{ROOT}job/{blocker}/change/"
    client = staff("view_schedule", "view_run", "view_job")
    assert [client.get(url).text.count(link) for url in (own, skipped, RUNS)] == [16, 1, 17]
    assert own in client.get(skipped).text and own in client.get(RUNS).text
    client = staff("view_run")
    for url in skipped, RUNS:
        assert link not in (page := client.get(url).text) and own not in page
    assert "no live replica handles" not in text_of(client, skipped)
    [shown] = zmsched("schedules", "slow:x", "--json")
    assert shown["blocked_by"] == shown["runs"][0]["blocked_by"]
    assert f"No instant runs until it has. (job {blocker})" in zmsched("schedules")


def test_pages_ask_no_more_for_many_runs_than_for_one(admin_client, clock):
    def costs():
        pages = RUNS, LEASES, f"{SCHEDULES}{Schedule.objects.earliest('pk').pk}/change/"
        asking = [partial(admin_client.get, page) for page in pages]
        return [statements(each) for each in (*asking, partial(zmsched, "schedules"))]

    fire(task := job(name="slow")(lambda: None), clock, times=2)
    scenes.held_lease(), costs()
    few, scheduler = costs(), Scheduler([task], leases=DatabaseLeaseStore())
    for n in range(5):
        task.schedule(str(n), cron="* * * * *"), scenes.held_lease(str(n))
        clock.advance(60), scheduler.tick()
    assert costs() == few


def test_a_schedule_that_no_replica_runs_says_so(admin_client):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    page = admin_client.get(f"{SCHEDULES}{row.pk}/change/").text
    assert 'zm-warning"><span>No replica is running this schedule' in page


def test_a_run_that_the_last_release_recorded_as_lost_gives_its_own_reason(staff):  # noqa: F811
    scenes.run(outcome="lost", error="its lease was released by hand", started_at=db.now())
    assert "Its lease was released by hand." in text_of(staff("view_run"), RUNS)


@pytest.mark.parametrize(
    ("others", "pause", "said"),
    [
        (0, 90, "web-1 rests for 1 min 30 s. No other replica can fire the schedule"),
        (0, None, "alone until it is restarted. No other replica"),
        (1, 90, "Another replica may start the next instant."),
    ],
)
def test_the_question_before_a_release_says_what_follows(admin_client, others, pause, said):
    for name in ["web-1", "web-2"][: 1 + others]:
        scenes.replica(name, schedules={"nightly": "f"}, resume_after=pause)
    scenes.coded_schedule(), scenes.held_lease()
    assert said in act(admin_client, "release", Lease.objects.get(), url=LEASES).text
    out = io.StringIO()
    call_command("zmsched", "release", "nightly", stdout=out)
    assert said in out.getvalue()
