import threading
from datetime import timedelta
from enum import Enum

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_zmsched import GiveUp, Limit, Retry, Snooze, Worker, enqueue, enqueue_many, job
from django_zmsched.declare import limits
from django_zmsched.models import AdmissionRequest, Job, LimitKey
from django_zmsched.store import pruning, replicas
from django_zmsched.store.jobs import claims
from django_zmsched.store.limits import admission, redeploys
from django_zmsched.store.limits.catalog import Catalog
from django_zmsched.testing import drain
from tests.support.parts import catalog
from tests.support.threads import uncommitted
from tests.support.waiting import until

ONE = Limit("one", key="{tenant}", running=1)


def stages():
    return [j.stage if j.state == "pending" else j.state for j in Job.objects.order_by("pk")]


def admit(clock):
    admission.admit(clock.now(), Catalog({"sync": limits.read_all(ONE, "limit")}))


@pytest.fixture
def sync(db):
    return job(name="sync", limit=ONE)(lambda tenant: None)


def test_each_key_has_its_room_and_jobs_that_name_one_limit_share_it(sync, clock):
    other = job(name="other", limit=ONE)(lambda tenant=1: None)
    sync.enqueue(1), other.enqueue(), sync.enqueue("1 "), sync.enqueue("x" * 500)
    admit(clock)
    assert stages() == ["ready", "held", "ready", "ready"]
    assert not AdmissionRequest.objects.exists()  # So the held job is not polled.
    assert drain() == 4


@pytest.mark.parametrize("way_out", ["cancel", "move", "crash", "hand back"])
def test_room_comes_back_when_a_claim_is_taken_away(sync, clock, way_out):
    sync.using(dedupe_key="first").enqueue(1), sync.using(priority=-1).enqueue(1)
    admit(clock)
    [_] = claims.claim("dead", "default", ["sync"], 10)
    {
        "cancel": lambda: sync.cancel("first"),
        "move": lambda: sync.move("first", due_at=clock.now() + timedelta(days=1)),
        "crash": replicas.reap,
        "hand back": lambda: claims.return_strays("dead", known=[]),
    }[way_out]()
    admit(clock)
    assert stages().count("ready") == 1
    drain()
    assert stages()[1] == "done"


@pytest.mark.parametrize("error", [None, GiveUp(), Retry(after=60), Snooze(after=60)], ids=repr)
@pytest.mark.parametrize("atomic", [False, True])
def test_room_comes_back_however_a_handler_ends(db, error, atomic):
    @job(limit=ONE, atomic=atomic)
    def sync(tenant, first=False):
        if first and error:
            raise error

    sync.enqueue(1, first=True)
    second = sync.enqueue(1)
    drain()
    assert (second.wait(0).state, second.attempts) == ("done", 1)


def test_a_timed_out_handler_that_still_runs_keeps_its_room(running):
    release = threading.Event()
    sync = job(limit=ONE, attempts=1)(lambda tenant, hang: hang and release.wait(30))
    sync.using(timeout=0.05).enqueue(1, True)
    second = sync.enqueue(1, False)
    running(Worker([sync], on_error=lambda *args: None)).start()
    until(lambda: Job.objects.filter(attempts=1) and not AdmissionRequest.objects.exists())
    assert stages() == ["running", "held"]
    release.set()
    assert second.wait(30).state == "done"


def test_a_rate_holds_in_any_window(db, clock):
    starts = []
    call = job(limit=Limit("api", rate="3/m"))(lambda: starts.append(clock.now()))
    call.enqueue(), drain(), clock.advance(40)
    enqueue_many(call.prepare() for _ in range(6))
    for _ in range(15):
        drain(), clock.advance(10.001)
    assert [round((each - starts[0]).total_seconds()) for each in starts] == [
        0,
        40,
        40,
        60,
        100,
        100,
        120,
    ]


def test_ordered_goes_by_the_time_due_and_a_retry_keeps_its_place(db, clock):
    order = []

    @job(limit=Limit("book", key="{account}", ordered=True))
    def post(ctx, account, word):
        order.append(word)
        if word == "first" and ctx.attempt == 1:
            raise Retry(after=60)

    post.using(priority=9).enqueue("a", "second")
    post.using(due_at=clock.now() - timedelta(hours=1)).enqueue("a", "first")
    post.using(delay=30).enqueue("a", "third")
    post.enqueue("b", "other")
    drain(), clock.advance(30), drain()
    assert order == ["first", "other"]
    clock.advance(30), drain()
    assert order[2:] == ["first", "second", "third"]


def test_jobs_from_an_enqueuer_that_knows_no_limit_are_put_under_it(db, clock):
    call = job(name="call", limit=Limit("api", rate="2/m"))(lambda: None)
    for _ in range(5):
        enqueue("call")
    assert Worker([call]).run_once() == 2
    assert stages() == ["done"] * 2 + ["held"] * 3
    assert set(Job.objects.filter(state="pending").values_list("attempts", flat=True)) == {0}


@pytest.mark.parametrize(
    "deployed",
    [
        None,
        Limit("api", rate="100/m"),
        Limit("renamed", running=1),
        Limit("api", key="{n}", running=1),
    ],
    ids=["removed", "raised", "renamed", "rekeyed"],
)
def test_a_deploy_that_changes_a_limit_strands_no_job(db, clock, deployed):
    old = job(name="call", limit=Limit("api", rate="1/d"))(lambda n: None)
    enqueue_many(old.prepare(n) for n in range(4))
    assert Worker([old]).run_once() == 1
    assert Worker([job(name="call", limit=deployed)(lambda n: None)]).run_once() == 3


def test_an_enqueuer_with_another_key_strands_no_job(sync, clock):
    old = job(name="sync", limit=Limit("one", running=1))(lambda tenant: None)
    enqueue_many(old.prepare(n) for n in range(4))
    assert Worker([sync]).run_once() == 4


def test_a_key_is_made_of_the_arguments_as_they_are_stored(db):
    region = Enum("Region", {"EU": "eu"}, type=str)

    @job(name="sync", limit=Limit("one", key="{tenant}", running=1))
    def sync(tenant: region): ...

    assert sync.enqueue(region.EU).limit_key == "one:eu"


def test_a_claim_that_comes_back_late_goes_through_its_rate_again(db, clock):
    starts, limit = [], Limit("api", rate="1/m")
    call = job(name="call", limit=limit)(lambda: starts.append(clock.now()))
    call.enqueue(), admission.admit(clock.now(), catalog(call))
    [_] = claims.claim("replica", "default", ["call"], 1)
    clock.advance(2), call.enqueue(), admission.admit(clock.now(), catalog(call))
    clock.advance(18), claims.return_strays("replica", known=[])
    while len(starts) < 2:
        Worker([call]).run_once(), clock.advance(15)
    assert starts[1] - starts[0] >= timedelta(minutes=1)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_job_that_waits_for_the_one_write_lock_keeps_its_room_under_a_rate(
    db, clock, monkeypatch, atomic
):
    limit = Limit("api", rate="1/m")
    call = job(name="call", limit=limit, atomic=atomic)(lambda: None)
    call.enqueue(), call.enqueue(), admission.admit(clock.now(), catalog(call))
    [_] = claims.claim("replica", "default", ["call"], 1)
    monkeypatch.setattr(replicas, "reap", lambda *args, **kwargs: 0)
    clock.advance(62), Worker([call]).run_once()
    waits = atomic and connection.vendor == "sqlite"
    assert stages() == ["running", "held" if waits else "done"]


@pytest.mark.parametrize("deployed", [None, Limit("one", key="#{tenant}", running=2)])
def test_a_deploy_costs_no_more_queries_for_more_keys(sync, clock, deployed):
    enqueue_many(sync.prepare(n % 100) for n in range(200))
    admit(clock)
    with CaptureQueriesContext(connection) as queries:
        assert redeploys.review(Catalog({"sync": limits.read_all(deployed, "limit")})) == 100
    assert len(queries) < 20


def test_a_job_that_leaves_a_shared_limit_is_freed_and_the_other_stays_held(db, clock):
    daily = Limit("api", rate="1/d")
    stays, leaves = (job(name=name, limit=daily)(lambda: None) for name in ("stays", "leaves"))
    stays.enqueue(), stays.enqueue(), leaves.enqueue(), leaves.using(delay=60).enqueue()
    Worker([stays, leaves]).run_once()
    deployed = Worker([stays, job(name="leaves")(lambda: None)])
    deployed.run_once(), clock.advance(60), deployed.run_once()
    assert stages() == ["done", "held", "done", "done"]


def test_idle_keys_are_pruned_and_a_rate_is_remembered_until_then(db, clock):
    call = job(limit=Limit("api", key="{n}", rate="1/d"))(lambda n: None)
    call.enqueue(1), drain(), clock.advance(timedelta(hours=23))
    list(pruning.prune())
    call.enqueue(1)
    assert drain() == 0
    clock.advance(timedelta(hours=2)), drain(), clock.advance(timedelta(days=2))
    list(pruning.prune())
    assert stages() == ["done", "done"] and not LimitKey.objects.exists()


@pytest.mark.only("postgresql", "mysql")
def test_a_callers_open_transaction_holds_up_no_other_job_of_its_key(running):
    sync = job(limit=ONE)(lambda tenant: None)
    running(Worker([sync])).start()
    with uncommitted(lambda: sync.enqueue(1)) as slow:
        assert sync.enqueue(1).wait(30).state == "done"
    assert slow.wait(30).state == "done"


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize(("ordered", "expected"), [(False, "ready"), (True, "held")])
def test_a_caller_who_holds_the_first_job_stalls_only_an_ordered_limit(
    transactional_db, clock, ordered, expected
):
    task = job(name="task", limit=Limit("l", running=1, ordered=ordered))(lambda: None)
    joining = task.using(coalesce_key="k")
    joining.enqueue(), task.enqueue()
    with uncommitted(joining.enqueue):
        admission.admit(clock.now(), catalog(task))
        assert stages() == ["held", expected]
    clock.advance(1)
    assert drain() == 2


@pytest.mark.slow
def test_a_long_memory_of_starts_is_seldom_rewritten_and_is_exact(transactional_db, clock):
    call = job(name="call", limit=Limit("api", rate="450/d"))(lambda: None)
    enqueue_many(call.prepare() for _ in range(400))
    assert Worker([call]).run_once() == 400
    stored = set()
    for done in range(401, 451):
        clock.advance(60), call.enqueue()
        assert drain() == 1
        row = LimitKey.objects.get()
        stored.add(len(row.starts))
        # Release 1.0 counts both lists, whatever is in them.
        assert len(row.starts) + len(row.admitted) == done
    assert len(stored) <= 3
    enqueue_many(call.prepare() for _ in range(420))
    assert drain() == 0
    clock.advance(timedelta(days=1) - timedelta(minutes=50) + timedelta(seconds=30))
    assert Worker([call]).run_once() == 400
