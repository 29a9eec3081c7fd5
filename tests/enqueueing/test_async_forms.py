import asyncio
import threading
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async

from django_zmsched import InvalidOption, abatch, aenqueue_many
from django_zmsched.models import Job, Schedule
from django_zmsched.testing import drain
from tests.app.tasks import fail, record

pytestmark = pytest.mark.django_db
adrain = sync_to_async(lambda: drain(on_error=lambda *args: None))


def test_a_job_is_found_moved_and_cancelled(clock):
    @async_to_sync
    async def view():
        sent = await record.using(dedupe_key="k", delay=60).aenqueue("k")
        due_at = clock.now() + timedelta(days=90)
        assert await record.amove("k", due_at=due_at)
        assert (found := await record.afind("k")) == sent and found.due_at == due_at
        assert await record.acancel("k") and not await sent.acancel()
        assert sent.state == "cancelled" and await record.afind("other") is None
        with pytest.raises(InvalidOption, match="no time zone"):
            await record.amove("k", due_at=due_at.replace(tzinfo=None))

    view()


def test_a_dead_job_is_replayed_and_cancelled():
    @async_to_sync
    async def view():
        sent = await fail.using(attempts=1).aenqueue("why")
        await adrain()
        assert await sent.areplay() and sent.state == "pending" and await sent.acancel()

    view()


def test_a_schedule_is_stored_and_removed():
    async_to_sync(record.aschedule)("s", cron="0 9 * * *", payload={"key": "k"})
    assert Schedule.objects.get().cron == "0 9 * * *"
    assert [async_to_sync(record.aunschedule)("s") for _ in range(2)] == [True, False]


def test_many_jobs_come_from_either_kind_of_generator():
    async def slowly():
        for n in range(3):
            yield record.prepare(str(n))

    def by_a_query():
        yield record.prepare(str(Job.objects.count()))

    assert async_to_sync(aenqueue_many)(slowly()) == 3
    made = async_to_sync(abatch)(by_a_query(), then=record.prepare("then"))
    assert made.jobs.get().payload == {"key": "3"} and drain() == 5


def test_many_waits_hold_no_thread():
    @async_to_sync
    async def view():
        sent = [await record.aenqueue(str(n)) for n in range(20)]
        threads = threading.active_count()
        waits = asyncio.gather(*(each.async_wait(30) for each in sent))
        with pytest.raises(TimeoutError, match="still pending"):
            await sent[0].async_wait(0.02)
        assert threading.active_count() == threads
        await adrain()  # This needs the one thread that the waits use for their queries.
        assert [each.state for each in await waits] == ["done"] * 20

    view()
