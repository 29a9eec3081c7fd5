"""The overview, the job pages, and what holds for every page."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import path

from django_zmsched import batch, enqueue_many
from django_zmsched.admin import register
from django_zmsched.models import Job, LimitKey, PausedQueue, Sample
from django_zmsched.reports import jobs, queues, traffic
from django_zmsched.store import db
from tests.app import tasks
from tests.support import scenes
from tests.support.scenes import SECRET, fresh

ROOT = "/admin/django_zmsched/"
JOBS = f"{ROOT}job/"
pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]

site = admin.AdminSite(name="ops")
register(site)
urlpatterns = [path("ops/", site.urls)]


def text_of(client, url=ROOT, **query):
    response = client.get(url, query)
    assert response.status_code == 200
    return " ".join(re.sub(r"<[^>]+>", " ", response.text).split())


def listed(client, **query):
    return [job for job, _ in client.get(JOBS, query).context["rows"]]


def act(client, action, *rows, url=JOBS, **data):
    selected = [row.pk for row in rows]
    return client.post(url, {"action": action, "_selected_action": selected, **data}, follow=True)


@pytest.fixture
def staff(client, django_user_model):
    def log_in(*codenames):
        user = django_user_model.objects.create_user("-".join(codenames) or "none", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def pages():
    """Every page, below the site's root."""
    job, run = scenes.dead(dedupe_key="<script>x</script>"), scenes.run(error=SECRET)
    stored = tasks.record.schedule("<i>a", cron="@daily", payload={"key": SECRET})
    members = batch([tasks.record.prepare(SECRET)])
    scenes.held_lease("a/b_c")
    lists = [
        "",
        "job/",
        "job/dead/",
        "job/names/",
        "schedule/",
        "run/",
        "lease/",
        "batch/",
        "limitkey/",
    ]
    rows = [job, run, stored, scenes.coded_schedule(), members]
    details = [f"{row._meta.model_name}/{row.pk}/change/" for row in rows]
    return [f"django_zmsched/{page}" for page in lists + details]


def test_pages_need_a_permission(pages, staff):
    client = staff()
    assert {client.get(f"/admin/{page}").status_code for page in pages} == {403, 404}


def test_data_needs_its_own_permission(pages, staff):
    views = [f"view_{model}" for model in ("job", "schedule", "run", "lease", "batch", "limitkey")]
    client = staff(*views, "change_schedule")
    assert [page for page in pages if SECRET in text_of(client, f"/admin/{page}")] == []
    client = staff(*views, "view_job_data")
    showing = [page for page in pages if SECRET in text_of(client, f"/admin/{page}")]
    assert [page.split("/")[1] for page in showing] == ["job", "job", "run", "schedule"]


def test_without_the_permission_for_jobs_the_overview_gives_way_to_a_menu(staff):
    client = staff("view_lease")
    assert "Overview" not in text_of(client, f"{ROOT}lease/") + (menu := text_of(client))
    assert "Scheduler Refresh Leases" in menu and "replica" not in menu


def test_pages_work_on_a_custom_site_and_keep_text_as_text(pages, admin_client, settings):
    settings.ROOT_URLCONF = __name__
    for page in pages:
        response = admin_client.get(f"/ops/{page}")
        assert response.status_code == 200
        assert not re.search(r'"/admin/|<script>|<i>a|<style| style=', response.text), page


def test_pages_read_the_write_alias(pages, admin_client, settings):
    class ReadsElsewhere:
        def db_for_read(self, model, **hints):
            return "missing" if model._meta.app_label == "django_zmsched" else None

    settings.DATABASE_ROUTERS = [ReadsElsewhere()]
    assert {admin_client.get(f"/admin/{page}").status_code for page in pages} == {200}


def test_overview_says_whether_work_flows(admin_client):
    assert "No replica is running" in text_of(admin_client)
    scenes.replica()
    assert "Work is flowing. Replicas working: 1 of 1." in text_of(admin_client)


def test_overview_names_each_problem(admin_client, clock):
    scenes.dead()
    scenes.replica(trouble="a handler is stuck")
    scenes.replica("web-2", silent=True)
    scenes.changed(scenes.due(), state="running", replica="web-2")
    scenes.due("unknown")
    scenes.due(queue="mail", delay=60)  # Nobody promotes it, and it counts as due all the same.
    clock.advance(300)
    text = text_of(admin_client)
    assert "Work is flowing" not in text
    for problem in [
        "Replica web-1 is in trouble: a handler is stuck.",
        "Replica web-2 has been silent for 10 min.",
        "1 job is claimed by a replica that has stopped beating.",
        "No live replica handles unknown on queue default, with 1 due.",
        "Queue mail is behind: its oldest due job has waited 4 min.",
        "1 job died in the last day.",
    ]:
        assert problem in text


def test_overview_counts_relayed_jobs(admin_client):
    scenes.replica()
    scenes.changed(scenes.due(), state="running", replica="web-1")
    for _ in range(2):
        scenes.changed(scenes.due(), state="published", replica="web-1")
    assert "Claimed, not published 1 Published, not picked up 2" in text_of(admin_client)


def test_charts_add_up_the_replicas(admin_client):
    now = db.now()
    for replica, ago, lags in ("a", 0, {"0.01": 90}), ("b", 0, {"1": 8, "inf": 2}), ("a", 90, {}):
        minute = now - timedelta(minutes=ago)
        Sample.objects.create(minute=minute, replica=replica, done=50, failed=1, lags=lags)
    points, _ = traffic.over("hour", now + timedelta(seconds=59.9))
    assert (points[-1].at, points[-1].done) == (now, 100)
    text = text_of(admin_client)
    assert "100 jobs done" in text
    assert "10 ms median 1 s p95 1 d p99" in text
    assert "150 jobs done" in text_of(admin_client, period="day")


def test_counts_are_capped_and_lists_read_no_payload(admin_client, monkeypatch):
    monkeypatch.setattr(jobs, "LIST_CAP", 60)
    monkeypatch.setattr(queues, "CAP", 70)
    enqueue_many(tasks.record.using(delay=n + 1).prepare(str(n)) for n in range(120))
    with CaptureQueriesContext(connection) as queries:
        assert "Later 70+" in text_of(admin_client)
        assert "Jobs 60+" in text_of(admin_client, JOBS)
    assert not any("payload_json" in query["sql"] for query in queries)
    paged = [job for page in (1, 2, 3) for job in listed(admin_client, state="pending", p=page)]
    assert paged == list(Job.objects.order_by("due_at"))


@pytest.mark.only("postgresql")
def test_queries_of_jobs_can_use_the_partial_indexes(pages, admin_client):
    filters = [*(f"state={state}" for state in jobs.STATES), "q=key", "limit_key=crm:7"]
    with CaptureQueriesContext(connection) as queries:
        for url in [*(f"/admin/{page}" for page in pages), *(f"{JOBS}?{f}" for f in filters)]:
            admin_client.get(url)
    of_jobs = {each["sql"] for each in queries if 'FROM "django_zmsched_job"' in each["sql"]}
    assert len(of_jobs) > 20
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL enable_seqscan = off")
        for sql in of_jobs:
            cursor.execute(f"EXPLAIN {sql}")
            assert "Seq Scan on django_zmsched_job" not in str(cursor.fetchall()), sql


def test_search_and_filters(admin_client):
    dead = scenes.dead(correlation_id="request-1")
    keyed, due = scenes.later(dedupe_key="Renewal 42 "), scenes.due(queue="mail")
    for query, expected in [
        ({}, [due, keyed, dead]),
        ({"q": f" {keyed.pk} "}, [keyed]),
        ({"q": "Renewal 42 "}, [keyed]),
        ({"q": "renewal 42 "}, []),
        ({"q": "request-1"}, [dead]),
        ({"q": "fai"}, [dead]),
        ({"state": "pending"}, [due, keyed]),
        ({"state": "dead", "error": dead.error_type}, [dead]),
        ({"state": " Later"}, [keyed]),
        ({"state": "retrying"}, []),
        ({"error": dead.error_type.lower(), "name": "fail ", "queue": " "}, [dead]),
        ({"queue": "mail", "name": "record"}, [due]),
    ]:
        assert listed(admin_client, **query) == expected, query


@pytest.mark.parametrize("query", ["state=x", "batch=x", f"q={'x' * 1001}"], ids=lambda q: q[:7])
def test_a_bad_filter_is_refused_and_not_ignored(admin_client, query):
    job, url = scenes.later(), f"{JOBS}?{query}"
    page = admin_client.get(url)
    assert page.context["rows"] == [] and " must " in str(*page.context["messages"])
    assert act(admin_client, "cancel", url=url, select_across="1", post="yes").status_code == 400
    assert admin_client.get(JOBS, {"q": "\0"}).status_code == 400
    assert fresh(job).state == "pending"


def test_a_pruned_job_leads_to_the_list(admin_client):
    assert "may have been pruned" in admin_client.get(f"{JOBS}x/change/", follow=True).text


def test_timeline(admin_client, clock):
    job = tasks.fail.using(dedupe_key="k", delay=3600).enqueue()
    tasks.fail.move("k", due_at=db.now())
    scenes.ran(job)
    url = f"{JOBS}{job.pk}/change/"
    assert "Being retried: attempt 1 raised" in text_of(admin_client, url)
    clock.advance(120)
    scenes.ran(job).cancel()
    events = [entry.event for entry in admin_client.get(url).context["entries"]]
    assert events == ["enqueued", "moved", "failed", "failed", "dead", "cancel-too-late"]


def test_actions_change_selected_jobs_and_are_logged(admin_client):
    dead, cancelled, hurried, moved = scenes.dead(), *(scenes.later() for _ in range(3))
    act(admin_client, "replay", dead, moved)
    assert "applies to 1 job" in act(admin_client, "cancel", cancelled).text
    act(admin_client, "cancel", cancelled, post="yes")
    act(admin_client, "run", hurried, post="yes")
    assert "has no time zone" in act(admin_client, "move", moved, due_at="2027-03-01 09:00").text
    act(admin_client, "move", moved, due_at="2027-03-01 09:00 +01:00")
    assert (fresh(dead).state, fresh(cancelled).state) == ("pending", "cancelled")
    assert fresh(hurried).stage == "ready"
    assert fresh(moved).due_at == datetime(2027, 3, 1, 8, tzinfo=UTC)
    logged = LogEntry.objects.order_by("pk").values_list("object_id", flat=True)
    assert list(logged) == [str(job.pk) for job in (dead, cancelled, hurried, moved)]


def test_an_action_on_all_that_match_asks_first(admin_client, monkeypatch):
    monkeypatch.setattr(db, "BATCH", 2)
    spared, url = scenes.later(), f"{JOBS}?queue=mail"
    for _ in range(5):
        scenes.later(queue="mail")
    question = act(admin_client, "cancel", url=url, select_across="1").text
    assert "5 jobs. That is every job that matches (queue: mail)" in question
    assert not Job.objects.filter(state="cancelled")
    act(admin_client, "cancel", url=url, select_across="1", post="yes")
    assert list(Job.objects.exclude(state="cancelled")) == [spared]
    assert LogEntry.objects.get().object_repr == "5 jobs matching ?queue=mail"
    assert "5 jobs matching" in text_of(admin_client, "/admin/")


def test_an_action_needs_a_post_and_the_permission(staff):
    job = scenes.later()
    assert act(staff("view_job"), "cancel", job).status_code == 403
    staff("change_job").get(JOBS, {"action": "cancel", "_selected_action": job.pk, "post": "yes"})
    assert fresh(job).state == "pending"


def test_an_action_returns_only_to_this_site(admin_client):
    data = {"action": "pause_queue", "queue": "mail", "next": "//example.com/"}
    assert admin_client.post(JOBS, data).url == JOBS


def test_pause_and_resume_a_queue(admin_client):
    job = scenes.due()
    assert "paused, with 1 due" in act(admin_client, "pause_queue", queue="default", next=ROOT).text
    assert scenes.ran(job).state == "pending"
    act(admin_client, "resume_queue", queue="default")
    assert (scenes.ran(job).state, PausedQueue.objects.count()) == ("done", 0)


def test_dead_jobs_are_grouped(admin_client):
    for _ in range(3):
        error = scenes.dead().error_type
    crashed = scenes.changed(scenes.dead(), error_type="", reason="crashed")
    groups = admin_client.get(f"{JOBS}dead/").context["groups"]
    assert {group.error_type: str(group.tally) for group in groups} == {error: "3", "": "1"}
    assert listed(admin_client, state="dead", error="-") == [crashed]


def test_only_the_newest_dead_jobs_are_counted(admin_client, clock, monkeypatch):
    monkeypatch.setattr(jobs, "DEAD_CAP", 2)
    for _ in range(5):
        scenes.dead()
        clock.advance(1)
    assert " 3+ " in text_of(admin_client, f"{JOBS}dead/")


def test_limits(admin_client):
    LimitKey.objects.create(key="crm:7", policy="running=2", idle_at=db.now())
    held = [scenes.changed(scenes.due(), stage="held", limit_key=f"crm:{n}") for n in (8, 7, 7)]
    assert re.search(r"crm:7 running=2 0 2 .* crm:8 0 1", text_of(admin_client, f"{ROOT}limitkey/"))
    assert "limit crm:7 (running=2)" in text_of(admin_client, f"{JOBS}{held[1].pk}/change/")


def test_a_batch_shows_its_progress_and_can_be_cancelled(admin_client):
    members = [tasks.record.prepare("a"), tasks.fail.using(attempts=1).prepare()]
    members.append(tasks.record.using(delay=60).prepare("b"))
    group = scenes.ran(batch(members, on_failure=tasks.record.prepare("failed")))
    text = text_of(admin_client, f"{ROOT}batch/{group.pk}/change/")
    assert "2 / 3" in text
    assert "dead attempts-exhausted" in text
    act(admin_client, "cancel", group, url=f"{ROOT}batch/", post="yes")
    assert [job.state for job in group.jobs] == ["done", "dead", "cancelled"]
    assert scenes.ran(group).state == "failed"
