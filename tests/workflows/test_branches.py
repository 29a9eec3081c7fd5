"""Several tasks of one handler: the same answers and the same winners in every run."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db.models import Q

from django_zmsched import Failed, InvalidOption, job
from django_zmsched.execution.workflows import bystanders
from django_zmsched.models import Job, Step
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store.jobs import operations
from django_zmsched.testing import drain
from tests.app.tasks import note
from tests.workflows.test_steps import boom, effects

DAY = 86400


async def after_turns(turns, value):
    """Takes longer than another with fewer turns, whatever the machine."""
    for _ in range(turns):
        await sync_to_async(int)()
    return value


async def by_gather(coroutines):
    return await asyncio.gather(*coroutines)


async def by_task_group(coroutines):
    async with asyncio.TaskGroup() as group:
        started = [group.create_task(each) for each in coroutines]
    return [each.result() for each in started]


async def by_as_completed(coroutines):
    return sorted([await each for each in asyncio.as_completed(coroutines)])


async def by_wait(coroutines):
    return await asyncio.wait(map(asyncio.create_task, coroutines))


async def first_of(**coroutines):
    started = {asyncio.create_task(each): name for name, each in coroutines.items()}
    [winner], losers = await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return [started[winner], winner.result()]


@pytest.mark.parametrize("together", [by_gather, by_task_group, by_as_completed])
@pytest.mark.parametrize("slow", ["a", "b"])
@pytest.mark.parametrize("raises", [None, "outside", "inside"])
def test_each_branch_is_charged_once_and_keeps_its_result(start, after, together, slow, raises):
    trouble, keys, seen = [raises], {}, []

    def charge(ctx, who):
        keys.setdefault(who, set()).add(ctx.idempotency_key)
        if who == "a" and trouble == ["inside"] and trouble.pop():
            boom()
        return note(who) or f"charged {who}"

    async def bill(ctx, who):
        card = await ctx.astep("look-up", lambda: after_turns(9 * (who == slow), who))
        if who == "a" and trouble == ["outside"] and trouble.pop():
            boom()
        return [card, await ctx.astep("charge", lambda: charge(ctx, who), atomic=True)]

    async def flow(ctx):
        seen.append(await together([bill(ctx, "a"), bill(ctx, "b")]))
        for _ in range(3):
            await ctx.asleep("pause", 5)

    sent = after(after(after(start(flow), 5), 5), 5)
    assert (sent.state, sorted(effects())) == ("done", ["a", "b"])
    assert seen == [[["a", "charged a"], ["b", "charged b"]]] * 4
    assert len(keys["a"]) == len(keys["b"]) == 1 and keys["a"] != keys["b"]


def test_a_branch_that_failed_before_a_name_never_gets_its_siblings_answer(start):
    trouble = [True]

    async def bill(ctx, who, charged):
        if who == "a" and trouble and trouble.pop():
            await charged.wait()
            boom()
        await ctx.astep("charge", lambda: note(who), atomic=True)
        charged.set()

    async def flow(ctx):
        charged = asyncio.Event()
        await asyncio.gather(bill(ctx, "a", charged), bill(ctx, "b", charged))

    assert start(flow).state == "done" and effects() == ["b", "a"]


def test_a_step_after_the_tasks_have_ended_is_an_ordinary_step(start):
    async def flow(ctx):
        await asyncio.gather(ctx.astep("look-up", lambda: 1))
        await ctx.astep("charge", boom)

    sent = start(flow, attempts=1)
    assert sent.state == "dead" and [step.name for step in sent.steps] == ["look-up"]


def test_a_semaphore_over_a_shared_name_survives_a_failure(start):
    trouble = {2}

    def mail(n):
        return boom() if n in trouble and trouble.pop() else note(str(n)) or n

    async def flow(ctx):
        room = asyncio.Semaphore(2)

        async def one(n):
            async with room:
                return await ctx.astep("mail", lambda: mail(n))

        return await asyncio.gather(*map(one, range(6)))

    assert start(flow).result == [*range(6)] and sorted(effects()) == [*"012345"]


@pytest.mark.parametrize("then", ["ba", "cab", "b", "in turn"])
def test_calls_that_are_named_after_their_items_may_move_between_tasks(start, after, then):
    items = ["ab"]

    async def flow(ctx):
        async def mail(who):
            return await ctx.astep(f"mail:{who}", lambda: note(who) or who)

        if items[0] == "in turn":
            results = [await mail(who) for who in "ab"]
        else:
            results = await asyncio.gather(*map(mail, items[0]))
        await ctx.asleep("pause", 5)
        return "".join(results)

    sent = start(flow)
    items[0] = then
    assert after(sent, 5).result == then.replace("in turn", "ab")
    assert effects() == [*"ab", *"c" * ("c" in then)]


def test_a_shared_name_whose_tasks_have_changed_gives_up_before_any_effect(start, after):
    async def bill(ctx, who):
        await ctx.astep("charge", lambda: note(who))

    async def renamed(ctx, who):
        await bill(ctx, who)

    code = [bill]

    async def flow(ctx):
        await asyncio.gather(code[0](ctx, "a"), code[0](ctx, "b"))
        await ctx.asleep("pause", 5)

    sent = start(flow)
    code[0] = renamed
    assert after(sent, 5).reason == "gave-up" and "name each call after its item" in sent.error
    code[0] = bill
    assert sent.replay() and after(sent).state == "done" and effects() == ["a", "b"]


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("added", ["step", "sleep"])
def test_a_deploy_that_adds_a_call_gives_no_branch_its_siblings_answer(
    start, after, added, dropped
):
    deployed = []

    async def bill(ctx, who):
        if not (deployed and dropped):
            await ctx.astep(f"look-up:{who}", int)
        if deployed and added == "step":
            await ctx.astep("check", lambda: after_turns(30 * (who == "b"), None))
        elif deployed:
            await ctx.asleep("check", 60 * (who == "b"))
        await ctx.areceive(f"approved:{who}")
        return await ctx.astep("charge", lambda: note(who) or who, atomic=True)

    async def flow(ctx):
        return await asyncio.gather(bill(ctx, "a"), bill(ctx, "b"))

    sent = start(flow)
    sent.send("approved:b"), drain(), deployed.append(True), sent.send("approved:a")
    if added == "sleep":
        assert after(sent).reason == "gave-up" and after(sent, 60).replay()
    assert after(sent).result == ["a", "b"] and effects() == ["b", "a"]


def test_a_call_that_was_taken_for_moved_is_not_made_again_by_its_owner(start, after):
    deployed = []

    async def bill(ctx, who):
        await ctx.areceive(f"approved:{who}")
        await ctx.astep("charge", lambda: note(who))

    async def flow(ctx):
        first = asyncio.create_task(bill(ctx, "a"))
        if deployed:
            await first
        await asyncio.gather(first, bill(ctx, "b"))

    sent = start(flow)
    sent.send("approved:b"), drain(), deployed.append(True), sent.send("approved:a")
    assert after(sent).reason == "gave-up" and effects() == ["b"]


def test_steps_that_the_last_release_recorded_go_by_their_order(start, after):
    async def flow(ctx):
        steps = (ctx.astep("n", lambda n=n: note(str(n)) or n) for n in range(3))
        results = await asyncio.gather(*steps)
        await ctx.asleep("pause", 5)
        return results

    sent = start(flow)
    Step.objects.update(branch=None, turn=None)
    assert after(sent, 5).result == [0, 1, 2] and len(effects()) == 3


@pytest.mark.parametrize("quick", ["a", "b"])
@pytest.mark.parametrize("how", ["as_completed", "generator", "cancel"])
def test_a_race_of_steps_has_the_same_winner_in_every_run(start, after, quick, how):
    winners, began = [], []

    async def quote(who):
        began.append(who)
        return await after_turns(30 * (who != quick), who)

    async def flow(ctx):
        steps = {who: ctx.astep(who, lambda who=who: quote(who)) for who in "ab"}
        if how == "cancel":
            winners.append((await first_of(**steps))[1])
        else:
            given = [*steps.values()] if how == "as_completed" else iter(steps.values())
            winners.append([await each for each in asyncio.as_completed(given)][0])  # noqa: RUF015
        for _ in range(3):
            await ctx.asleep("pause", 5)

    sent = after(after(after(start(flow), 5), 5), 5)
    assert (sent.state, sent.history, winners) == ("done", [], [quick] * 4)
    assert len(began) == len(set(began))


@pytest.mark.parametrize("together", [by_gather, by_task_group])
def test_a_wait_cuts_off_no_step_and_holds_up_no_sibling(start, after, together):
    async def work(name):
        await sync_to_async(note)(name)
        await after_turns(20, None)

    async def ask(ctx):
        await ctx.astep("draft", lambda: work("draft"))
        await after_turns(20, None)
        await ctx.astep("ask", lambda: work("ask"))

    async def flow(ctx):
        return await together([ctx.areceive("reply"), ctx.asleep("pause", 5), ask(ctx)])

    sent = start(flow)
    assert (sent.state, effects()) == ("pending", ["draft", "ask"])
    assert after(sent, 5).state == "pending" and sent.send("reply", 1)
    assert after(sent).result == [1, None, None] and effects() == ["draft", "ask"]
    assert sent.history == []


@pytest.mark.parametrize("first", ["approve", "reject"])
@pytest.mark.parametrize("both", [False, True])
def test_a_race_of_events_goes_to_the_earliest_and_the_loser_takes_none(start, after, first, both):
    other = {"approve": "reject", "reject": "approve"}[first]

    async def flow(ctx):
        won = await first_of(approve=ctx.areceive("approve"), reject=ctx.areceive("reject"))
        await ctx.asleep("pause", 5)
        return [won, await ctx.areceive(other)]

    sent = start(flow)
    assert "the first of: the event “approve”, the event “reject”" in explained(sent)
    sent.send(first, 1), both and sent.send(other, 2)
    assert after(sent).waits_for == "sleep:pause"
    both or sent.send(other, 2)
    assert after(sent, 5).result == [[first, 1], 2]


async def by_itself(coroutines):
    return [await each for each in coroutines]


async def by_nested_tasks(coroutines):
    return await asyncio.create_task(by_gather(coroutines))


@pytest.mark.parametrize(
    ("who_queries", "how"),
    [("handler", by_itself)]
    + [("winner", how) for how in (by_itself, by_gather, by_task_group, by_nested_tasks)],
)
def test_a_query_after_an_answer_lets_no_loser_overtake_or_take_its_event(
    start, after, who_queries, how
):
    winners = []

    async def hear(ctx, name):
        await ctx.areceive(name)
        if who_queries == "winner" and name == "approve":
            await how([after_turns(30, None), after_turns(30, None)])
        return name

    async def flow(ctx):
        started = [asyncio.create_task(hear(ctx, name)) for name in ("approve", "reject")]
        [winner], [loser] = await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
        await after_turns(30 * (who_queries == "handler"), None)
        loser.cancel(), winners.append(winner.result())
        await ctx.asleep("pause", 5)
        return await ctx.areceive("reject")

    sent = start(flow)
    sent.send("approve", 1), sent.send("reject", 2)
    assert after(after(sent), 5).result == 2 and winners == ["approve"] * 2


async def as_they_come(coroutines):
    return asyncio.as_completed(coroutines)


async def as_they_came(coroutines):
    await asyncio.wait(started := [*map(asyncio.create_task, coroutines)])
    return asyncio.as_completed(started)


async def from_a_set(coroutines):
    done, _ = await asyncio.wait(map(asyncio.create_task, coroutines))
    return done


async def from_a_generator(coroutines):
    return asyncio.as_completed(iter(coroutines))


@pytest.mark.parametrize("order", [as_they_come, as_they_came, from_a_set, from_a_generator])
def test_a_loop_over_finished_tasks_has_the_same_order_in_every_run(start, after, order):
    ballast = []

    async def fetch(ctx, room, item):
        async with room:
            return await ctx.astep(f"fetch:{item}", lambda: item)

    async def flow(ctx):
        room = asyncio.Semaphore(2)
        ballast.append(coroutines := [fetch(ctx, room, item) for item in "abcdef"])
        for each in await order(coroutines):
            item = await each
            ballast.append(each)  # So that the next run's objects have other addresses.
            await ctx.astep("save", lambda item=item: note(item))
            await ctx.asleep("pause", 5)

    sent = start(flow)
    for _ in range(6):
        after(sent, 5)
    assert len(effects()) == len(set(effects()))
    if order is from_a_generator and sent.state == "dead":
        assert "give it a list" in sent.error
    else:
        assert (sent.state, len(effects())) == ("done", 6)


def test_each_plain_step_is_durable_before_the_next_and_none_follows_a_cancel(start):
    finished = []

    def mail(ctx, n):
        finished.append(Step.objects.exclude(finished_at=None).count())
        return n == 3 and Job.objects.get(pk=ctx.job_id).cancel()

    async def flow(ctx):
        await asyncio.gather(*(ctx.astep("mail", lambda n=n: mail(ctx, n)) for n in range(9)))

    assert start(flow).state == "cancelled" and finished == [0, 1, 2, 3]


def explained(sent):
    return timeline.explain(sent._reload(), Cluster.read())


async def reply_or_deadline(ctx):
    won = await first_of(reply=ctx.areceive("reply"), deadline=ctx.asleep("deadline", DAY))
    await ctx.asleep("pause", 2 * DAY)
    return won[0]


@pytest.mark.parametrize("winner", ["reply", "deadline"])
def test_an_event_raced_against_a_sleep(start, after, winner):
    sent = start(reply_or_deadline)
    if winner == "deadline":
        after(sent, DAY)
    sent.send("reply")
    assert after(sent).waits_for == "sleep:pause" and after(sent, 2 * DAY).result == winner


def test_a_move_and_run_now_reach_a_sleep_among_other_waits(start, after, clock):
    sent = start(reply_or_deadline)
    assert sent.task.move("k", due_at=clock.now() + timedelta(30))
    assert after(sent, 29 * DAY).waits_for.startswith("any:") and operations.hurry(Q())
    assert after(after(sent), 2 * DAY).result == "deadline"
    task, sent = sent.task, sent.task.using(dedupe_key="other").enqueue()
    drain(), task.move("other", due_at=clock.now() + timedelta(30)), sent.send("reply")
    assert after(after(sent), 2 * DAY).result == "reply"


def test_branches_wait_for_their_own_children_side_by_side(start, after):
    child = job(name="child", attempts=1)(lambda n: 6 // n)

    async def one(ctx, n):
        with suppress(Failed):
            result = await ctx.acall("child", child.using(delay=n).prepare(n))
            return await ctx.astep("note", lambda: note(str(n)) or result)

    async def flow(ctx):
        return await asyncio.gather(*(one(ctx, n) for n in (2, 0, 1)))

    sent = start(flow)
    assert after(sent, 1).state == "pending" and effects() == ["1"]
    assert after(sent, 1).result == [3, None, 6]


def test_a_call_does_not_wait_for_the_child_of_a_loser_with_its_name(start, after):
    child = job(name="child")(lambda: 1)

    async def flow(ctx):
        slow = ctx.acall("work", child.using(delay=DAY).prepare())
        await first_of(work=slow, deadline=ctx.asleep("deadline", 5))
        return await ctx.acall("work", child.prepare())

    assert after(start(flow), 5).result == 1


def test_a_replay_leaves_the_cancelled_child_of_a_loser_alone(start, after):
    hotel, trouble = job(name="hotel")(lambda ctx: ctx.receive("free")), [True]

    async def flow(ctx):
        await first_of(**{k: ctx.acall(k, hotel.using(dedupe_key=k).prepare()) for k in "ab"})
        await ctx.astep("drop", lambda: hotel.cancel("b"))
        await ctx.astep("pay", lambda: trouble and boom())

    sent = start(flow)
    assert hotel.send("a", "free") and after(sent).state == "dead"
    trouble.clear(), sent.replay()
    assert (after(sent).state, hotel.find("b").state) == ("done", "cancelled")


async def under_wait_for(ctx):
    await asyncio.wait_for(ctx.areceive("reply"), 3600)


async def under_wait(ctx):
    await asyncio.wait([asyncio.create_task(ctx.areceive("reply"))], timeout=3600)


async def beside_a_real_sleep(ctx):
    await first_of(reply=ctx.areceive("reply"), deadline=asyncio.sleep(3600))


def in_a_pool(ctx):
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(lambda who: ctx.step("charge", lambda: note(who)), "ab")]


def swallowed_in_a_thread(ctx):
    def charge():
        with suppress(Exception):
            ctx.step("charge", lambda: note("a"))

    (thread := threading.Thread(target=charge)).start(), thread.join()


async def in_lent_threads(ctx):
    await asyncio.gather(*(asyncio.to_thread(ctx.step, "s", lambda: note("s")) for _ in "ab"))


def in_a_loop_of_its_own(ctx):
    async def both():
        await asyncio.gather(*(ctx.astep("s", lambda: note("s")) for _ in "ab"))

    async_to_sync(both)()


@pytest.mark.parametrize(
    ("flow", "advice"),
    [
        (under_wait_for, "its own timeout="),
        (under_wait, "its own timeout="),
        (beside_a_real_sleep, "sleep with asleep()"),
        (in_a_pool, "use the threads inside one step"),
        (swallowed_in_a_thread, "use the threads inside one step"),
        (in_lent_threads, "use the threads inside one step"),
        (in_a_loop_of_its_own, "make the handler async def"),
    ],
)
def test_what_no_later_run_could_repeat_gives_up_with_advice(start, monkeypatch, flow, advice):
    monkeypatch.setattr(bystanders, "PATIENCE", 0.05)
    sent = start(flow)
    assert (sent.reason, sent.attempts, effects()) == ("gave-up", 1, []) and advice in sent.error


def test_a_step_that_a_timer_cancels_is_no_winner_or_loser(start):
    async def flow(ctx):
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.create_task(ctx.astep("s", asyncio.Event().wait)), 0.5)
        await ctx.astep("fall back", lambda: note("fall back"))

    sent = start(flow, attempts=1)
    assert "put the timeout inside the step" in sent.error and not effects()


@pytest.mark.parametrize("together", [by_gather, by_task_group, by_wait])
def test_a_step_that_awaits_something_cancelled_fails_the_attempt(start, together):
    async def fetch():
        (inner := asyncio.Future()).cancel()
        await inner

    async def flow(ctx):
        await together([ctx.astep("fetch", fetch), ctx.areceive("reply")])

    sent = start(flow)
    assert (sent.state, sent.error_type) == ("dead", "CancelledError")


def test_calls_one_at_a_time_may_cross_between_sync_and_async_code(start):
    async def from_async(ctx):
        return await sync_to_async(lambda: ctx.step("s", lambda: 1))()

    async def inner(ctx):
        return await ctx.astep("s", lambda: 2)

    assert start(from_async).result == 1
    assert start(lambda ctx: async_to_sync(inner)(ctx), name="from sync").result == 2


def choose_twice(ctx):
    first = ctx.receive_any("approve", " reject ", timeout=60)
    ctx.sleep("pause", 5)
    return [first, ctx.receive_any("reject", "approve")]


def test_receive_any_takes_the_earliest_event_and_leaves_the_others(start, after):
    sent = start(choose_twice)
    assert "the event “approve”, the event “reject”" in explained(sent)
    assert sent.send("other") and drain() == 0
    sent.send("reject", {"why": "é"}), sent.send("approve")
    assert after(after(sent), 5).result == [["reject", {"why": "é"}], ["approve", None]]


def test_receive_any_times_out_and_a_replay_waits_again(start, after, clock):
    sent = start(choose_twice)
    assert sent.task.move("k", due_at=clock.now() + timedelta(1)) and not operations.hurry(Q())
    assert after(sent, 60).state == "pending" and after(sent, DAY).error_type == "TimeoutError"
    assert sent.replay() and after(sent).state == "pending" and sent.send("reject")
    assert after(sent).waits_for == "sleep:pause"


def test_run_now_takes_no_event_for_a_sleep(start):
    start(lambda ctx: ctx.receive_any("sleep", "wake", timeout=60))
    assert not operations.hurry(Q())


def test_receive_any_returns_a_tuple_for_names_of_any_length(start, after):
    async def flow(ctx):
        return repr(await ctx.areceive_any("a" * 200, "b" * 200))

    sent = start(flow)
    assert sent.send("b" * 200, 1) and after(sent).result == repr(("b" * 200, 1))


@pytest.mark.parametrize("names", [(), ("a", ""), (["a", "b"],), tuple(map(str, range(101)))])
def test_receive_any_refuses_what_is_no_names(start, names):
    assert start(lambda ctx: ctx.receive_any(*names)).error_type == InvalidOption.__name__
