import asyncio
import sys

from django_zmsched.execution.workflows import internals


def test_what_a_task_is_blocked_on_and_under():
    async def main():
        loop = asyncio.get_running_loop()
        both = asyncio.gather(*(members := [loop.create_future(), loop.create_future()]))
        blocked = asyncio.create_task(asyncio.wait([both], timeout=60))
        assert internals.blocker(blocked) is None and not [*internals.timeouts(loop)]
        await asyncio.sleep(0)
        assert internals.blocker(blocked) == members and internals.is_raced(both)
        async with asyncio.timeout(60):
            targets = {target for _, target in internals.timeouts(loop)}
            assert targets == {asyncio.current_task(), internals.awaited_future(blocked)}
        blocked.cancel(), await asyncio.sleep(0)
        assert not [*internals.timeouts(loop)] and not internals.is_raced(both)

    asyncio.run(main())


def test_which_lock_a_task_holds_and_how_it_has_ended():
    async def hold(lock, event):
        async with lock:
            await event.wait()

    async def main():
        holding = asyncio.create_task(hold(lock := asyncio.Lock(), event := asyncio.Event()))
        failing = asyncio.create_task(hold(None, None))
        await asyncio.sleep(0)
        [(outer, _), _] = internals.coroutines(holding)
        assert [*internals.entered(outer)] == [lock] and internals.blocker(holding) is event
        event.set(), await holding
        assert internals.has_returned(holding)
        assert not internals.has_returned(failing) and failing.exception()

    asyncio.run(main())


def test_what_as_completed_was_given():
    started_with = []

    def factory(loop, coroutine, **options):
        started_with.append(internals.given_to_as_completed(sys._getframe(1)))
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await asyncio.create_task(asyncio.sleep(0))
        await next(iter(asyncio.as_completed(given := [asyncio.sleep(0)])))
        assert started_with == [None, given]

    asyncio.run(main())
