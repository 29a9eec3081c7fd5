"""Sending tasks, and reading their states and results."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import structlog
from celery import chord, group
from django.db import transaction

from tests.differential.project import celery_app, tasks
from tests.support.waiting import until

from .listing import scenario


def naive_utc(**from_now):
    return datetime.now(UTC).replace(tzinfo=None) + timedelta(**from_now)


@scenario("tasks", "packed", "threads")
def values(stage):
    args = Decimal("1.5"), datetime(2027, 1, 1, tzinfo=UTC), UUID(int=1), (1, 2), {1: "\0🙂"}
    yield "typed", stage.run("typed", tasks.echo, *args)
    odd = {"*": 1, "$celery": 2, "ctx": 3}
    yield "odd names", stage.run("odd", tasks.echo, 0, kwargs=odd, shadow="other", priority=3)
    yield "pickled", stage.run("pickled", tasks.total, {1, 2}, serializer="pickle")
    yield "own serializer", stage.run("own", tasks.total, range(4), serializer="reversed")


@scenario("tasks", "packed", "threads")
def failures(stage):
    yield "raised", stage.run("raised", tasks.add, 1, None, link_error=tasks.errback.s())
    yield "expected", stage.run("expected", tasks.expected)
    stage.run("with a task as errback", tasks.add, 1, None, link_error=tasks.errback_task.s())
    yield "errback as a task", stage.hear("errback task")


@scenario("tasks", "packed")
def retries(stage):
    yield "recovers", stage.run("recovers", tasks.flaky, 2)
    yield "gives up", stage.run("gives up", tasks.flaky, 9)
    yield "automatic", stage.run("automatic", tasks.automatic)


@scenario("tasks")
def naive_dates(stage):
    """The project's zone is ahead of UTC, so a date that is read in it comes hours too early."""
    yield "past", stage.run("past", tasks.echo, eta=naive_utc(hours=-1))
    yield "retry", stage.run("retry", tasks.retries_at, "2020-01-01T00:00")
    yield "not expired", stage.run("not expired", tasks.echo, expires=naive_utc(hours=1))
    yield "expired", stage.run("expired", tasks.echo, expires=naive_utc(hours=-1))
    stage.hear("task_revoked", "expired")


@scenario("tasks")
def queues(stage):
    for label, route in {
        "default": {},
        "named": {"queue": "mail"},
        "by key": {"exchange": "feeds", "routing_key": "feed.import"},
    }.items():
        yield label, stage.run(label, tasks.delivery, **route)[1]
    yield "retried", stage.run("retried", tasks.routed, queue="mail")


@scenario("tasks", "packed")
def canvas(stage):
    def add(label, *args):
        return tasks.add.s(*args).set(task_id=stage.id(label))

    def total(label):
        return tasks.total.s().set(task_id=stage.id(label))

    yield "chain", stage.outcome((add("first", 1, 1) | add("second", 1)).delay())
    both = group(add("left", 1, 1), add("right", 2, 2)).delay()
    yield "group", [stage.outcome(each) for each in both.results]
    # A single member, since the body's parent is the member that happens to end last.
    yield "chord", stage.outcome(chord([add("member", 1, 1)], total("body")).delay())
    broken = chord([add("bad member", 1, None)], total("no body").on_error(tasks.errback.s()))
    body = broken.delay()
    try:
        body.get(60)
    except Exception as error:
        yield "broken chord raises", type(error).__name__
    yield "broken chord", stage.outcome(body)
    stage.hear("errback", "no body")
    yield "replaced", stage.run("replaced", tasks.replaced, 1)
    stage.send("linking", tasks.add, 1, 1, link=add("linked", 5))
    stage.hear("task_postrun", "linked")


@scenario("tasks", "packed")
def states(stage):
    result = stage.send("reports", tasks.reports, "report")
    stage.at("report-started")
    until(lambda: result.state == "STARTED")
    yield "started", sorted(result.info)
    stage.open("report-started")
    until(lambda: result.state == "PROGRESS")
    yield "progress", result.info
    stage.open("report")
    yield "end", stage.outcome(result)

    ignored = stage.send("ignores", tasks.ignores)
    stage.hear("task_postrun", "ignores")
    until(lambda: ignored.state != "PENDING")
    yield "ignored", [ignored.state, ignored.info]

    aborted = stage.send("abortable", tasks.abortable, "abort")
    until(lambda: aborted.state == "PROGRESS")
    aborted.abort()
    yield "is aborted", aborted.is_aborted()
    stage.open("abort")
    yield "saw it", stage.outcome(aborted)


@scenario("tasks")
def aborting_early(stage):
    aborted = tasks.abortable.delay("abort early", reports_last=True)
    stage.at("abort early"), aborted.abort(), stage.open("abort early")
    yield "saw it", stage.outcome(aborted)


@scenario("tasks")
def large(stage):
    try:
        yield "sent", stage.outcome(tasks.echo.delay("x" * 2**20))[0]
    except ValueError as error:
        yield "sent", type(error).__name__


@scenario("tasks")
def results(stage):
    sent = celery_app.send_task("forgettable", task_id=stage.id("ignored"))
    stage.hear("task_postrun", "ignored"), stage.settle()
    yield "ignored state", sent.state
    yield "ignored value", sent.result
    yield "unstorable", stage.run("unstorable", tasks.unstorable)


@scenario("tasks", "threads")
def waiting(stage):
    refused = stage.send("refused", tasks.waits, False)
    yield "refused", stage.outcome(refused)
    stage.hear("task_postrun", "refused-other")
    yield "allowed", stage.run("allowed", tasks.waits, True)


@scenario("tasks")
def rollbacks(stage):
    sent = {"plain": tasks.add, "singleton": tasks.singleton, "once": tasks.once}
    with transaction.atomic():
        results = {name: task.delay(*[1] * (1 + (name == "plain"))) for name, task in sent.items()}
        results["immediate"] = tasks.alert.delay()
        transaction.set_rollback(True)
    for name in ("singleton", "once", "immediate"):
        yield name, stage.outcome(results[name])
    stage.settle()
    yield "plain", results["plain"].state
    again = tasks.singleton.delay(1)
    yield "lock is free", [again.id != results["singleton"].id, stage.outcome(again)]
    yield "other lock is free", stage.outcome(tasks.once.delay(1))


@scenario("tasks")
def project(stage):
    hidden = celery_app.send_task("only in the URLconf", task_id=stage.id("hidden"))
    yield "found", stage.outcome(hidden)
    with structlog.contextvars.bound_contextvars(request_id="r1"):
        yield "request id", stage.run("logged", tasks.request_id)
    yield "event", stage.run("event", tasks.sends_event)
    yield "declared late", stage.outcome(celery_app.send_task("declared late"))
    yield "flag of a bootstep", stage.hear("flag")[0]
    yield "own node answers", stage.run("pings", tasks.pings_its_node)
    stage.hear("timer")
