"""Branches keep their answers on an event loop whose task factory other code has set."""

import asyncio

import pytest
from sentry_sdk.integrations.asyncio import patch_asyncio as sentrys

from django_zmsched import Worker, enqueue_many, job
from django_zmsched.execution.runners.event_loop import SharedLoop
from django_zmsched.models import Job
from tests.app.tasks import note
from tests.support.waiting import until
from tests.workflows.test_steps import effects


def set_factory(factory):
    asyncio.get_running_loop().set_task_factory(factory)


def eager():
    set_factory(getattr(asyncio, "eager_task_factory", None))  # Python 3.11 has none.


def none():
    set_factory(None)


def selfish():
    set_factory(lambda loop, coroutine, **options: asyncio.Task(coroutine, loop=loop, **options))


@pytest.fixture
def shared_loop(monkeypatch):
    """A worker's loop that later tests do not inherit."""
    monkeypatch.setattr(SharedLoop, "_instances", {})


@pytest.mark.parametrize("factory", [sentrys, eager, none, selfish])
@pytest.mark.parametrize("from_run", [1, 2])
def test_each_branch_keeps_its_answers(start, after, factory, from_run):
    runs = []

    async def bill(ctx, who):
        card = await ctx.astep("card", lambda: f"{who}'s card")
        await ctx.asleep("grace", 5)
        await ctx.astep("charge", lambda: note(f"{who}: {card}"))

    async def flow(ctx):
        runs.append(1)
        if len(runs) >= from_run:
            factory()
        await asyncio.gather(bill(ctx, "a"), bill(ctx, "b"))

    assert after(start(flow), 5).error == "" and effects() == ["a: a's card", "b: b's card"]


@pytest.mark.parametrize("factory", [sentrys, eager, none, selfish])
def test_a_set_of_tasks_keeps_its_order_or_the_job_gives_up(start, after, factory):
    ballast = []

    async def flow(ctx):
        factory()
        steps = [ctx.astep(f"fetch:{item}", lambda item=item: item) for item in "abcdef"]
        done, _ = await asyncio.wait(map(asyncio.create_task, steps))
        ballast.append(done)  # So that the next run's tasks have other addresses.
        for each in done:
            await ctx.astep("save", lambda each=each: note(each.result()))
            await ctx.asleep("pause", 5)

    sent = start(flow)
    for _ in range(6):
        after(sent, 5)
    if factory is selfish:
        assert "task factory" in sent.error and not effects()
    else:
        assert sent.state == "done" and sorted(effects()) == [*"abcdef"]


def test_a_factory_stays_as_other_code_has_set_it(running, shared_loop):
    factories = set()

    @job(name="traced", attempts=1)
    async def traced():
        sentrys()
        factories.add(asyncio.get_running_loop().get_task_factory())
        await asyncio.gather(asyncio.sleep(0), asyncio.sleep(0))

    enqueue_many(traced.prepare() for _ in range(10))
    running(Worker([traced])).start()
    until(lambda: Job.objects.filter(state="done").count() == 10)
    assert len(factories) == 1
