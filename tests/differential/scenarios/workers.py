"""The pool, remote control, the `celery` command, beat, and shutting down."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

from celery import beat
from health_check.contrib.celery import Ping

from django_zmsched.store.schedules import cursors
from tests.differential.project import celery_app, tasks, trace
from tests.support.waiting import until

from .listing import scenario


def ask(command, *args):
    [answer] = getattr(celery_app.control.inspect(limit=1, timeout=30), command)(*args).values()
    return answer


def listed(requests):
    shown = ("id", "name", "type", "args", "kwargs", "acknowledged")
    return [[sorted(each), *map(each.get, shown)] for each in requests]


@scenario("tasks")
def isolation(stage):
    both = [stage.send(name, tasks.keeps_to_itself, name, "both") for name in ("acme", "zenith")]
    stage.at("both", times=2), stage.open("both")
    yield "globals", [*map(stage.outcome, both)]


@scenario("tasks", "threads")
def surroundings(stage):
    yield "thread and loop", stage.run("looks", tasks.surroundings)


def processes(stage, *endings):
    """Return for each task the number of the process that it ran in."""
    for place, then in enumerate(endings):
        stage.run(str(place), tasks.process, then)
    pids = stage.notes("process")
    return [sorted(set(pids), key=pids.index).index(each) for each in pids]


@scenario("single", "recycled", "hungry")
def children(stage):
    yield "processes", processes(stage, None, "fails", None, "grows", None)


@scenario("single")
def one_at_a_time(stage):
    first = stage.send("first", tasks.held, "first")
    stage.at("first")
    low, second = stage.send("revoked", tasks.echo), stage.send("second", tasks.echo, 2)
    until(lambda: len(ask("reserved")) == 2)
    yield "active", listed(ask("active"))
    yield "reserved", sorted(listed(ask("reserved")))
    yield "queried", {id: said[0] for id, said in ask("query_task", first.id, second.id).items()}
    low.revoke(), celery_app.control.ping(limit=1), stage.open("first")
    stage.hear("task_revoked", "revoked")
    yield "ends", [*map(stage.outcome, (first, low, second))]


@scenario("single")
def inspecting(stage):
    at = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=30)
    stage.send("dated", tasks.add, 1, 2, eta=at.replace(tzinfo=None))
    [dated] = until(lambda: ask("scheduled"))
    yield "scheduled", [datetime.fromisoformat(dated["eta"]) == at, listed([dated["request"]])]
    yield "ping", ask("ping")
    yield "registered", ask("registered")
    yield "queues", [[each["name"], each["routing_key"]] for each in ask("active_queues")]
    yield "concurrency", ask("stats")["pool"]["max-concurrency"]
    yield "has totals", "total" in ask("stats")
    yield "health check", asyncio.run(Ping(celery_app, timedelta(seconds=30), 1).get_result()).error
    try:
        yield "other commands", celery_app.control.pool_grow(0)
    except NotImplementedError:
        yield "other commands", "raise"


@scenario("single")
def command_line(stage):
    sent = stage.celery("call", "add", "--args=[1, 2]")
    yield "call", stage.outcome(celery_app.AsyncResult(sent))
    yield "result", stage.celery("result", sent)
    yield "status", stage.celery("status", "--timeout=5").splitlines()[-1]
    [dated] = json.loads(stage.celery("inspect", "scheduled", "--json", "--timeout=5")).values()
    yield "inspect", [each["request"]["id"] for each in dated]
    yield "a live worker keeps its dates", stage.celery("purge", "--force")


@scenario("single")
def other_queues(stage):
    sent = tasks.echo.apply_async(queue="gpu")
    stage.run("after it", tasks.echo), stage.settle()
    yield "state", sent.state


@scenario("single")
def rates(stage):
    sent = [tasks.limited.delay() for _ in range(2)]
    stage.outcome(sent[0]), stage.run("after them", tasks.echo), stage.settle()
    yield "at once", sum(each.ready() for each in sent)


@scenario("recycled")
def purging(stage):
    stage.stop_worker()
    sent = [tasks.echo.delay(), tasks.echo.apply_async(countdown=999)]
    tasks.echo.apply_async(queue="gpu")
    yield "command", stage.celery("purge", "--force")
    yield "other queue", stage.celery("purge", "--force", "--queues=gpu")
    tasks.echo.delay()
    yield "method", celery_app.control.purge()
    yield "nobody answers", celery_app.control.inspect(timeout=0.1).ping()
    for priority in (9, 0, 3):
        tasks.lines_up.apply_async([priority], priority=priority)
    stage.start_worker()
    yield "what was sent afterwards, by priority", stage.hear("in line", times=3)
    yield "states", [each.state for each in sent]


@scenario("shutdown")
def stopping(stage):
    early = stage.send("early", tasks.held, "early")
    late = tasks.held_late.delay("late")
    stage.at("early"), stage.at("late")
    stage.worker.terminate()
    stage.hear("worker_shutting_down")
    if stage.is_adopted:  # This is how we know that the grace is over.
        until(lambda: "late" in stage.notes("left"))
    stage.open("early"), stage.open("late")
    yield "exit status", stage.worker.wait(60)
    yield "early", [early.state, early.result]
    yield "late", late.state

    heard = [each for each in trace.read() if each["about"] == "worker"]
    for pid, where in {stage.worker.pid: "main", heard_in_child(stage): "child"}.items():
        yield f"signals in {where}", [each["what"] for each in heard if each["said"] == pid]
    stage.hear("bootstep stopped"), stage.start_worker()
    yield "late in the end", stage.outcome(late)


def heard_in_child(stage):
    """Return the process that ended last. It has run the task that was waited for."""
    return stage.notes("worker_process_shutdown")[-1]


@scenario("shutdown")
def crashing(stage):
    sent = tasks.held.delay("crash")
    stage.at("crash"), stage.crash_worker(), stage.start_worker(), stage.settle()
    yield "state", sent.state


@scenario("beat")
def entries(stage):
    stage.start_beat()
    for kind in ("plain", "lazy", "pickled"):
        yield kind, stage.hear(f"tick {kind}")[0]


@scenario("beat")
def monitors(stage):
    """Sentry watches nothing that is due more than once a minute, so this one is fired by hand."""
    if stage.is_adopted:
        until(lambda: cursors.request_run("yearly"))
    else:
        scheduler = beat.Scheduler(celery_app)
        scheduler.apply_entry(scheduler.schedule["yearly"])
    yield "check-ins", stage.hear("check-in", times=2)
