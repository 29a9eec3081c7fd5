"""A question says all that its action will do, and the answer all that it has done."""

import asyncio
import io
import random
import re
from contextlib import suppress
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.db.models import Q

from django_zmsched import Failed, Fixed, Worker, batch, job
from django_zmsched.clock import current as current_clock
from django_zmsched.declare import registry
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.models import Job, Schedule
from django_zmsched.reports import timeline, workflows
from django_zmsched.store import db
from django_zmsched.store.jobs import operations
from django_zmsched.testing import drain
from tests.admin.test_actions import confirm
from tests.admin.test_jobs import JOBS, ROOT, act, text_of
from tests.admin.test_schedules import NEW, SCHEDULES
from tests.app import tasks
from tests.management.test_zmsched import refusal, zmsched  # noqa: F401
from tests.support import scenes
from tests.support.scenes import fresh

# ruff: noqa: F811
pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]
DAY = timedelta(days=1)


@job(name="dunning")
def dunning(ctx):
    ctx.sleep("notice", 600)
    ctx.sleep("grace", 14 * DAY)


@job(name="asking")
def asking(ctx, timeout=None):
    for _ in range(2):
        try:
            return ctx.receive("answer", timeout)
        except TimeoutError:
            continue
    return "lapsed"


@job(name="tree")
def tree(ctx, branches):
    """A branch is a list, for another tree, or the key of a job that is due in a minute."""
    ctx.gather(
        "all",
        [
            tree.prepare(each)
            if isinstance(each, list)
            else tasks.record.using(delay=60, dedupe_key=each).prepare(each)
            for each in branches
        ],
    )


@job(name="pays", rerun=False, attempts=1, timeout=5)
def pays(ctx, seconds):
    current_clock().advance(seconds)
    raise ValueError("declined")


def said(response):
    return " ".join(re.sub(r"<[^>]+>", " ", response.text).split())


@pytest.mark.parametrize("across", ["0", "1"])
@pytest.mark.parametrize("action", ["run", "move"])
def test_a_question_about_one_sleep_does_not_end_the_next(admin_client, clock, action, across):
    sent, typed = scenes.ran(dunning.enqueue()), {"due_at": "2026-01-14 10:20Z"}
    question = act(admin_client, action, sent, select_across=across)
    assert "Sleeping in “notice”" in question.text
    clock.advance(600), drain()
    again = confirm(admin_client, question, **typed)
    assert "1 job has moved on since" in again.text and "Sleeping in “grace”" in again.text
    assert fresh(sent).next_attempt_at == clock.now() + 14 * DAY
    assert "1 job was changed" in confirm(admin_client, again, **typed).text
    assert fresh(sent).next_attempt_at < clock.now() + DAY


@pytest.mark.parametrize(("action", "state"), [("move", "pending"), ("cancel", "cancelled")])
def test_only_a_cancel_reaches_a_job_that_moves_on_twice(admin_client, clock, action, state):
    sent = dunning.enqueue()
    question, typed = act(admin_client, action, sent), {"due_at": "2026-01-15 10:20Z"}
    drain()
    again = confirm(admin_client, question, **typed)
    assert "moved on since" in again.text
    clock.advance(600), drain()
    assert ("1 job was left" in confirm(admin_client, again, **typed).text) == (action == "move")
    assert (fresh(sent).state, sent.next_attempt_at) == (state, clock.now() + 14 * DAY)


def test_a_retry_does_not_outdate_a_question_about_a_move(admin_client, clock):
    failing = job(name="failing", backoff=Fixed(1))(lambda: 1 / 0)
    question = act(admin_client, "move", sent := scenes.ran(failing.enqueue()))
    clock.advance(1), scenes.ran(sent)
    assert "1 job was changed" in confirm(admin_client, question, due_at="2027-01-01 0:00Z").text


def test_an_answer_to_one_wait_does_not_end_the_next(admin_client, clock):
    sent = scenes.ran(asking.enqueue(60))
    question = act(admin_client, "send", sent)
    clock.advance(60), drain()
    again = confirm(admin_client, question, name="answer", value="1")
    assert "that wait has ended" in again.text and scenes.ran(sent).state == "pending"
    confirm(admin_client, again, name="answer", value="2")
    assert scenes.ran(sent).result == 2


def test_but_another_task_may_go_on_meanwhile(admin_client, clock):
    @job(name="polling")
    async def polling(ctx):
        async def poll():
            for _ in range(2):
                await ctx.asleep("tick", 60)

        return (await asyncio.gather(poll(), ctx.areceive("answer")))[1]

    question = act(admin_client, "send", sent := scenes.ran(polling.enqueue()))
    clock.advance(60), scenes.ran(sent)
    confirm(admin_client, question, name="answer", value="1"), clock.advance(60)
    assert scenes.ran(sent).result == 1


def test_cancelling_a_parent_counts_its_descendants(admin_client, clock):
    parent = scenes.ran(tree.enqueue(["a", "b", ["c", "d"], "shared"]))
    shared = tasks.record.using(dedupe_key="shared").enqueue("shared")
    question = act(admin_client, "cancel", parent)
    assert "5 unfinished children are cancelled" in question.text and "running" not in said(
        question
    )
    Job.objects.filter(dedupe_key__in="abc").update(state="running", started_at=db.now())
    again = confirm(admin_client, question)
    assert "3 jobs are running, and will be told to stop" in again.text
    answer = "That includes 5 jobs that went with their parents or children. 3 were running"
    assert f"6 jobs were changed. {answer}" in confirm(admin_client, again).text
    assert answer in LogEntry.objects.get().change_message
    assert list(Job.objects.exclude(state="cancelled")) == [shared]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("way", ["selected", "across", "command"])
def test_every_figure_agrees_with_the_table(admin_client, zmsched, monkeypatch, seed, way):
    dice = random.Random(seed)

    def branches(depth):
        return [
            branches(depth - 1) if depth and dice.random() < 0.5 else dice.choice("abcdefghijkl")
            for _ in range(dice.randint(1, 3))
        ]

    tree.enqueue(branches(2)), tree.enqueue(branches(2)), drain()
    monkeypatch.setattr(db, "BATCH", 3)
    every = list(Job.objects.order_by("pk"))
    chosen = dice.sample(every, dice.randint(1, len(every)))
    Job.objects.filter(pk__in=[each.pk for each in chosen]).update(queue="chosen")
    if way == "command":
        before = io.StringIO()
        answer = zmsched("cancel", "--all", "--queue=chosen", stderr=before)
        question = before.getvalue()
    else:
        url, across = f"{JOBS}?queue=chosen", str(int(way == "across"))
        asked = act(admin_client, "cancel", *chosen, url=url, select_across=across)
        question, answer = said(asked), said(confirm(admin_client, asked, url))
    cancelled = set(Job.objects.filter(state="cancelled"))
    assert re.search(rf"Cancelled\.? {len(cancelled)} job", answer) and "left" not in answer
    foretold = int(next(iter(re.findall(r"(\d+) unfinished child", question)), 0))
    assert foretold == len(cancelled - set(chosen))
    logged = list(LogEntry.objects.values_list("object_repr", flat=True))
    assert len(logged) == {"selected": len(chosen), "across": 1, "command": 0}[way]
    if way == "selected" and foretold and len(chosen) > 1:
        assert f"changed {len(cancelled)} jobs" in LogEntry.objects.first().change_message
    assert way != "across" or logged[0].startswith(f"{len(cancelled)} jobs matching")


def test_cancelling_a_child_or_a_batch_names_what_else_it_reaches(admin_client, zmsched):
    group = scenes.ran(batch([tree.prepare(["a", "b"])]))
    url = f"{ROOT}batch/"
    question = act(admin_client, "cancel", group, url=url)
    assert "2 unfinished children" in question.text and "gets Failed" not in question.text
    assert "1 workflow waits for what is cancelled" in zmsched("cancel", "a")
    assert "2 jobs were cancelled. That includes 1 job" in confirm(admin_client, question, url).text


def test_a_replay_counts_the_relatives_that_it_revives(admin_client, zmsched, clock):
    calls = job(name="calls")(lambda ctx: ctx.call("it", tasks.fail.using(attempts=1).prepare()))
    parent = scenes.ran(calls.enqueue())
    answer = "2 jobs were changed. That includes 1 job that went with its parent or child."
    assert answer in act(admin_client, "replay", Job.objects.get(name="fail")).text
    assert scenes.ran(parent).state == "dead"
    for name, foretold in ("calls", True), ("fail", True), ("", False):
        question = act(admin_client, "replay", url=f"{JOBS}?name={name}", select_across="1")
        assert ("1 other job is replayed" in question.text) == foretold
    assert set(Job.objects.values_list("state", flat=True)) == {"dead"}
    assert answer in zmsched("replay", parent.pk)


@pytest.mark.parametrize(
    ("enqueue", "effect", "was"),
    [
        (dunning.enqueue, "1 sleep ends at once", "from 2026-01-14 10:10:00 UTC to"),
        (lambda: asking.enqueue(3600), "times out at once", "from 2026-01-14 11:00:00"),
        (asking.enqueue, "has no timeout, and gets none", "waited with no timeout"),
    ],
)
def test_a_move_says_what_the_date_means_and_records_the_real_old_one(
    admin_client, clock, enqueue, effect, was
):
    sent = scenes.ran(enqueue())
    clock.advance(60)
    question = act(admin_client, "move", sent)
    assert "10:00:00" not in question.text
    again = confirm(admin_client, question, due_at="2026-01-01 00:00Z")
    assert effect in again.text and "runs at once" not in again.text
    confirm(admin_client, again, due_at="2026-01-01 00:00Z")
    page = text_of(admin_client, f"{JOBS}{sent.pk}/change/")
    assert was in page and "Enqueued, to run at 2026-01-14 10:00:00" in page


def test_a_moved_wait_with_no_timeout_shows_no_deadline(admin_client, zmsched, clock):
    sent = scenes.ran(asking.enqueue())
    assert "has no timeout, and gets none" in zmsched("move", sent.pk, "--due-at=2026-02-01 0:00Z")
    page = text_of(admin_client, f"{JOBS}{sent.pk}/change/")
    assert "the event “answer”, with no timeout. Send an event Cancel" in page
    assert "2026-02-01" not in text_of(admin_client, JOBS) + zmsched("jobs")
    clock.advance(400 * DAY)
    assert scenes.ran(sent).waits_for == "receive:answer"


def test_a_move_names_the_sleep_of_a_workflow_that_is_being_retried(zmsched):
    sent = scenes.changed(scenes.ran(dunning.enqueue()), waits_for=None, attempts=1)
    assert "1 sleep ends at once" in zmsched("move", sent.pk, "--due-at=2026-01-01 0:00Z")
    assert scenes.ran(sent).waits_for == "sleep:grace"


@pytest.mark.parametrize("column", ["waits_json", "progress_json"])
def test_a_damaged_workflow_can_be_seen_and_cancelled(admin_client, zmsched, column):
    sent = scenes.changed(scenes.ran(dunning.enqueue()), **{column: "{bad"})
    sleeping = "Sleeping in “notice” until 2026-01-14 10:10"
    assert sleeping in text_of(admin_client, f"{JOBS}{sent.pk}/change/")
    assert sleeping in zmsched("explain", sent.pk)
    confirm(admin_client, act(admin_client, "cancel", sent))
    assert fresh(sent).state == "cancelled"


def test_a_step_that_failed_once_is_not_listed_as_failed_long_after(zmsched, clock, monkeypatch):
    divisors = [1, 0]

    @job(name="lengthy", backoff=Fixed(1))
    def long(ctx):
        ctx.step("first", lambda: 1 / divisors.pop())
        ctx.step("second", int), ctx.sleep("rest", 600)

    monkeypatch.setattr(workflows, "STEPS", 2)
    sent = scenes.ran(long.enqueue())
    clock.advance(5)
    assert [step.name for step, _ in workflows.read(scenes.ran(sent)).steps] == ["second", "rest"]


def test_a_run_that_was_told_to_stop_is_not_said_to_have_stopped():
    @job(name="heedless")
    def heedless(ctx):
        operations.cancel(Q(pk=ctx.job_id))
        tasks.note("written all the same")

    text = timeline.entries(scenes.ran(heedless.enqueue()))[-1].text
    assert "told to stop" in text and "may have run on" in text and "aborted" not in text


def test_a_job_that_may_have_had_its_effect_is_not_run_again_unwarned(admin_client, zmsched):
    declined, timed_out = scenes.ran(pays.enqueue(0)), scenes.ran(pays.enqueue(10))
    warning = "1 job has rerun=False and may have had its effect"
    assert (timed_out.reason, timed_out.error_type) == ("attempts-exhausted", "TimeoutError")
    assert "Find out whether it had its effect" in zmsched("explain", timed_out.pk)
    assert "Find out" not in zmsched("explain", declined.pk)
    assert warning in act(admin_client, "replay", select_across="1").text
    assert warning in act(admin_client, "replay", timed_out).text and fresh(timed_out).finished
    assert "1 job was changed" in act(admin_client, "replay", declined).text
    assert warning in zmsched("replay", timed_out.pk)

    parent = scenes.ran(job(name="payer")(lambda ctx: ctx.call("it", pays.prepare(10))).enqueue())
    assert warning in act(admin_client, "replay", parent).text
    running = scenes.changed(pays.enqueue(0), state="running", crashes=100)
    assert warning in act(admin_client, "move", running).text


def test_a_child_that_a_replay_leaves_alone_is_not_warned_of(admin_client):
    @job(name="forgiving", attempts=1)
    def forgiving(ctx):
        with suppress(Failed):
            ctx.call("it", pays.prepare(10))
        raise ValueError

    assert "1 job was changed" in act(admin_client, "replay", scenes.ran(forgiving.enqueue())).text


def test_an_edit_leaves_a_payload_alone_that_it_did_not_touch(admin_client, monkeypatch):
    @job(name="invoice")
    def invoice(tenant: int, ref: str): ...

    monkeypatch.setitem(registry.project().jobs, "invoice", spec_of(invoice))
    row = invoice.schedule("x", cron="@daily", payload={"tenant": "007", "ref": None})
    url, stored = f"{SCHEDULES}{row.pk}/change/", row.payload_json
    confirm(admin_client, admin_client.get(url), url, cron="0 * * * *", payload=stored)
    assert (fresh(row).cron, row.payload_json) == ("0 * * * *", stored)


def test_an_edit_conflict_shows_where_long_payloads_differ(admin_client):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    url, long = f"{SCHEDULES}{row.pk}/change/", "y" * 400
    opened = admin_client.get(url)
    tasks.record.schedule("x", cron="@daily", payload={"key": f"{long}theirs"})
    refused = confirm(admin_client, opened, url, cron="@daily", payload=f'{{"key": "{long}mine"}}')
    assert "ytheirs" in (said := refused.context["form"].non_field_errors()[1]) and "ymine" in said


def test_an_edit_conflict_names_each_field_that_differs(admin_client):
    row = tasks.record.schedule("x", cron="@daily", payload={"key": "a"})
    url, typed = f"{SCHEDULES}{row.pk}/change/", {"cron": "@daily", "payload": '{"key": "a"}'}
    opened = admin_client.get(url)
    tasks.record.schedule("x", cron="@daily", expires=5400, payload={"key": "b"})
    _, *differences = confirm(admin_client, opened, url, **typed).context["form"].non_field_errors()
    assert differences == [
        "Expires: 1 h 30 min is stored, and you have none.",
        'Payload: “{"key":"b"}” is stored, and you have “{"key":"a"}”.',
    ]


@pytest.mark.django_db(transaction=True)
def test_what_is_typed_reaches_the_handler_as_annotated(
    admin_client, zmsched, refusal, monkeypatch
):
    got = []

    @job(name="invoice")
    def invoice(period: timedelta, count: int = 1):
        got.append((period, count))

    monkeypatch.setitem(registry.project().jobs, "invoice", spec_of(invoice))
    typed = NEW | {"job": "invoice", "cron": "", "every": "1 00:30:00"}
    refused = admin_client.post(
        f"{SCHEDULES}add/", typed | {"payload": '{"period": 1, "count": "x"}'}
    )
    assert "must be int, not" in said(refused)
    assert "arguments: period: timedelta, count: int (optional)" in said(refused)
    saved = admin_client.post(
        f"{SCHEDULES}add/", typed | {"payload": '{"period": "5m"}'}, follow=True
    )
    assert 'value="1 d 30 min"' in saved.text
    assert Schedule.objects.get().payload_json == '{"period":{"$zmsched":["timedelta",0,300,0]}}'
    assert "(invoice takes period: timedelta" in refusal("enqueue", "invoice", '{"period": []}')[1]
    zmsched("enqueue", "invoice", '{"period": "1h", "count": "2"}'), Worker([invoice]).run_once()
    assert got == [(timedelta(hours=1), 2)]
