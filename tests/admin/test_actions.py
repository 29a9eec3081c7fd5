"""An action does what the operator saw and meant, once, and says who did it."""

import re
from datetime import timedelta
from html import unescape

import pytest
from django.core.management import call_command

from django_zmsched import batch, enqueue_many
from django_zmsched.admin import job_actions
from django_zmsched.models import Job, Lease, Replica, Schedule
from django_zmsched.reports import jobs, timeline
from django_zmsched.store import db
from django_zmsched.store.jobs import claims
from django_zmsched.store.schedules import runs
from tests.admin.test_jobs import JOBS, ROOT, act, text_of
from tests.admin.test_schedules import LEASES, NEW, SCHEDULES
from tests.app import tasks
from tests.support import scenes
from tests.support.scenes import fresh

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]


def hidden(response):
    """What a browser would post of the page's last form."""
    form, fields = response.text.rpartition('<form method="post"')[2], {}
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form):
        fields.setdefault(name, []).append(unescape(value))
    return fields


def confirm(client, question, url=JOBS, **typed):
    return client.post(url, {**hidden(question), **typed}, follow=True)


def test_running_a_far_date_asks_first_and_names_the_jobs(admin_client):
    far, near = scenes.later(dedupe_key="renewal:42"), scenes.due(delay=60)
    act(admin_client, "run", near)
    question = act(admin_client, "run", far)
    assert "early, by up to 400 d" in question.text and "renewal:42" in question.text
    assert (fresh(near).stage, fresh(far).stage) == ("ready", "later")
    confirm(admin_client, question)
    assert fresh(far).stage == "ready"


def test_all_that_match_is_counted_in_full_and_takes_in_no_latecomer(admin_client, monkeypatch):
    monkeypatch.setattr(jobs, "LIST_CAP", 2)
    url, done = f"{JOBS}?queue=mail", scenes.ran(scenes.due(queue="mail"))
    elsewhere = scenes.later()
    enqueue_many(tasks.record.using(queue="mail", delay=60).prepare("a") for _ in range(60))
    question = act(admin_client, "cancel", url=url, select_across="1")
    assert "applies to 60 jobs" in question.text and "and 50 more" in question.text
    late = [scenes.later(queue="mail"), scenes.changed(elsewhere, queue="mail")]
    Job.objects.filter(due_at__lt=db.now() + timedelta(hours=1), state="pending").first().cancel()
    answer = confirm(admin_client, question, url).text
    assert "59 jobs were changed" in answer and "1 job was left" in answer
    assert [fresh(each).state for each in (*late, done)] == ["pending", "pending", "done"]


def test_replay_counts_only_the_dead(admin_client):
    scenes.dead(), scenes.later(), scenes.later()
    assert "applies to 1 job." in act(admin_client, "replay", select_across="1").text


def test_too_many_jobs_are_refused_with_their_count(admin_client, monkeypatch):
    monkeypatch.setattr(job_actions, "MOST", 2)
    scenes.later(), scenes.later(), scenes.later()
    assert "3 jobs match" in act(admin_client, "cancel", select_across="1", post="yes").text
    assert not Job.objects.filter(state="cancelled")


def test_a_form_that_is_sent_twice_is_done_once_and_answered_alike(admin_client):
    scenes.later()
    question = act(admin_client, "cancel", select_across="1")
    assert all("1 job was changed" in confirm(admin_client, question).text for _ in "12")

    form = admin_client.get(f"{SCHEDULES}add/")
    for _ in range(2):
        assert "was saved" in confirm(admin_client, form, f"{SCHEDULES}add/", **NEW).text

    row = Schedule.objects.get()
    act(admin_client, "run", row, url=SCHEDULES, once="1")
    Schedule.objects.update(run_requested=False)  # As a replica that has run it would.
    act(admin_client, "run", row, url=SCHEDULES, once="1")
    assert not fresh(row).run_requested


def test_moving_warns_of_a_past_date_and_of_a_run(admin_client):
    job = scenes.due()
    claims.claim("web-1", "default", ["record"], 1)
    question = act(admin_client, "move", job)
    assert "1 job is running, and will be told to stop" in question.text
    again = confirm(admin_client, question, due_at="2025-01-14 9:30Z")
    assert "1 job runs at once" in again.text and fresh(job).state == "running"
    confirm(admin_client, again, due_at="2025-01-14 9:30Z")
    assert fresh(job).due_at.year == 2025


def test_a_release_spares_a_later_run_of_the_same_holder(admin_client):
    first = scenes.held_lease()
    question = act(admin_client, "release", Lease.objects.get(), url=LEASES)
    runs.report(first.id, "done", "", db.now())
    second = scenes.held_lease()
    assert "no longer held" in confirm(admin_client, question, LEASES).text
    assert (fresh(second).outcome, Lease.objects.get().released) == ("running", False)


def test_a_second_tab_does_not_silently_undo_the_first(admin_client):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    url, typed = f"{SCHEDULES}{row.pk}/change/", {"payload": '{"key": "a"}'}
    one, two = admin_client.get(url), admin_client.get(url)
    confirm(admin_client, one, url, cron="@hourly", **typed)
    refused = confirm(admin_client, two, url, cron="@weekly", **typed)
    assert "Somebody has changed" in refused.text and fresh(row).cron == "@hourly"
    [version] = re.findall(r'name="version" value="(\w+)"', refused.text)
    admin_client.post(url, {"cron": "@weekly", "version": version, **typed})
    assert fresh(row).cron == "@weekly"


@pytest.mark.parametrize("callback", [None, tasks.fail])
def test_cancelling_a_batch_names_it_and_promises_only_what_it_has(admin_client, callback):
    group = batch([tasks.record.prepare("a")], on_failure=callback and callback.prepare())
    text = act(admin_client, "cancel", group, url=f"{ROOT}batch/").text
    assert f"Batch {group.pk} of record" in text
    assert ("Then fail is enqueued" if callback else "No callback is enqueued") in text


def test_a_timeline_names_who_asked_and_keeps_the_run_that_was_cut_short(admin_client, clock):
    job, replica = scenes.later(dedupe_key="k"), scenes.replica()
    tasks.record.move("k", due_at=db.now() + timedelta(days=1))
    call_command("zmsched", "run", "k", verbosity=0)
    claims.claim(replica.name, "default", ["record"], 1), clock.advance(5)
    Replica.objects.update(progress={str(job.pk): [3, 10]})
    act(admin_client, "cancel", select_across="1", post="yes")
    moved, hurried, started, cancelled = (each.text for each in timeline.entries(fresh(job))[1:])
    assert moved.endswith("by code.") and hurried.endswith("by the zmsched command.")
    assert started.startswith("Started on web-1")
    assert "by admin in the admin" in cancelled and "after 5 s. It had got to 3 of 10" in cancelled
    assert "Cancelled on request, by admin" in text_of(admin_client, f"{JOBS}{job.pk}/change/")


@pytest.mark.parametrize("action", ["move", "cancel"])
def test_a_job_that_has_started_since_the_question_is_asked_about_again(admin_client, action):
    job, typed = scenes.due(), {"due_at": "2030-01-01 09:00Z"}
    question = act(admin_client, action, job)
    claims.claim("web-1", "default", ["record"], 1)
    again = confirm(admin_client, question, **typed)
    assert "will be told to stop" in again.text and fresh(job).state == "running"
    confirm(admin_client, again, **typed)
    assert fresh(job).state != "running"
