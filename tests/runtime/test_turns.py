"""Fair keys. `tests/model/turns` holds their order against a model."""

from dataclasses import dataclass

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_zmsched import InvalidPayload, Worker, bulk_job, enqueue, enqueue_many, job
from django_zmsched.models import Job
from django_zmsched.store import db
from django_zmsched.store.jobs import claims, gauges, operations
from django_zmsched.testing import drain
from tests.support import parts
from tests.support.costs import in_a_loop, rows_read, statements
from tests.support.hands import HandWorker
from tests.support.scenes import fresh
from tests.support.threads import uncommitted
from tests.support.waiting import until

pytestmark = pytest.mark.django_db
started = []


def note(tenant, n=""):
    started.append(f"{tenant}{n}")


sync = job(name="sync", fair_by="{tenant}")(note)
mail = job(name="mail", fair_by="{tenant}")(note)
plain = job(name="plain")(note)


@pytest.fixture(autouse=True)
def _clear():
    started.clear()


@pytest.mark.parametrize("slots", [1, 3, 50])
def test_keys_take_turns_across_names_and_jobs_without_one_are_one_more(slots):
    enqueue_many((sync, mail)[n % 2].prepare("a", n) for n in range(5))
    enqueue_many(plain.prepare("-", n) for n in range(3))
    plain.using(fair_key="b").enqueue("b", 0), sync.enqueue("b", 1)
    sync.using(fair_key=7).enqueue("c", 0), sync.using(priority=1).enqueue("z", 0)
    HandWorker([sync, mail, plain], slots).drain()
    assert " ".join(started) == "z0 c0 a0 b0 -0 a1 b1 -1 a2 -2 a3 a4"


def test_one_key_has_every_slot_while_it_is_alone_and_a_newcomer_is_next():
    worker = HandWorker([sync], slots=4)
    enqueue_many(sync.prepare("big", n) for n in range(50))
    running = worker.claim()
    assert len(running) == 4
    small = sync.enqueue("small")
    worker.finish(running[:1])
    assert [each.claim.id for each in worker.claim()] == [str(small.id)]


def test_a_job_that_was_handed_back_or_came_due_takes_turns_too(clock):
    enqueue_many(sync.using(delay=60).prepare(t, n) for t in "ab" for n in range(2))
    clock.advance(60), HandWorker([sync], slots=4).claim()
    claims.return_strays(Job.objects.first().replica, known=[]), drain()
    assert started == ["a0", "b0", "a1", "b1"]


def test_short_lived_workers_go_on_where_the_last_one_stopped(transactional_db):
    enqueue_many(sync.prepare(tenant, n) for tenant in "abc" for n in range(2))
    for _ in range(3):
        parts.worker([sync], max_jobs=1).run_once()
    assert started == ["a0", "b0", "c0"]


def test_keys_are_exact_and_may_be_anything():
    keys = ["a", "A", "a ", "\N{LATIN SMALL LETTER A WITH ACUTE}", '"{,}\\', "x" * 900, "x" * 901]
    enqueue_many(sync.prepare(key, n) for key in keys for n in range(2))
    drain()
    assert sorted(started[: len(keys)]) == sorted(f"{key}0" for key in keys)
    assert sync.enqueue("").fair_key is None


def test_a_key_may_name_a_field_or_a_default():
    @dataclass
    class Order:
        shop: int

    @job(name="ship", fair_by="{region}/{order.shop}")
    def ship(order: Order, region="eu"): ...

    assert ship.enqueue(Order(7)).fair_key == "eu/7"
    with pytest.raises(InvalidPayload, match="do not fit fair_by"):
        job(name="odd", fair_by="{tenant[id]}")(note).enqueue(7)


@pytest.mark.parametrize(
    ("declared", "why"),
    [
        (job(fair_by="tenant")(note), "names no argument"),
        (job(fair_by="{tenat}")(note), "fair_by names 'tenat'.*tenant"),
        (job(fair_by=7)(note), "must be a string"),
        (bulk_job(fair_by="{item}")(lambda items: None), "cannot have fair_by"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, why):
    with pytest.raises(ImproperlyConfigured, match=why):
        declared.enqueue(1)


def test_unknown_names_and_paused_queues_wait_and_are_counted():
    enqueue("unknown", fair_key="a"), sync.using(queue="paused").enqueue("a"), sync.enqueue("b")
    operations.pause_queue("paused")
    assert gauges.read().queue_due_jobs["default"] == 2
    assert drain() == 1 and started == ["b"]


def test_bulk_calls_are_among_the_jobs_without_a_key(clock):
    items = bulk_job(lambda some: started.append("call"), name="items", size=2, wait=60)
    enqueue_many([*map(items.prepare, range(5)), *(sync.prepare("a", n) for n in range(4))])
    drain()
    assert started == ["a0", "call", "a1", "call", "a2", "a3"]


@pytest.mark.only("postgresql", "mysql")
def test_a_locked_job_leaves_no_slot_idle(transactional_db):
    first = sync.using(priority=1).enqueue("a", 0)
    enqueue_many(sync.prepare(tenant, 1) for tenant in "ab")
    with uncommitted(lambda: list(Job.objects.filter(pk=first.pk).select_for_update())):
        assert len(HandWorker([sync], slots=2).claim()) == 2


@pytest.mark.only("postgresql", "sqlite")
def test_a_damaged_job_holds_up_no_other(transactional_db):
    bad, good = sync.enqueue("a"), sync.enqueue("b")
    unreadable = "-infinity" if db.connection().vendor == "postgresql" else "2020-13-45 00:00:00"
    update = "UPDATE django_zmsched_job SET next_attempt_at = %s WHERE id = %s"
    db.execute(update, [unreadable, bad.id.hex])
    drain()
    assert fresh(good).state == "done" and Job.objects.filter(reason="damaged").count() == 1


def test_a_first_fair_key_is_found_among_steady_arrivals(running):
    running(Worker([plain])).start()
    plain.enqueue("warm").wait(30)
    sent = plain.using(fair_key="k").enqueue("k")
    until(lambda: plain.enqueue("next").wait(30) and fresh(sent).finished)


def test_an_arrival_does_not_overtake_a_higher_priority_with_a_fair_key():
    (worker := HandWorker([plain, sync], slots=2)).drain()
    enqueue_many(map(sync.using(priority=1).prepare, "ab")), enqueue_many(map(plain.prepare, "cd"))
    worker.finish(worker.claim(announced=True))
    assert started == ["a", "b"]


@pytest.mark.parametrize("keys", [1, 30])
def test_a_claim_takes_no_more_statements_among_more_keys(keys):
    def cost(more):
        enqueue_many(sync.prepare(f"{more} {n}") for n in range(more))
        return statements(HandWorker([sync], slots=keys).claimer.poll)

    few = cost(40)
    assert cost(400) <= few


@pytest.mark.only("postgresql")
def test_a_claim_reads_no_more_rows_among_more_jobs_and_keys(transactional_db):
    def cost(more):
        enqueue_many(sync.prepare("big" if n % 2 else n) for n in range(more))
        enqueue_many(mail.prepare(n) for n in range(more))  # This worker lacks their handler.
        return in_a_loop(lambda: rows_read(HandWorker([sync], slots=10).claimer.poll))

    few = cost(100)
    assert cost(3000) <= few + 20
