"""Steps on a database that is busy, refuses them, or logs what fails."""

import asyncio
import threading
from collections import Counter
from itertools import pairwise

import pytest
from django.db import OperationalError, transaction

from django_zmsched import Fixed, Worker, enqueue_many, job
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.context import abort
from django_zmsched.execution.jobs import JobExecution
from django_zmsched.models import Job, Step
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store import faults
from django_zmsched.store.jobs import claims, promotion
from django_zmsched.store.workflows import checkpoints
from django_zmsched.testing import drain
from tests.support import attempts
from tests.support.rows import sql
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until


@pytest.mark.only("postgresql", "mysql")
def test_of_one_claims_jobs_a_locked_one_waits_and_a_cancelled_one_stops(running):
    ran, arrived, go = Counter(), threading.Barrier(9), threading.Event()

    def step(n, turn):
        ran[n, turn] += 1
        if turn == 0:
            arrived.wait(60), go.wait(60)

    @job(name="flow")
    def flow(ctx, n):
        for turn in range(20):
            ctx.step("step", lambda turn=turn: step(n, turn))

    enqueue_many(flow.using(dedupe_key=str(n)).prepare(n) for n in range(8))
    running(Worker([flow], concurrency=8)).start()
    arrived.wait(60)
    assert len(set(Job.objects.values_list("claim_id"))) == 1 and flow.cancel("0")
    locked = Job.objects.filter(pk=flow.find("1").pk)
    with uncommitted(lambda: locked.update(priority=1)):
        go.set()
        until(lambda: Job.objects.filter(state="done").count() == 6)
        assert not ran[1, 1]
    assert locked.get().wait(30).history == [] and Step.objects.count() == 7 * 20
    assert +ran == {(0, 0): 1} | {(n, turn): 1 for n in range(1, 8) for turn in range(20)}


@pytest.mark.parametrize("kind", ["plain", "atomic", "branch"])
def test_a_checkpoint_that_is_never_taken_backs_off_says_why_and_ends(
    db, clock, monkeypatch, caplog, kind
):
    runs = []

    def refuse(write, save=checkpoints.save):
        if write.point.finished:
            raise OperationalError("the disk is full")
        return save(write)

    async def branched(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.astep("s", lambda: runs.append(clock.now())))

    def plain(ctx):
        ctx.step("s", lambda: runs.append(clock.now()), atomic=kind == "atomic")

    monkeypatch.setattr(checkpoints, "save", refuse)
    monkeypatch.setattr(faults, "is_outage", lambda error: "disk" in str(error))
    sent = job(name="flow", attempts=3)(branched if kind == "branch" else plain).enqueue()
    drain()
    assert (len(runs), sent._reload().attempts) == (2, 0)
    assert "a checkpoint could not be stored" in timeline.explain(sent, Cluster.read())
    assert "runs again: a checkpoint could not be stored (OperationalError" in caplog.text
    for _ in range(12):
        clock.advance(max(0, (sent._reload().next_attempt_at - clock.now()).total_seconds()))
        drain()
    assert (len(runs), sent.reason) == (6, "attempts-exhausted")
    assert "the disk is full" in sent.error_message
    pauses = [later - earlier for earlier, later in pairwise(runs)]
    assert pauses == sorted(set(pauses))


@pytest.mark.only("postgresql")
def test_an_atomic_step_that_outlasts_the_servers_idle_timeout_ends(running, clock):
    runs = []

    def idle_until_ended():
        runs.append(pid := sql("SELECT pg_backend_pid()")[0][0])
        sql("SET LOCAL idle_in_transaction_session_timeout = 1")
        alive = "SELECT 1 FROM pg_stat_activity WHERE pid = %s"
        in_thread(lambda: until(lambda: not sql(alive, pid))).result(60)

    flow = job(name="flow", attempts=3, backoff=Fixed(0))(
        lambda ctx: ctx.step("s", idle_until_ended, atomic=True)
    )
    sent = flow.enqueue()
    for _ in range(7):
        Worker([flow]).run_once(), clock.advance(120)
    assert (len(runs), sent._reload().reason) == (6, "attempts-exhausted")


def test_a_job_that_every_shutdown_cuts_short_ends_too(db, clock):
    task = job(name="never in time", attempts=2)(lambda: None)
    sent, runs = task.enqueue(), 0
    while sent._reload().attempts < 2 and runs < 50:
        clock.advance(120), promotion.promote(clock.now())
        [claim] = claims.claim("replica", "default", [task.name], 1)
        execution = JobExecution(claim, spec_of(task), 60, print)
        execution.began, runs = 1, runs + 1
        abort(execution.signal, "shutdown")
        attempts.store(attempts.conclude(execution))
    clock.advance(120), drain()
    assert (runs, sent._reload().reason) == (12, "attempts-exhausted")
    assert sent.error_message == "its replica shut down"


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("what", ["event", "job", "step"])
def test_neither_a_repeat_nor_a_lost_claim_is_an_error_that_the_server_logs(
    running, monkeypatch, what
):
    """Every statement that fails is logged with its values, so none may fail."""
    import psycopg

    failed, execute = [], psycopg.Cursor.execute

    def watched(cursor, query, *args, **kwargs):
        try:
            return execute(cursor, query, *args, **kwargs)
        except psycopg.Error:
            failed.append(query)
            raise

    def cancel_and_return():
        assert in_thread(task.cancel, "k").result(60)
        return "secret"

    handlers = {
        "event": lambda ctx: ctx.receive("card"),
        "job": cancel_and_return,
        "step": lambda ctx: ctx.step("s", cancel_and_return, atomic=True),
    }
    monkeypatch.setattr(psycopg.Cursor, "execute", watched)
    task = job(name="it", atomic=what == "job")(handlers[what])
    sent = task.using(dedupe_key="k").enqueue()
    for _ in range(2):
        assert sent.send("card", "secret", dedupe_key="1")
    with transaction.atomic():
        assert sent.send("card", "secret", dedupe_key="1")
    Worker([task]).run_once()
    assert (sent._reload().state, failed) == ("done" if what == "event" else "cancelled", [])
