"""Mixed loads keep their order, and no backlog delays what is not its own."""

import random

import pytest

from django_zmsched import Limit, Worker, batch, enqueue_many, job
from django_zmsched.declare.prepared import Prepared
from django_zmsched.execution.observers import Observers
from django_zmsched.models import Batch, Job
from django_zmsched.runtime.heartbeat import Heartbeat
from django_zmsched.runtime.worker.housekeeping import Housekeeping
from django_zmsched.runtime.worker.pipeline import Pipeline
from django_zmsched.store import batches, db
from django_zmsched.store.jobs import claims, promotion
from django_zmsched.store.limits import admission
from django_zmsched.store.records import Wanted
from tests.app.tasks import record
from tests.support.costs import in_a_loop, statements
from tests.support.parts import catalog
from tests.support.threads import uncommitted

NAMES = [*(f"name {n}" for n in range(30)), 'q"uo\\te', "100%s", "a,b {c}", "NULL"]


def in_line():
    ready = Job.objects.filter(state="pending", name__in=NAMES)
    line = ready.order_by("-priority", "next_attempt_at", "id").values_list("pk", flat=True)
    return [str(id) for id in line]


def claim(most):
    return [each.id for each in claims.claim("replica", "default", NAMES, most)]


@pytest.mark.parametrize("mix", ["even", "in runs", "lopsided"])
def test_claims_over_many_names_keep_the_order_of_the_queue(transactional_db, mix):
    pick = random.Random(1).choice
    name = {
        "even": lambda n: pick([*NAMES, "unknown"]),
        "in runs": lambda n: NAMES[n // 40],
        "lopsided": lambda n: pick(NAMES) if n % 9 == 0 else NAMES[-1],
    }[mix]
    enqueue_many(Prepared(name(n), "{}", priority=pick([0, 0, 0, 1, -1])) for n in range(600))
    expected = in_line()
    taken = in_a_loop(lambda: [claim(most) for most in (1, 7, 100, 300, 300)])
    assert [len(each) for each in taken[:4]] == [1, 7, 100, 300]
    assert [id for each in taken for id in each] == expected


@pytest.mark.only("postgresql", "mysql")
def test_a_claim_over_many_names_passes_over_locked_jobs_and_is_still_full(transactional_db):
    enqueue_many(Prepared(NAMES[n % len(NAMES)], "{}") for n in range(300))
    line = in_line()
    with uncommitted(lambda: [Job.objects.select_for_update().get(pk=id) for id in line[:120]]):
        assert in_a_loop(lambda: claim(100)) == line[120:220]


@pytest.mark.only("postgresql")
def test_arrivals_are_claimed_from_our_own_queues_and_names_alone(transactional_db):
    queues = ("ours", "capped", "theirs")
    enqueue_many(Prepared(name, "{}", queue=q) for q in queues for name in [*NAMES[-4:], "other"])
    taken, were_all = in_a_loop(
        lambda: claims.claim_arrivals("replica", Wanted(NAMES, queues[:2], ["capped"]), 8)
    )
    assert [(each.queue, each.name) for each in taken] == [("ours", name) for name in NAMES[-4:]]
    assert were_all


@pytest.mark.parametrize("apart", [{"queue": "other"}, {"priority": 1}], ids=str)
def test_dates_that_come_due_together_delay_no_other_line(
    transactional_db, clock, monkeypatch, apart
):
    monkeypatch.setattr(promotion, "BY_TIME", 10), monkeypatch.setattr(promotion, "BY_QUEUE", 10)
    enqueue_many(record.using(delay=60).prepare("crowd") for _ in range(500))
    lone = record.using(delay=61, **apart).enqueue("lone")
    early = record.using(delay=63, **apart).enqueue("not yet")
    clock.advance(62)
    assert promotion.promote(clock.now()) < 250
    assert [Job.objects.get(pk=each.pk).stage for each in (lone, early)] == ["ready", "later"]
    assert Worker().run_once() == 501


@pytest.fixture
def crowded_limit(db, monkeypatch):
    monkeypatch.setattr(admission, "KEYS", 10)
    ran = []
    crowd = job(name="crowd", limit=Limit("crowd", key="{n}", running=1))(lambda n: ran.append(n))
    lone = job(name="lone", limit=Limit("lone", running=1))(lambda: ran.append("lone"))
    enqueue_many(crowd.prepare(n) for n in range(100))
    lone.enqueue()
    return crowd, lone, ran


def test_a_limit_with_many_keys_delays_no_other_limit(crowded_limit):
    known = catalog(*crowded_limit[:2])
    assert admission.admit(db.now(), known) == {"crowd": (10, 10), "lone": (1, 1)}


def test_a_limit_with_many_keys_does_not_fill_the_queue_ahead_of_others(crowded_limit, monkeypatch):
    monkeypatch.setattr("django_zmsched.runtime.worker.housekeeping._CROWDED_REST", 3600)
    crowd, lone, ran = crowded_limit
    assert Worker([crowd, lone]).run_once() == 101
    assert ran.index("lone") == 10


def test_many_open_batches_cost_no_more_and_each_still_closes(db, clock, monkeypatch):
    monkeypatch.setattr(batches, "_PAGE", 3)
    housekeeping = Housekeeping(Pipeline({}, Heartbeat(clock, 3600), Observers()))

    def start(count):
        return [batch([record.using(delay=3600).prepare("a")]) for _ in range(count)]

    def turn():
        clock.advance(1)
        return statements(housekeeping.do_all)

    def closed():
        return set(Batch.objects.exclude(state="open"))

    first, second, *_ = start(7)
    _, among_few = turn(), turn()
    start(23)
    assert turn() == among_few

    first.jobs.get().cancel(), turn(), turn()
    assert closed() == {first}
    # As release 1.1 leaves it, so that only the round through the pages can find it.
    second.jobs.update(state="cancelled", finished_at=clock.now(), awaited_at=None)
    for _ in range(12):
        turn()
    assert closed() == {first, second}
