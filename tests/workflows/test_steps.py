"""Steps: found by name, kept across runs, and never silently skipped or repeated."""

import asyncio
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import pytest
from django.db import IntegrityError, transaction

from django_zmsched import Failed, GiveUp, InvalidOption, Snooze, job
from django_zmsched.execution.workflows import run
from django_zmsched.models import InboxItem, Step
from django_zmsched.store import pruning
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support.costs import queries

DAY = 86400


def effects():
    return list(Effect.objects.order_by("pk").values_list("key", flat=True))


def boom(error=ValueError):
    raise error("no stock")


def test_every_run_sees_the_same_result(start, after):
    seen = []

    def flow(ctx):
        made = ctx.step("make", lambda: ((1, 2), date(2028, 1, 1), []))
        seen.append(repr(made))
        made[2].append("changed")
        ctx.sleep("pause", 5)

    sent = after(start(flow), 5)
    assert sent.state == "done" and seen == ["[[1, 2], datetime.date(2028, 1, 1), []]"] * 2
    assert [(each.name, each.kind) for each in sent.steps] == [("make", "step"), ("pause", "sleep")]
    assert sent.steps[0].result == [[1, 2], date(2028, 1, 1), []] and sent.attempts == 1


def test_a_deploy_may_add_drop_and_reorder_steps_and_a_loop_may_repeat_a_name(start, after):
    code = ["a", "b", "c", "a"]

    def flow(ctx):
        results = [ctx.step(name, lambda name=name: note(name) or len(effects())) for name in code]
        ctx.sleep("pause", 5)
        return results

    sent = start(flow)
    code[:] = ["new", " c ", "a", "a", "a"]
    assert after(sent, 5).result == [5, 3, 1, 4, 6] and effects() == [*"abca", "new", "a"]


def test_a_name_that_comes_back_as_another_kind_fails(start, after):
    code = [lambda ctx: ctx.sleep("x", 5)]
    sent = start(lambda ctx: code[0](ctx))
    code[0] = lambda ctx: ctx.step("x", int)
    assert "'x' was a sleep and is now a step" in after(sent, 5).error and sent.state == "dead"


def test_each_new_checkpoint_gives_the_attempts_back(start):
    tries = []

    def flaky(ctx):
        tries.append((ctx.attempt, ctx.idempotency_key))
        note("effect")
        if ctx.attempt < 3:
            boom()

    def flow(ctx):
        for _ in range(2):
            ctx.step("flaky", lambda: flaky(ctx), atomic=True)
        return ctx.idempotency_key

    sent = start(flow)
    assert (sent.state, [n for n, _ in tries], effects()) == ("done", [1, 2, 3] * 2, ["effect"] * 2)
    assert (
        len({key for _, key in tries[:3]}) == 1
        and len({sent.result, *dict(map(reversed, tries))}) == 3
    )


@pytest.mark.parametrize("atomic", [False, True])
def test_an_error_in_throws_is_the_outcome_on_every_run(start, after, atomic):
    seen = []

    def flow(ctx):
        try:
            ctx.step(
                "buy", lambda: note("buy") or boom(KeyError), throws=LookupError, atomic=atomic
            )
        except Failed as failed:
            seen.append((failed.error_type, failed.error_message, failed.job))
        ctx.sleep("pause", 5)

    assert after(start(flow), 5).state == "done" and effects() == ["buy"] * (not atomic)
    assert seen == [("KeyError", "'no stock'", None)] * 2


def test_no_throws_catches_what_steers_the_job(start):
    sent = start(lambda ctx: ctx.step("s", lambda: boom(lambda _: Snooze(60)), throws=Exception))
    assert (sent.state, sent.steps, sent.history[0]["event"]) == ("pending", [], "snoozed")


@pytest.mark.parametrize("then", ["sleep", "return", "mark"])
def test_a_swallowed_error_fails_the_attempt_and_names_throws(start, then):
    def flow(ctx):
        with suppress(ValueError):
            ctx.step("buy", boom)
        if then == "sleep":
            ctx.sleep("pause", 5)
        if then == "mark":
            with transaction.atomic():
                ctx.mark_done()

    sent = start(flow)
    assert (sent.state, sent.error_type, sent.steps) == ("dead", "ValueError", [])
    assert "list it in throws=" in sent.error


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_the_job_sleeps_whatever_it_catches_and_cleans_up_once(start, after, caught):
    def flow(ctx):
        try:
            with suppress(caught):
                ctx.sleep("pause", 5)
            ctx.step("work", lambda: note("work"))
        finally:
            ctx.step("cleanup", lambda: note("cleanup"))

    sent = start(flow)
    assert (sent.state, sent.attempts, sent.history, effects()) == ("pending", 0, [], [])
    assert after(sent, 5).state == "done" and effects() == ["work", "cleanup"]


def test_a_handler_that_swallows_the_wait_and_returns_has_not_succeeded(start):
    def flow(ctx):
        with suppress(BaseException):
            ctx.sleep("pause", 5)

    assert start(flow).state == "pending"


def test_a_replay_forgets_only_the_failure_that_ended_the_job(start, after):
    broken = [True]

    def flow(ctx):
        with suppress(Failed):
            ctx.step("caught", lambda: note("caught") or boom(), throws=ValueError)
        return ctx.step("buy", lambda: boom() if broken else "bought", throws=ValueError)

    sent = start(flow)
    assert (sent.reason, sent.attempts, sent.error_type) == ("gave-up", 1, "Failed")
    broken.clear()
    assert sent.replay() and after(sent).result == "bought" and effects() == ["caught"]


def test_a_result_that_cannot_be_stored_gives_up_and_has_no_atomic_effect(start):
    sent = start(lambda ctx: ctx.step("s", lambda: Effect.objects.create(key="a"), atomic=True))
    assert (sent.reason, sent.attempts, effects()) == ("gave-up", 1, [])
    assert "the step 's' cannot be stored: its result is a model instance" in sent.error


def test_a_failed_query_in_a_test_case_keeps_the_steps_before_it(start):
    ran = []

    def flow(ctx):
        ctx.step("first", lambda: ran.append(1))
        ctx.step("second", lambda: Effect.objects.create(key=None))

    assert start(flow).error_type == IntegrityError.__name__ and ran == [1]


def in_a_transaction(ctx):
    with transaction.atomic():
        ctx.sleep("pause", 5)


def after_the_marker(ctx):
    with transaction.atomic():
        ctx.mark_done()
    ctx.receive("never")


@pytest.mark.parametrize(
    ("flow", "options", "message"),
    [
        (lambda ctx: ctx.step("a", lambda: ctx.sleep("b", 5)), {}, "inside the step 'a'"),
        (lambda ctx: ctx.step("a", lambda: ctx.step("b", int), throws=Exception), {}, "inside the"),
        (in_a_transaction, {}, "inside a transaction"),
        (lambda ctx: ctx.step("a", int), {"atomic": True}, "put atomic=True on the job's steps"),
        (lambda ctx: ctx.step("a", lambda: asyncio.sleep(0)), {}, "use astep()"),
    ],
)
def test_misuse_is_named(start, flow, options, message):
    sent = start(flow, **options)
    assert sent.state == "dead" and message in sent.error and not sent.steps


def test_a_job_that_is_marked_done_cannot_wait(start, caplog):
    assert start(after_the_marker).state == "done" and "cannot wait after mark_done" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step("", int),
        lambda ctx: ctx.step("a" * 201, int),
        lambda ctx: ctx.step(int, "a"),
        lambda ctx: ctx.step("a", int, atomic="yes"),
        lambda ctx: ctx.step("a", int, throws="ValueError"),
        lambda ctx: ctx.sleep("a"),
        lambda ctx: ctx.sleep("a", float("nan")),
        lambda ctx: ctx.sleep("a", "5m"),
        lambda ctx: ctx.sleep("a", 5, until=datetime.now(UTC)),
        lambda ctx: ctx.sleep("a", until=date(2028, 1, 1)),
        lambda ctx: ctx.receive("a", timeout=float("nan")),
        lambda ctx: ctx.call("a", record),
        lambda ctx: ctx.gather("a", record.prepare("a")),
    ],
)
def test_a_wrong_argument_is_refused_before_any_sql(start, call):
    def flow(ctx):
        with queries() as sent, pytest.raises(InvalidOption):
            call(ctx)
        return sent

    assert start(flow).result == []


def test_one_call_too_many_gives_up(start, monkeypatch):
    monkeypatch.setattr(run, "MOST_CALLS", 3)
    sent = start(lambda ctx: [ctx.step("s", int) for _ in range(4)])
    assert (sent.reason, len(sent.steps)) == ("gave-up", 3) and "at most 3 calls" in sent.error


def test_a_run_reads_its_checkpoints_with_one_query(start, after):
    costs = []

    def flow(ctx):
        with queries() as sent:
            for _ in range(30):
                ctx.step("s", int)
        costs.append(len(sent))
        ctx.sleep("pause", 5)

    after(start(flow), 5)
    assert costs[1] == 1


def test_other_arguments_start_over_and_the_same_do_not(start, after, clock):
    def flow(ctx, seller):
        ctx.step("offer", lambda: note(seller))
        ctx.sleep("pause", DAY)

    sent, wakes_at = start(flow, "first"), clock.now() + timedelta(1)
    replace = sent.task.using(dedupe_key="k", replace=True).enqueue
    replace("first"), sent.send("stale")
    assert (after(sent, 5).next_attempt_at, effects()) == (wakes_at, ["first"])
    replace("second")
    assert after(sent).next_attempt_at > wakes_at and effects() == ["first", "second"]
    assert not InboxItem.objects.exists()


def test_steps_and_events_are_pruned_with_their_job(start, after):
    sent = start(lambda ctx: ctx.receive("a"), dedupe_for=0)
    sent.send("a"), sent.send("unread")
    after(sent), after(sent, 8 * DAY)
    assert sum(pruning.prune()) and not (Step.objects.exists() or InboxItem.objects.exists())


def test_an_async_handler_has_every_call(start, after):
    child = job(name="child")(lambda n: n * 2)

    async def slow(n):
        await asyncio.sleep(0)
        return n

    async def flow(ctx):
        with pytest.raises(TypeError, match=r"use await ctx.astep\(\)"):
            ctx.step("blocking", int)
        both = await asyncio.gather(*(ctx.astep("n", lambda n=n: slow(n)) for n in (1, 2)))
        await ctx.astep("orm", lambda: note("plain"))
        await ctx.astep("atomic", lambda: note("atomic"), atomic=True)
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.asleep("pause", 5))
        called = await ctx.acall("call", child.prepare(2))
        return [both, called, await ctx.agather("all", [child.prepare(3)]), await ctx.areceive("e")]

    sent = after(start(flow), 5)
    assert sent.send("e", "event") and after(sent).result == [[1, 2], 4, [6], "event"]
    assert effects() == ["plain", "atomic"] and sent.history == []


def test_giving_up_on_a_failure_is_forgotten_too(start, after):
    def flow(ctx):
        try:
            return ctx.receive("answer", timeout=5)
        except TimeoutError:
            raise GiveUp("no answer") from None

    sent = after(start(flow), 5)
    assert sent.replay() and sent.send("answer", 1) and after(sent).result == 1
