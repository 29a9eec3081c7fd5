"""Each page says what is so, in one language, and offers only links that its reader can follow."""

import re
from datetime import UTC, datetime, timedelta
from html import unescape
from urllib.parse import urljoin

import pytest
from django.contrib.auth.models import Permission

from django_zmsched import Limit, batch, enqueue_many, job
from django_zmsched.models import Job, LimitKey, Run, Schedule
from django_zmsched.reports import names, queues, reading, timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store import db, pruning
from django_zmsched.store.jobs import claims, operations
from django_zmsched.store.limits import admission
from django_zmsched.testing import drain
from tests.admin.test_jobs import JOBS, ROOT, act, listed, pages, staff, text_of  # noqa: F401
from tests.admin.test_schedules import NEW, SCHEDULES
from tests.app import tasks
from tests.support import scenes
from tests.support.parts import catalog
from tests.support.scenes import SECRET, fresh

# ruff: noqa: F811
pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]


@pytest.mark.once
def test_with_any_one_permission_every_link_can_be_followed(pages, staff):
    scenes.replica(schedules={"nightly": "f"})
    called_back = scenes.ran(batch([tasks.record.prepare("a")], then=tasks.record.prepare("b")))
    scenes.run(outcome="enqueued", job_id=called_back.callback_id)
    scenes.changed(scenes.due(), stage="held", limit_key="crm:7")
    LimitKey.objects.create(key="crm:7", idle_at=db.now())
    Schedule.objects.filter(job_name="record").update(error="bad", fire_at=None)
    followed = 0
    for permission in Permission.objects.filter(content_type__app_label="django_zmsched"):
        client, seen = staff(permission.codename), set()
        starts = [*(f"/admin/{page}" for page in pages), f"{SCHEDULES}add/"]
        starts += [f"{SCHEDULES}{Schedule.objects.get(job_name='record').pk}/delete/"]
        line = [url for url in starts if client.get(url).status_code == 200]
        for url in line:
            response = client.get(url, follow=True)
            assert response.status_code == 200, (permission.codename, url)
            followed += 1
            for link in re.findall(r'href="([^"#]+)"', response.text.partition('id="zm"')[2]):
                link = urljoin(url, unescape(link))
                # One of each kind, since the filters combine without end.
                if (kind := re.sub(r"=[^&]*", "", link)) not in seen:
                    seen.add(kind), line.append(link)
    assert followed > 100


def test_saving_with_the_permission_to_add_alone_ends_on_a_page(staff):
    client = staff("add_schedule", "view_job_data")
    response = client.post(f"{SCHEDULES}add/", NEW, follow=True)
    assert response.status_code == 200 and "was saved" in response.text


@pytest.mark.parametrize("language", ["de", "he"])
def test_pages_stay_in_one_language(pages, admin_client, settings, language):
    def ours():
        found = [admin_client.get(f"/admin/{page}").text.partition('id="zm"')[2] for page in pages]
        assert all(each.startswith(' lang="en" dir="ltr"') for each in found)
        # Cron descriptions are in the reader's language on purpose.
        return [re.sub(r"<bdi>.*?</bdi>|<[^>]+>|[.,]", "", each).split() for each in found]

    english = ours()
    settings.LANGUAGE_CODE = language
    assert ours() == english


def test_a_dead_jobs_headline_has_its_message_for_those_who_may_see_it(staff):
    url = f"{JOBS}{scenes.dead().pk}/change/"
    assert f"raised ValueError: {SECRET}." in text_of(staff("view_job", "view_job_data"), url)
    assert "raised ValueError." in text_of(staff("view_job"), url)


def test_a_durable_run_shows_how_its_job_stands_and_can_be_found_by_that(admin_client):
    ends = {"dead": scenes.dead(), "done": scenes.ran(scenes.due())}
    ends |= {"retrying": scenes.ran(tasks.fail.enqueue()), "pending": scenes.later()}
    made = {end: scenes.run(outcome="enqueued", job_id=each.pk) for end, each in ends.items()}
    shown = [each.run for each in admin_client.get(f"{ROOT}run/").context["stories"]]
    assert {run.ending: run for run in shown} == made
    for end in ("dead", "done", "retrying"):
        found = admin_client.get(f"{ROOT}run/", {"outcome": end, "name": "NIGHT"}).context
        assert [each.run for each in found["stories"]] == [made[end]]


def test_a_batch_stays_true_after_pruning_and_leads_to_its_callback(admin_client, clock):
    group = batch([tasks.record.prepare("a")] * 9, on_failure=tasks.record.prepare("b"))
    url = f"{ROOT}batch/{group.pk}/change/"
    claims.claim("web-1", "default", ["record"], 2)
    assert len(listed(admin_client, batch=group.pk, state="unfinished")) == 9
    act(admin_client, "cancel", group, url=f"{ROOT}batch/", post="yes")
    assert url in admin_client.get(f"{JOBS}{scenes.ran(group).callback_id}/change/").text
    group.jobs.delete()
    text = text_of(admin_client, url)
    assert "It ended with 0 done, 0 dead and 9 cancelled" in text and "Done 0" in text
    assert "Pruned 9" in text and "its on_failure job, record" in text
    for query, count in ({"q": "RECO"}, 1), ({"q": group.pk}, 1), ({"state": "open"}, 0):
        assert len(admin_client.get(f"{ROOT}batch/", query).context["rows"]) == count


def test_work_does_not_flow_while_every_queue_is_paused(admin_client):
    scenes.replica(), operations.pause_queue("default")
    assert "No job starts, because every queue is paused" in text_of(admin_client)
    scenes.due(queue="mail")
    assert "Work is flowing" not in text_of(admin_client)


@pytest.mark.parametrize(
    ("limit", "scene", "cause"),
    [
        ({"rate": "1/h"}, "ran", "The rate is used up until 2026-01-14 11:00:00 UTC"),
        ({"running": 1}, "running", "1 job is running."),
        ({"running": 1}, "paused", "keeps the room: it is due, and its queue, first, is paused."),
        ({"running": 1}, "due", "keeps the room: it is due, and waits for a free slot."),
    ],
)
def test_a_held_job_says_what_holds_it(limit, scene, cause):
    sync = job(name="sync", limit=Limit("crm", **limit))(lambda: None)
    sync.using(queue="first").enqueue()
    held = sync.enqueue()
    admission.admit(db.now(), catalog(sync))
    {
        "ran": drain,
        "running": lambda: claims.claim("web-1", "first", ["sync"], 1),
        "paused": lambda: operations.pause_queue("first"),
    }.get(scene, list)()
    scenes.replica(jobs=["sync"])
    assert cause in timeline.explain(fresh(held), Cluster.read())


def test_a_request_to_run_says_what_holds_it_and_hides_no_delay(admin_client, clock):
    row = tasks.record.schedule("x", cron="* * * * *", payload={"key": "a"})
    clock.advance(300)
    assert "No live replica runs this schedule" in act(admin_client, "run", row, url=SCHEDULES).text
    clock.advance(20)
    assert "overdue A request to run it has waited 20 s." in text_of(admin_client, SCHEDULES)

    scenes.replica(schedules={"nightly": "f"})
    row, run = scenes.coded_schedule(), scenes.held_lease()
    Schedule.objects.update(last_run_id=run.pk)
    assert "has not ended" in act(admin_client, "run", row, url=SCHEDULES).text
    Run.objects.update(outcome="lost", finished_at=db.now())
    assert "waits out RESUME_AFTER until" in text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")


@pytest.mark.parametrize("when", [{"cron": "0 9 * * *"}, {"every": "3600"}], ids=str)
def test_the_preview_is_what_saving_keeps_jitter_included(admin_client, clock, when):
    url = admin_client.post(f"{SCHEDULES}add/", {**NEW, "cron": "", **when}).url
    clock.advance(600)
    typed = {"payload": NEW["payload"], "jitter": "900", **when}
    preview = admin_client.post(url, {**typed, "_preview": ""}).context["preview"]["instants"]
    assert not Schedule.objects.get().jitter
    saved = admin_client.post(url, typed, follow=True).context["schedule"]
    assert preview == saved.upcoming and preview[0] == saved.row.fire_at != saved.row.next_at


def test_a_form_says_all_that_is_wrong_at_once_in_its_own_words(admin_client):
    wrong = {"cron": "", "every": "60", "catch_up": "all", "tolerance": "0", "payload": "{"}
    form = admin_client.post(f"{SCHEDULES}add/", NEW | wrong | {"name": ""}).context["form"]
    assert set(form.errors) == {"name", "catch_up", "tolerance", "payload"}
    assert not re.search(r"_|@", " ".join(e for each in form.errors.values() for e in each))


@pytest.mark.parametrize(
    "typed", ["2028-06-01 9:30Z", "2028/6/1 9:30 utc", "2028-06-01T11:30+2", "2028-6-1 11:30 UTC+2"]
)
def test_dates_as_people_type_them(typed):
    assert reading.read_instant(typed) == datetime(2028, 6, 1, 9, 30, tzinfo=UTC)


def test_the_name_filter_takes_part_of_a_name_and_prefers_a_whole_one(admin_client):
    whole, longer = scenes.due("mail"), scenes.due("Mail.send")
    assert listed(admin_client, name="mail") == [whole]
    assert listed(admin_client, name="AIL") == [longer, whole]
    assert listed(admin_client, name="m%l") == []


def test_no_group_of_dead_jobs_is_hidden_and_the_largest_is_first(admin_client):
    for n in [0, 0, *range(60)]:
        scenes.changed(scenes.due(f"name {n}"), state="dead", finished_at=db.now())
    first, second = (admin_client.get(f"{JOBS}dead/", {"p": p}).context["groups"] for p in (1, 2))
    assert (first[0].name, len(first), len(second)) == ("name 0", 50, 10)


def test_one_queues_backlog_does_not_falsify_anothers_count(monkeypatch, clock):
    monkeypatch.setattr(queues, "CAP", 5)
    scenes.ran(scenes.due(queue="small")), clock.advance(1)
    for queue, count, delay in ("large", 8, 60), ("small", 3, 90), ("large", 8, 0):
        enqueue_many([tasks.record.using(queue=queue, delay=delay).prepare("a")] * count)
    drain()
    counts = {each.name: each.counts for each in queues.census(Cluster.read()).queues}
    assert [str(counts[queue]["later"]) for queue in ("large", "small")] == ["5+", "3"]
    assert str(counts["small"]["done"]) == "?"


def test_job_names_say_what_is_failing_slow_or_unhandled(admin_client, clock):
    scenes.ran(scenes.due()), clock.advance(7200)
    scenes.ran(scenes.due()), scenes.ran(scenes.due()), (dead := scenes.dead())
    scenes.due("stored only", queue="mail", delay=60), scenes.replica()
    found = {each.name: each for each in names.find(Cluster.read())}
    record, fail, stored = (found[name] for name in ("record", "fail", "stored only"))
    assert (record.hour.done, record.day.done, record.day.run_times.total()) == (2, 3, 3)
    assert (fail.hour.failed, fail.error_job_id, next(iter(found))) == (1, dead.pk, "fail")
    assert (record.handled, stored.handled, stored.queues) == (True, False, {"mail"})
    assert f"ValueError: {SECRET}" in text_of(admin_client, f"{JOBS}names/")
    clock.advance(timedelta(days=3)), sum(pruning.prune())
    assert not names.NameSample.objects.exists() and Job.objects.exists()


def test_an_error_does_not_quote_a_payload_to_those_who_may_not_see_it(staff):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    Schedule.objects.update(payload_json=f'["{SECRET}"]')
    text = staff("change_schedule").post(f"{SCHEDULES}{row.pk}/change/", {"cron": "@daily"}).text
    assert "does not fit the job" in text and SECRET not in text
