import asyncio

import pytest
from django.db import transaction
from django.db.models import Q

from django_zmsched import Fixed, GiveUp, InvalidOption, Limit, batch, job
from django_zmsched.models import Job, Step
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store.jobs import operations
from django_zmsched.testing import drain, enqueued
from tests.support.scenes import fresh, ran

pytestmark = pytest.mark.django_db
log = []


class SoldOut(Exception):
    pass


@job(name="release", fair_by="{seat}", limit=[Limit("a", running=1), Limit("b", running=1)])
def release(ctx, seat):
    log.append(("released", seat, ctx.correlation_id))


@job(name="book", throws=SoldOut)
def book(ctx, seat):
    ctx.on_cancel("seat", release.prepare(seat))
    ctx.step("seat", lambda: log.append(("taken", seat, ctx.idempotency_key)))
    match ctx.receive("answer"):
        case "sold out":
            raise SoldOut
        case "broken":
            raise GiveUp
        case "upgrade":
            ctx.on_cancel("seat", release.prepare(f"{seat} \N{SEAT}"))
        case "paid":
            ctx.on_cancel("seat", None)
    ctx.receive("end")


@job(name="trip")
def trip(ctx):
    ctx.call("book", book.using(dedupe_key="k").prepare("1A"))


@pytest.fixture(autouse=True)
def _clear():
    log.clear()


def booked(*answers):
    sent = book.using(dedupe_key="k", correlation_id="request").enqueue("1A")
    for answer in answers:
        sent.send("answer", answer)
    return ran(sent)


def released():
    drain()
    return [seat for what, seat, _ in log if what == "released"]


def test_a_cancel_enqueues_it_once_in_its_own_transaction():
    sent = booked()
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        sent.cancel(), 1 / (len(enqueued(release)) - 1)
    assert not enqueued(release)
    assert sent.cancel() and not sent.cancel() and drain() == 1
    assert log[-1] == ("released", "1A", "request") and enqueued(release)[0].fair_key == "1A"


@pytest.mark.parametrize(("answer", "seats"), [("upgrade", ["1A \N{SEAT}"]), ("paid", [])])
def test_a_later_call_replaces_or_withdraws_it(answer, seats):
    assert booked(answer).cancel() and released() == seats


def test_a_rejection_enqueues_it_and_a_success_does_not():
    assert booked("sold out").reason == "rejected" and released() == ["1A"]
    done = book.enqueue("2B")
    done.send("answer"), done.send("end")
    assert ran(done).state == "done" and not done.cancel() and released() == ["1A"]


def test_a_dead_job_keeps_it_until_it_starts_over():
    assert booked("broken").state == "dead" and released() == []
    book.using(dedupe_key="k", replace=True).enqueue("2B")
    assert released() == ["1A"] and book.cancel("k") and released() == ["1A", "2B"]


@pytest.mark.parametrize("way_back", ["replace", "another parent", "its parent"])
def test_a_workflow_that_has_cleaned_up_starts_over_with_new_idempotency_keys(way_back):
    parent = ran(trip.using(dedupe_key="trip").enqueue())
    assert parent.cancel() and released() == ["1A"]
    {
        "replace": lambda: book.using(dedupe_key="k", replace=True).enqueue("1A"),
        "another parent": trip.enqueue,
        "its parent": trip.using(dedupe_key="trip", replace=True).enqueue,
    }[way_back]()
    assert released() == ["1A"]
    first, second = (key for what, _, key in log if what == "taken")
    assert first != second and book.cancel("k") and released() == ["1A", "1A"]


def restartable(failures=0, delay=0, limit=None):
    @job(name="undo", attempts=2, backoff=Fixed(60), limit=limit)
    def undo(ctx, seat):
        assert ctx.attempt > failures
        log.append(f"released {seat}")

    @job(name="hold", limit=limit, priority=0 if limit else 5)
    def hold(ctx, seat):
        ctx.on_cancel("seat", undo.using(delay=delay).prepare(seat))
        ctx.step("seat", lambda: log.append(f"taken {seat}"))
        ctx.receive("paid")

    return hold.using(dedupe_key="k", replace=True).enqueue


@pytest.mark.parametrize("limit", [None, Limit("one", running=1), Limit("line", ordered=True)])
@pytest.mark.parametrize("seats", ["B", "XB"])
def test_a_workflow_that_starts_over_waits_until_its_clean_ups_are_done(clock, limit, seats):
    hold = restartable(failures=1, limit=limit)
    sent = ran(hold("A"))
    for seat in seats:
        hold(seat), drain()
    assert log == ["taken A"] and (
        limit or "clean-ups" in timeline.explain(fresh(sent), Cluster.read())
    )
    clock.advance(80), drain()
    assert log == ["taken A", "released A", "taken B"] and fresh(sent).waits_for


@pytest.mark.parametrize("meanwhile", ["cancel", "hurry", "move", "send", "cancel the clean-up"])
def test_that_wait_holds_and_ends_whatever_is_done_to_the_workflow(clock, meanwhile):
    hold = restartable(failures=1)
    sent = ran(hold("A"))
    hold("B"), drain()
    {
        "cancel": sent.cancel,
        "hurry": lambda: operations.hurry(Q(pk=sent.pk)),
        "move": lambda: operations.move(Q(pk=sent.pk), clock.now()),
        "send": lambda: sent.send("paid"),
        "cancel the clean-up": Job.objects.get(name="undo").cancel,
    }[meanwhile]()
    drain(), clock.advance(80), drain()
    if meanwhile == "cancel":
        hold("B"), drain()
    released = ["released A"] * (meanwhile != "cancel the clean-up")
    assert log == ["taken A", *released, "taken B"]
    assert (fresh(sent).state == "done") == (meanwhile == "send")


@pytest.mark.parametrize("clean_up", [{"failures": 2}, {"delay": 3600}], ids=["dead", "dated"])
def test_it_does_not_wait_for_one_that_is_dead_or_has_a_later_date(clock, clean_up):
    hold = restartable(**clean_up)
    hold("A"), drain(), hold("B"), drain(), clock.advance(80), drain()
    assert log == ["taken A", "taken B"]


def test_eager_cleans_up_before_it_starts_over(settings):
    settings.ZMSCHED = {"EAGER": True}
    hold = restartable()
    hold("A"), hold("B")
    assert log == ["taken A", "released A", "taken B"]


def test_one_that_had_withdrawn_it_goes_on_where_it_was():
    booked("paid").cancel(), book.using(dedupe_key="k", replace=True).enqueue("1A"), drain()
    assert len(log) == 1


def test_cancelling_a_batch_enqueues_it():
    made = batch(book.prepare(seat) for seat in "AB")
    drain(), operations.cancel(operations.cancellable_members(made.id))
    assert sorted(released()) == ["A", "B"]


def test_each_task_of_an_async_handler_keeps_its_own():
    @job(name="tour")
    async def tour(ctx):
        async def leg(seat):
            await ctx.aon_cancel(seat, release.prepare(seat))
            await ctx.areceive(seat)
            await ctx.aon_cancel(seat, None)

        await asyncio.gather(*map(leg, "ABC"))

    sent = ran(tour.enqueue())
    release.prepare("make it known to drain()"), sent.send("B"), drain()
    assert sent.cancel() and sorted(released()) == ["A", "C"]


def test_eager_runs_it_at_the_cancel(settings):
    settings.ZMSCHED = {"EAGER": True}
    book.enqueue("1A").cancel()
    assert log[-1][0] == "released"


def test_a_damaged_one_does_not_prevent_the_cancel(caplog):
    sent = booked()
    Step.objects.filter(kind="cleanup").update(result_json="{")
    assert sent.cancel() and "cannot be enqueued" in caplog.text
    assert fresh(sent).steps[0].error_type and Job.objects.count() == 1


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (lambda: release, "prepare"),
        (lambda: release.using(dedupe_key="k").prepare(1), "without a key"),
        (lambda: release.using(debounce_key="k", delay=1).prepare(1), "without a key"),
    ],
)
def test_what_cannot_be_a_clean_up_is_refused(given, why):
    @job(name="wrong")
    def wrong(ctx):
        with pytest.raises(InvalidOption, match=why):
            ctx.on_cancel("seat", given())

    assert ran(wrong.enqueue()).state == "done" and not Step.objects.exists()


def test_an_async_timeout_that_is_not_caught_gives_the_job_up_at_once(clock):
    @job(name="impatient")
    async def impatient(ctx):
        await ctx.areceive("answer", timeout=60)

    sent = ran(impatient.enqueue())
    clock.advance(61)
    assert (ran(sent).reason, sent.attempts) == ("gave-up", 1)
