"""A job waits when its other tasks only wait for each other, and drops none that is at work."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from django_zmsched.execution.workflows import branches, bystanders
from tests.app.tasks import note
from tests.workflows.test_branches import after_turns
from tests.workflows.test_steps import effects


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bystanders, "PATIENCE", 0.05)


@pytest.fixture
def never_held_up(monkeypatch):
    """A handler without steps has nothing to pause for but a busy task."""
    monkeypatch.delattr(branches.Branches, "_pause")


def soon(function, *arguments):
    """As another job or a socket would."""
    asyncio.get_running_loop().call_later(0.1, function, *arguments)


async def for_an_event(shared):
    soon((event := asyncio.Event()).set)
    await event.wait()


async def for_a_queue(shared):
    soon((queue := asyncio.Queue()).put_nowait, 1)
    await queue.get()


async def for_a_lock_that_another_job_has(shared):
    soon(shared.release)
    await shared.acquire()


async def for_a_future(shared):
    soon((future := asyncio.Future()).set_result, 1)
    await asyncio.wait([future])


async def for_a_timeout(shared):
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 0.1)


@pytest.mark.parametrize(
    "wait",
    [for_an_event, for_a_queue, for_a_lock_that_another_job_has, for_a_future, for_a_timeout],
)
def test_a_task_that_waits_for_the_outside_gets_to_its_step(start, wait):
    async def invite(ctx, shared):
        await wait(shared)
        await ctx.astep("mail", lambda: note("mail"))

    async def flow(ctx):
        shared = asyncio.Semaphore(0)
        await asyncio.gather(invite(ctx, shared), ctx.areceive("reply"))

    assert start(flow).waits_for == "receive:reply" and effects() == ["mail"]


async def behind_a_lock(ctx):
    room = asyncio.Lock()

    @asynccontextmanager
    async def turn():
        async with room:
            yield

    async def one(enter, name):
        async with enter:
            await ctx.areceive(name)

    await asyncio.gather(one(turn(), "a"), one(room, "b"), one(room, "c"))


async def behind_events(ctx):
    state = SimpleNamespace(heard={"a": asyncio.Event()})

    async def hear():
        await ctx.areceive("a"), state.heard["a"].set()

    async def follow():
        following = asyncio.create_task((next_up := asyncio.Event()).wait())
        await state.heard["a"].wait(), next_up.set()
        await following, await ctx.areceive("b"), await ctx.areceive("c")

    await asyncio.gather(hear(), follow())


async def behind_a_queue(ctx):
    async def work():
        while True:
            await ctx.areceive(await queue.get())
            queue.task_done()

    queue = asyncio.Queue()
    workers = [asyncio.create_task(work()) for _ in range(5)]
    [queue.put_nowait(name) for name in "abc"]
    await queue.join()
    [each.cancel() for each in workers]


async def in_a_generator(ctx):
    async def replies():
        for each in asyncio.as_completed([ctx.areceive(name) for name in "abc"]):
            yield await each

    return [each async for each in replies()]


async def in_a_context_manager(ctx):
    @asynccontextmanager
    async def group():
        async with asyncio.TaskGroup() as tasks:
            yield tasks

    async with group() as tasks:
        [tasks.create_task(ctx.areceive(name)) for name in "abc"]


async def in_anyios_group(ctx):
    async with anyio.create_task_group() as tasks:
        [tasks.start_soon(ctx.areceive, name) for name in "abc"]


def hear_all(sent, after):
    for name in "abc":
        assert sent.send(name), sent.error
        after(sent)
    return sent.state, sent.error


@pytest.mark.parametrize(
    "flow",
    [
        *(behind_a_lock, behind_events, behind_a_queue),
        *(in_a_generator, in_a_context_manager, in_anyios_group),
    ],
)
def test_tasks_that_wait_for_siblings_delay_no_wait(start, after, never_held_up, flow):
    assert hear_all(start(flow), after) == ("done", "")


def test_a_lock_that_is_taken_by_hand_only_delays_a_wait(start, after, impatient):
    async def one(ctx, room, name):
        await room.acquire(), await ctx.areceive(name), room.release()

    async def flow(ctx):
        room = asyncio.Lock()
        await asyncio.gather(*(one(ctx, room, name) for name in "abc"))

    assert hear_all(start(flow), after) == ("done", "")


async def sleeps(ctx):
    await asyncio.sleep(3600)
    ctx.progress(1)


async def ticks(ctx):
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 3600)
        ctx.progress(1)


@pytest.mark.parametrize("help", [sleeps, ticks])
def test_a_helper_task_and_a_steps_own_tasks_are_no_branches(start, after, impatient, help):
    async def fetch():
        return await asyncio.wait_for(asyncio.gather(after_turns(1, 1), after_turns(2, 2)), 60)

    async def flow(ctx):
        helper = asyncio.create_task(help(ctx))
        try:
            fetched = await ctx.astep("fetch", fetch)
            await ctx.asleep("pause", 5)
        finally:
            helper.cancel()
        return fetched

    assert after(start(flow), 5).result == [1, 2]


async def mails_late(ctx):
    await asyncio.sleep(3600)
    await ctx.astep("mail", int)


async def has_it_mailed_late(ctx):
    await asyncio.sleep(3600)
    await mails_late(ctx)


@pytest.mark.parametrize("work", [mails_late, has_it_mailed_late])
def test_a_task_that_is_slow_to_make_its_first_call_is_no_helper(start, impatient, work):
    async def flow(ctx):
        working = asyncio.create_task(work(ctx))
        await ctx.areceive("reply"), await working

    assert "busy outside any step" in start(flow).error
