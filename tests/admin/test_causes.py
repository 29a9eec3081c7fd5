"""A page gives the real cause, or leads to it."""

import asyncio
import threading
from datetime import timedelta

import pytest

from django_zmsched import DatabaseLeaseStore, Fixed, Limit, Scheduler, Worker, batch, bulk_job, job
from django_zmsched.models import Job, Run
from django_zmsched.reports import names, timeline, workflows
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store import db
from django_zmsched.store.limits import admission
from django_zmsched.testing import drain
from tests.admin.test_actions import confirm
from tests.admin.test_consequences import asking, dunning
from tests.admin.test_jobs import JOBS, ROOT, act, listed, text_of
from tests.app import tasks
from tests.management.test_zmsched import zmsched  # noqa: F401
from tests.support import scenes
from tests.support.parts import catalog
from tests.support.scenes import fresh
from tests.support.waiting import until

# ruff: noqa: F811


def named(name):
    return next(each for each in names.find(Cluster.read(), name) if each.name == name)


def page_of(row):
    return f"{ROOT}{row._meta.model_name}/{row.pk}/change/"


@pytest.mark.parametrize("declare", [job, bulk_job], ids=["job", "bulk"])
def test_a_timeout_is_one_failure_from_the_moment_it_happens(running, settings, declare):
    settings.ZMSCHED = {"LEASE": 0.9}
    release = threading.Event()
    hangs = declare(name="hangs", timeout=0.05, backoff=Fixed(600))(lambda item: release.wait())
    for _ in range(3):
        hangs.enqueue(1)
    worker = running(Worker([hangs], concurrency=4, on_error=lambda *args: None))
    try:
        worker.start()
        until(lambda: named("hangs").hour.failed == 3)
        assert named("hangs").error_type == "TimeoutError"
        assert Job.objects.filter(state="running").count() == 3
        if declare is job:
            until(lambda: not Job.objects.filter(attempts=0))
            assert "its handler still runs" in timeline.explain(Job.objects.first(), Cluster.read())
    finally:
        release.set()
    until(lambda: not Job.objects.filter(state="running"))
    worker.shutdown()
    assert named("hangs").hour.failed == 3


def test_a_death_without_an_error_is_the_last_error(admin_client, clock):
    scenes.dead(), clock.advance(1)
    crashed = scenes.ran(scenes.changed(tasks.fail.enqueue(), crashes=4))
    found = named("fail")
    assert (found.hour.failed, found.error_type, found.error_job_id) == (2, "crashed", crashed.pk)
    assert "fail crashed 1" in text_of(admin_client, f"{JOBS}dead/")
    scenes.changed(scenes.due(), state="dead", reason="deadlocked", finished_at=db.now())
    assert named("record").error_type == "deadlocked"


def test_a_queue_is_unhandled_only_while_a_job_waits_in_it(admin_client, zmsched, clock):
    scenes.ran(scenes.due(queue="retired")), scenes.replica(queues=["default"])
    assert named("record").handled and "not handled" not in text_of(admin_client, f"{JOBS}names/")
    assert "no replica nothing waits" in text_of(admin_client, f"{JOBS}names/", q="poison")
    scenes.later(queue="retired")
    assert "not handled retired" in text_of(admin_client, f"{JOBS}names/")
    assert zmsched("names", "record", "--json")[0]["handled"] is False


def test_a_batch_whose_callback_died_has_failed(admin_client, clock):
    then = tasks.fail.using(attempts=1).prepare()
    group = scenes.ran(batch([tasks.record.prepare("a")], then=then))

    def found(state):
        return len(admin_client.get(f"{ROOT}batch/", {"state": state}).context["rows"])

    for url in (page_of(group), f"{ROOT}batch/"):
        assert "Its callback is dead" in (page := admin_client.get(url).text)
        assert "zm-failed" in page and "zm-done" not in page
    assert (group.state, found("failed"), found("done")) == ("done", 1, 0)
    Job.objects.get(state="dead").replay()
    assert "then job, fail. pending" in text_of(admin_client, page_of(group)) and found("done") == 1


def test_a_workflow_is_timed_from_its_first_step(db, clock):
    sent = scenes.ran(dunning.enqueue())
    for seconds in (600, timedelta(days=14)):
        clock.advance(seconds), drain()
    assert [each.text.partition(",")[0] for each in timeline.entries(fresh(sent))[1:]] == [
        "Began its first step.",
        f"Resumed on {sent.replica}",
        "Done in 14 d",
    ]
    quick = job(name="quick")(lambda ctx: ctx.step("only", int))
    assert timeline.entries(scenes.ran(quick.enqueue()))[-1].text == "Done in 0 ms."


def test_the_timeline_says_who_sent_an_event(admin_client, zmsched, clock):
    sent = scenes.ran(asking.enqueue())
    confirm(admin_client, act(admin_client, "send", sent), name="other", value='"private"')
    for changed in (1, 0):
        assert zmsched("send", sent.pk, "answer", "--dedupe-key=k", "--json")["changed"] == changed
    assert [each.text for each in timeline.entries(scenes.ran(sent)) if each.event == "sent"] == [
        "The event “other” was sent, by admin in the admin.",
        "The event “answer” was sent, by the zmsched command.",
    ]
    assert sent.state == "done" and "private" not in sent.history_json


def _alone(ctx, breaks):
    for n in range(2):
        ctx.step("charge", lambda n=n: 1 / (n not in breaks()))


async def _beside_another(ctx, breaks):
    async def charges():
        for n in range(2):
            await ctx.astep("charge", lambda n=n: 1 / (n not in breaks()))

    await asyncio.gather(charges(), ctx.asleep("pause", 0))


@pytest.mark.parametrize(("at", "step"), [(0, "charge"), (1, "charge #2")])
@pytest.mark.parametrize("is_async", [False, True])
def test_the_step_that_died_is_listed_until_it_succeeds(admin_client, zmsched, at, step, is_async):
    broken = [at]

    async def beside(ctx):
        await _beside_another(ctx, broken.copy)

    handler = beside if is_async else lambda ctx: _alone(ctx, broken.copy)
    sent = scenes.ran(job(name="bills", attempts=1)(handler).enqueue())
    failed = [(str(each), how) for each, how in workflows.read(sent).steps if "raised" in how]
    assert failed == [(step, "raised ZeroDivisionError")]
    assert "raised ZeroDivisionError division by zero" in text_of(admin_client, page_of(sent))
    assert f"That was in the step “{step}”." in zmsched("explain", sent.pk).splitlines()[1]
    assert zmsched("explain", sent.pk, "--json")[0]["steps"][-1]["error_type"] == sent.error_type
    broken.clear(), sent.replay()
    assert [how for _, how in workflows.read(scenes.ran(sent)).steps if "raised" in how] == []


def test_the_step_that_timed_out_is_listed(db, clock):
    slow = job(name="slow", attempts=1, timeout=5)(
        lambda ctx: ctx.step("s", lambda: clock.advance(9))
    )
    assert [how for _, how in workflows.read(scenes.ran(slow.enqueue())).steps] == ["timed out"]


def test_an_error_outside_any_step_blames_none(db, clock):
    sent = job(name="after", attempts=1)(lambda ctx: ctx.step("fine", int) / 0).enqueue()
    assert "step" not in timeline.explain(scenes.ran(sent), Cluster.read())


def test_a_parent_leads_to_its_dead_child_among_many(admin_client, zmsched, clock):
    waiting = [tasks.record.using(delay=60).prepare(str(n)) for n in range(39)]
    children = [*waiting, tasks.fail.using(attempts=1).prepare()]
    parent = scenes.ran(job(name="many")(lambda ctx: ctx.gather("all", children)).enqueue())
    dead = Job.objects.get(state="dead")
    page = admin_client.get(page_of(parent))
    assert page.context["flow"].children[0] == dead and f"?parent={parent.pk}" in page.text
    assert len(listed(admin_client, parent=parent.pk)) == 40
    assert listed(admin_client, parent=parent.pk, state="dead") == [dead]
    assert f"jobs --parent {parent.pk}" in zmsched("explain", parent.pk)
    assert len(zmsched("jobs", "--parent", parent.pk, "--json")) == 40


def test_a_job_leads_to_its_run_and_to_the_job_that_holds_it(admin_client, zmsched, clock):
    tasks.record.schedule("tenant", cron="* * * * *", payload={"key": "a"})
    scheduler = Scheduler([tasks.record], leases=DatabaseLeaseStore())
    scheduler.tick(), clock.advance(60), scheduler.tick()
    run = Run.objects.get()
    assert page_of(run) in admin_client.get(f"{JOBS}{run.job_id}/change/").text
    assert "record:tenant" in zmsched("explain", run.job_id)

    book = job(name="book", limit=Limit("book", ordered=True))(lambda: None)
    first, second = book.enqueue(), book.enqueue()
    admission.admit(db.now(), catalog(book)), scenes.replica(jobs=["book"])
    assert page_of(first) in admin_client.get(page_of(second)).text
