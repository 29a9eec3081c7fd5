"""Jobs that put a marker into everything that can be stored. Each marker says where it went."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from celery import chord
from django.db import transaction

from django_zmsched import Failed, Fixed, batch, bulk_job, enqueue, enqueue_many, job
from django_zmsched.models import Job, Replica, Schedule
from tests.support.waiting import until

from .adopted import app

PLACES = {
    *("argument", "metadata", "result", "detail", "live detail", "error", "earlier error"),
    *("typed", "unstorable", "by name", "many", "replaced", "debounced", "atomic", "marked"),
    *("async", "isolated", "step", "atomic step", "step error", "event", "unread event"),
    *("child", "child result", "child error", "clean-up", "then", "on_failure", "inherited"),
    *("item", "item result", "item error", "call error", "schedule"),
    *("task", "task result", "task error", "task retry", "task state", "member"),
}


def mark(stem, place):
    assert place in PLACES
    return f"{stem}:{place}:"


@dataclass
class Passport:
    number: str


@job(name="echo")
def echo(value=None):
    return value


@job(name="typed")
def typed(passport: Passport) -> Passport:
    return passport


@job(name="alarm")
def alarm(ctx, job_id):
    return sorted(ctx.metadata)


@job(name="reports")
def reports(ctx, stem):
    ctx.progress(1, 2, {"at": mark(stem, "live detail")})
    until(lambda: Job.objects.get(pk=ctx.job_id).progress_detail)
    ctx.progress(2, 2, {"at": mark(stem, "detail")})
    return mark(stem, "result")


@job(name="fails", attempts=2, backoff=Fixed(0), on_failure=alarm)
def fails(ctx, stem, place="error"):
    raise ValueError(mark(stem, place if ctx.last_attempt else "earlier error"))


@job(name="unstorable")
def unstorable(stem):
    return {mark(stem, "unstorable"): object()}


@job(name="atomic", atomic=True)
def atomic(stem):
    return mark(stem, "atomic")


@job(name="marked")
def marked(ctx, stem):
    with transaction.atomic():
        ctx.mark_done()
    return mark(stem, "marked")


@job(name="async")
async def asynchronous(ctx, stem):
    steps = (ctx.astep(each, lambda: mark(stem, "async")) for each in "ab")
    return await asyncio.gather(*steps)


@job(name="isolated", isolated=True)
def isolated(ctx, stem):
    return ctx.step("step", lambda: mark(stem, "isolated"))


@job(name="child")
def child(stem, argument):
    return mark(stem, "child result")


@job(name="flow")
def flow(ctx, stem):
    def refuse():
        raise KeyError(mark(stem, "step error"))

    ctx.on_cancel("undo", echo.prepare(mark(stem, "clean-up")))
    ctx.step("step", lambda: mark(stem, "step"))
    ctx.step("atomic", lambda: mark(stem, "atomic step"), atomic=True)
    with suppress(Failed):
        ctx.step("refused", refuse, throws=KeyError)
    children = [child.prepare(stem, mark(stem, "child")), fails.prepare(stem, "child error")]
    ctx.gather("children", children, return_exceptions=True)
    assert ctx.receive_any("event", "other") == ("event", mark(stem, "event"))
    ctx.receive("never")


@bulk_job(name="items", attempts=1, backoff=Fixed(0))
def items(pairs):
    stem = pairs[0][0]
    if len(pairs) > 2:
        raise ValueError(mark(stem, "call error"))
    return [
        mark(stem, "item result") if ok else KeyError(mark(stem, "item error"))
        for _, ok, _ in pairs
    ]


@app.task(name="task", bind=True)
def task(self, stem, argument):
    if not self.request.retries:
        self.update_state(state="WORKING", meta={"at": mark(stem, "task state")})
        raise self.retry(args=[stem, mark(stem, "task retry")], countdown=0)
    return mark(stem, "task result")


@app.task(name="task.fails")
def task_fails(stem):
    raise ValueError(mark(stem, "task error"))


@app.task(name="task.echo")
def task_echo(value):
    return value


def store_everything(stem):
    """Make each kind of job, see it to its end, and check that what comes back is plain."""

    def m(place):
        return mark(stem, place)

    with transaction.atomic():  # So the items share a call.
        bulk = [items.enqueue([stem, ok, m("item")]) for ok in (True, False, True)]
    later = echo.using(dedupe_key=stem, delay=600)
    later.enqueue()
    debounced = echo.using(debounce_key=stem, delay=0)
    debounced.using(delay=600).enqueue()
    results = {
        echo.using(metadata={"who": m("metadata")}).enqueue(m("argument")): m("argument"),
        typed.enqueue(Passport(m("typed"))): Passport(m("typed")),
        enqueue("echo", {"value": m("by name")}): m("by name"),
        later.using(replace=True, delay=0).enqueue(m("replaced")): m("replaced"),
        debounced.enqueue(m("debounced")): m("debounced"),
        atomic.enqueue(stem): m("atomic"),
        marked.enqueue(stem): m("marked"),
        asynchronous.enqueue(stem): [m("async")] * 2,
        isolated.enqueue(stem): m("isolated"),
        bulk[0]: m("item result"),
        (reporter := reports.enqueue(stem)): m("result"),
    }
    enqueue_many([echo.prepare(m("many")), echo.prepare(1)])
    batch(
        [child.prepare(stem, 0)],
        then=echo.prepare(m("then")),
        on_failure=echo.prepare(m("on_failure")),
    )
    failed = fails.using(metadata={"who": m("inherited")}).enqueue(stem)
    lacking, waiting = unstorable.enqueue(stem), flow.enqueue(stem)
    waiting.send("event", m("event")), waiting.send("unread", m("unread event"))
    sent = task.delay(stem, m("task")), task_fails.delay(stem)
    joined = chord([task_echo.s(m("member"))], task_echo.s()).delay()

    assert {each: each.wait(30).result for each in results} == results
    assert failed.wait(30).error_message == m("error") and m("error") in failed.error
    assert m("earlier error") in failed.history[0]["traceback"]
    assert m("item error") in bulk[1].wait(30).error_message
    assert m("unstorable") in lacking.wait(30).why_no_result
    assert sent[0].get(30) == m("task result") and joined.get(30) == [m("member")]
    assert sent[1].get(30, propagate=False).args == (m("task error"),)
    until(lambda: Job.objects.get(pk=waiting.pk).waits_for == "receive:never")
    assert [step.result for step in waiting.steps[1:3]] == [m("step"), m("atomic step")]
    waiting.cancel()
    echo.schedule(stem, every=3600, payload={"value": m("schedule")})
    Schedule.objects.filter(job_name="echo").update(run_requested=True, fire_at=waiting.due_at)
    wanted = {m("clean-up"), m("then"), m("schedule")}
    done = Job.objects.filter(name="echo", state="done")
    until(lambda: wanted <= {each.result for each in done.all()})
    assert reporter.progress_detail == {"at": m("detail")}
    assert not Replica.objects.exclude(trouble="").exists()
