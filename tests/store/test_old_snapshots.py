"""Under an old snapshot, PostgreSQL's scans stay flat, and still miss nothing."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from uuid import uuid4

import pytest
from django.db import connection

from django_zmsched import (
    DatabaseLeaseStore,
    Fixed,
    Limit,
    Worker,
    batch,
    bulk_job,
    enqueue,
    enqueue_many,
    job,
)
from django_zmsched.models import AdmissionRequest, Job, LimitKey, Replica, Run
from django_zmsched.runtime.pruner import Pruner
from django_zmsched.store import connections, db, engines, replicas
from django_zmsched.store.bookmarks import horizon, indexes, looks, spans
from django_zmsched.store.engines.sql import FRESH
from django_zmsched.store.jobs import claims, gauges, operations
from django_zmsched.testing import FakeClock
from tests.support import parts, scenes
from tests.support.bookmarks import old_snapshot
from tests.support.costs import in_a_loop, rows_read
from tests.support.hands import HandWorker
from tests.support.scenes import changed
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.django_db(transaction=True)]
ran = []
SOON = timedelta(microseconds=1)


def note(n):
    ran.append(n)


def for_tenant(tenant, n):
    note(n)


def fail_once(ctx, n):
    1 / (ctx.attempt - 1), note(n)


def pass_on(n):
    note(n), n and chained.enqueue(n - 1)


def errand(ctx, n):
    ctx.sleep("nap", SOON)
    ctx.call("child", plain.prepare(n))


plain = job(name="plain")(note)
other = job(name="other")(note)
brief = job(name="brief", keep=0)(note)
paired = job(name="paired", limit=Limit("pairs", running=2))(note)
metered = job(name="metered", limit=Limit("meter", rate="100000/s"))(note)
ordered = job(name="ordered", limit=Limit("book", ordered=True))(note)
chained = job(name="chained", limit=Limit("chain", rate="100/s"))(pass_on)
flaky = job(name="flaky", backoff=Fixed(0))(fail_once)
flow = job(name="flow")(errand)
items = bulk_job(lambda numbers: None, name="items", size=5)
fair = job(name="fair", fair_by="{tenant}")(for_tenant)
_own, _shared = Limit("own", key="{tenant}", running=1), Limit("shared", running=3)
several = job(name="several", fair_by="{tenant}", limit=[_own, _shared])(for_tenant)
TASKS = [fair, several, plain, other, brief, paired, metered, ordered, flaky, flow, items]


@pytest.fixture(autouse=True)
def _quiet(settings):
    settings.ZMSCHED = {"LISTEN": False}
    ran.clear()


def mixed(n):
    return (plain, other)[n % 2].using(queue=f"q{n % 3}", priority=n % 5 // 2).prepare(n)


LOADS = {
    "mixed": lambda numbers: enqueue_many(map(mixed, numbers)),
    "dates": lambda numbers: enqueue_many(
        map(plain.using(delay=SOON, expires=60).prepare, numbers)
    ),
    "running": lambda numbers: enqueue_many(map(paired.prepare, numbers)),
    "ordered": lambda numbers: enqueue_many(map(ordered.prepare, numbers[::4])),
    "rate": lambda numbers: enqueue_many(map(metered.prepare, numbers)),
    "workflows": lambda numbers: enqueue_many(map(flow.prepare, numbers[::4])),
    "batches": lambda numbers: [batch([plain.prepare(n)]) for n in numbers[::4]],
    "fair": lambda numbers: enqueue_many(fair.prepare(n % 12, n) for n in numbers),
    "several": lambda numbers: enqueue_many(several.prepare(n % 12, n) for n in numbers),
    "debounce": lambda numbers: [
        plain.using(debounce_key=str(uuid4()), delay=SOON).enqueue(n) for n in numbers[::4]
    ],
    "bulk": lambda numbers: enqueue_many(map(items.prepare, numbers)),
}


def costs_at_two_sizes(load, cost):
    def scene():
        db.execute("SET enable_seqscan = off")  # Tables as small as these would be read whole.
        worker, found = HandWorker(TASKS, slots=50), []
        for count in (100, 400):
            # The statistics then say that no row waits, so an index of such rows looks cheap.
            LOADS[load](range(count)), worker.drain(), db.execute("ANALYZE"), cost(worker)
            found.append(rows_read(lambda: cost(worker)))
        return found

    with old_snapshot():
        return in_a_loop(scene)


@pytest.mark.parametrize("load", LOADS)
def test_jobs_cost_the_same_however_many_have_passed(bookmarks, load):
    def run_some(worker):
        LOADS[load](range(12)), worker.drain(), gauges.oldest_due(db.now())

    few, many = costs_at_two_sizes(load, run_some)
    assert many <= 1.2 * few and not Job.objects.exclude(state="done").exists()


def test_without_bookmarks_the_same_measure_grows():
    few, many = costs_at_two_sizes("mixed", lambda worker: worker.drain())
    assert many > 3 * few


def test_an_idle_replica_and_its_gauges_read_no_dead_entries(bookmarks):
    def idle(worker):
        worker.claim(), gauges.read()
        worker.service.pipeline.return_strays_if_due()

    assert max(costs_at_two_sizes("dates", idle)) < 20


def test_dates_of_one_instant_cost_the_same_each_however_many_there_are(bookmarks):
    def cost_of_each(count):
        worker, due_at = HandWorker(TASKS, slots=100), db.now() + timedelta(seconds=30)
        enqueue_many(map(plain.using(due_at=due_at).prepare, range(count)))
        with FakeClock(due_at):
            return rows_read(worker.drain) / count

    with old_snapshot():
        few, many = in_a_loop(lambda: [cost_of_each(count) for count in (1000, 6000)])
    assert many <= 1.2 * few


def test_a_job_that_stays_locked_does_not_make_claims_dearer(bookmarks, clock):
    def scene():
        db.execute("SET enable_seqscan = off")
        worker, found = HandWorker(TASKS, slots=10), []
        for n in range(100):
            clock.advance(1), enqueue_many(map(plain.prepare, [n] * 10))
        for _ in range(100):
            found.append(rows_read(lambda: worker.finish(worker.claim())))
        return found

    first = plain.enqueue(-1)
    with uncommitted(first.cancel, commit=False), old_snapshot():
        found = in_a_loop(scene)
    assert len(ran) == 1000 and max(found[50:]) <= 1.2 * max(found[10:20]), found


def test_turns_cost_the_same_all_through_a_backlog_and_forget_empty_keys(bookmarks):
    def scene():
        db.execute("SET enable_seqscan = off")
        worker = HandWorker(TASKS, slots=10)
        enqueue_many(fair.prepare(n % 10, n) for n in range(830))
        found = [rows_read(lambda: worker.finish(worker.claim())) for _ in range(80)]
        worker.drain(), worker.claim()
        return found, list(looks.last_look(indexes.FOR_TURNS).lanes(indexes.IN_TURN))

    with old_snapshot():
        found, lanes = in_a_loop(scene)
    assert len(ran) == 830 and sum(found[56:]) <= 1.2 * sum(found[8:32]), found
    assert not lanes


def test_pruning_costs_the_same_however_many_it_has_deleted(bookmarks, clock, monkeypatch):
    monkeypatch.setattr(horizon, "is_held", lambda: True)
    monkeypatch.setattr("django_zmsched.runtime.pruner._REST_A_ROW", 1)

    def scene():
        worker, pruner, found = HandWorker(TASKS, slots=50), Pruner(), []
        pruner.shortest_keep = 0

        def prune():
            clock.advance(10)
            while pruner.poll() < 1:
                pass

        for count in (100, 400):
            enqueue_many(map(brief.prepare, range(count))), worker.drain(), prune(), prune()
            found.append(rows_read(prune))
        return found

    with old_snapshot():
        few, many = in_a_loop(scene)
    assert many <= few < 20 and not Job.objects.exists()


def test_schedules_cost_the_same_however_often_they_have_fired(bookmarks, clock):
    def scene():
        scheduler, found = parts.scheduler([plain], leases=DatabaseLeaseStore()), []

        def poll():
            while not scheduler.cluster.poll(scheduler.heartbeat):
                pass

        for count in (1, 9):
            for n in range(10 * count):
                plain.schedule(f"{count} {n}", every=60, payload={"n": n})
            clock.advance(60), poll(), poll()
            found.append(rows_read(poll))
        return found

    with old_snapshot():
        few, many = in_a_loop(scene)
    assert Run.objects.filter(outcome="enqueued").count() == 100 and many <= few + 2


def late_commit():
    with uncommitted(lambda: plain.enqueue("behind")):
        yield


def late_commit_of_many():
    with uncommitted(lambda: enqueue_many(map(plain.prepare, ["behind"] * 100))):
        yield


def dated_in_the_past():
    yield
    plain.using(due_at=db.now() - timedelta(days=1)).enqueue("behind")


def moved():
    sent = plain.using(delay=3600, dedupe_key="k").enqueue("behind")
    yield
    plain.move("k", due_at=sent.enqueued_at)


def replaced():
    sent = plain.using(delay=3600, dedupe_key="k").enqueue("old")
    yield
    plain.using(dedupe_key="k", replace=True, due_at=sent.enqueued_at).enqueue("behind")


def handed_back():
    plain.enqueue("behind"), claims.claim("elsewhere", "default", ["plain"], 1)
    yield
    claims.return_strays("elsewhere", [])


def taken_from_a_dead_replica():
    plain.enqueue("behind"), claims.claim("elsewhere", "default", ["plain"], 1)
    yield
    replicas.reap()


def replayed():
    sent = changed(plain.using(priority=1).enqueue("behind"), state="dead", finished_at=db.now())
    yield
    sent.replay()


def retried():
    first = flaky.using(priority=1).enqueue("behind")
    held = (elsewhere := HandWorker([flaky])).claim()
    yield
    elsewhere.finish(held)
    assert Job.objects.get(pk=first.pk).attempts == 1


def in_a_new_lane():
    yield
    other.using(priority=7).enqueue("behind")


def inserted_by_release_1_1():
    yield
    columns = "id, name, queue, priority, stage, enqueued_at, due_at, next_attempt_at, payload_json"
    db.execute(
        f"INSERT INTO django_zmsched_job ({columns}, dedupe_seconds, {', '.join(FRESH)}) "
        "VALUES (gen_random_uuid(), 'plain', 'default', 0, 'ready', now(), now(), "
        f"""now() - interval '1 hour', '{{"n":"behind"}}', 0{", %s" * len(FRESH)})""",
        [*FRESH.values()],
    )


@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize(
    "way",
    [
        *(late_commit, late_commit_of_many, dated_in_the_past, moved, replaced, handed_back),
        *(taken_from_a_dead_replica, replayed, retried, in_a_new_lane, inserted_by_release_1_1),
    ],
)
def test_a_job_that_lands_behind_the_bookmarks_is_first_at_the_next_poll(bookmarks, way, announced):
    next(steps := way())

    def scene():
        worker = HandWorker(TASKS)
        enqueue_many(map(plain.prepare, range(20))), worker.drain()
        enqueue_many(map(plain.prepare, range(20, 30)))
        worker.crew.intake.is_caught_up = announced
        in_thread(lambda: next(steps, None)).result(30)
        worker.finish(worker.claim(announced=announced))

    with old_snapshot():
        in_a_loop(scene)
    assert ran[:21] == [*range(20), "behind"]


@pytest.mark.parametrize("task", [paired, ordered, flow])
def test_limits_and_workflows_see_what_commits_late(bookmarks, task):
    worker = HandWorker(TASKS, slots=5)
    with uncommitted(lambda: task.enqueue("behind")):
        enqueue_many(map(task.prepare, range(5))), worker.drain()
    worker.drain()
    assert sorted(ran[:5]) == [*range(5)] and ran[5:] == ["behind"]


def test_an_event_and_a_date_that_commit_late_are_seen(bookmarks):
    listen = job(name="listen")(lambda ctx: note(ctx.receive("go")))
    worker, (early, late) = HandWorker([listen, plain]), (listen.enqueue(), listen.enqueue())
    worker.drain()
    with uncommitted(lambda: [late.send("go", 3), plain.using(delay=SOON).enqueue(4)]):
        early.send("go", 1), plain.using(delay=SOON).enqueue(2), worker.drain()
    worker.drain()
    assert (sorted(ran[:2]), sorted(ran[2:])) == ([1, 2], [3, 4])


def test_a_job_that_was_locked_is_not_forgotten(bookmarks):
    worker, first = HandWorker(TASKS), plain.enqueue("locked")
    with uncommitted(first.cancel, commit=False):
        enqueue_many(map(plain.prepare, range(3)))
        for _ in range(5):
            worker.finish(worker.claim())
    worker.drain()
    assert ran == [0, 1, 2, "locked"]


def test_a_limit_holds_between_replicas_that_each_have_bookmarks(bookmarks):
    pool, dice, most = [ThreadPoolExecutor(1) for _ in range(3)], random.Random(1), 0
    workers = {each: HandWorker(TASKS, slots=3) for each in pool}
    holding = {each: [] for each in pool}
    for each in pool:
        each.submit(connections.install, "loop", 60).result()
    for n in range(150):
        own = dice.choice(pool)
        if dice.random() < 0.5:
            paired.using(priority=dice.randrange(2)).enqueue(n)
        if holding[own] and dice.random() < 0.6:
            own.submit(workers[own].finish, [holding[own].pop()]).result()
        holding[own] += own.submit(workers[own].claim).result()
        most = max(most, Job.objects.filter(stage="ready", finished_at=None).count())
    for each in pool:
        each.submit(workers[each].finish, holding[each]).result()
    pool[0].submit(workers[pool[0]].drain).result()
    for each in pool:
        each.submit(lambda: connection.close()).result(), each.shutdown()
    assert most == 2 and len(ran) == Job.objects.count()


def test_room_that_is_passed_on_just_after_an_admissions_look_still_counts(bookmarks, monkeypatch):
    [paired.enqueue(n) for n in range(5)]
    worker, look = HandWorker(TASKS), looks.look
    running = worker.claim()

    def look_and_be_overtaken(*args):
        marks = look(*args)
        monkeypatch.setattr(looks, "look", look)
        in_thread(worker.finish, running).result(30)
        return marks

    monkeypatch.setattr(looks, "look", look_and_be_overtaken)
    assert len(engines.current().in_use(["pairs"])) == 2 and ran == [0]


def test_a_job_that_is_moved_just_after_a_look_is_not_overtaken(bookmarks, clock, monkeypatch):
    for n, key in enumerate("abc"):
        ordered.using(dedupe_key=key, delay=20 * n).enqueue(key)
    worker, look, moved_to = HandWorker(TASKS), looks.look, clock.now() + timedelta(seconds=25)
    running = worker.claim()
    clock.advance(60), worker.claim()

    def look_and_be_overtaken(*args):
        marks = look(*args)
        monkeypatch.setattr(looks, "look", look)
        in_thread(lambda: ordered.move("b", due_at=moved_to)).result(30)
        return marks

    monkeypatch.setattr(looks, "look", look_and_be_overtaken)
    worker.finish(running), worker.drain()
    assert ran == ["a", "b", "c"]


def test_requests_do_not_pile_up_behind_a_rate_that_is_used_up(bookmarks, clock):
    hourly = job(name="hourly", limit=Limit("hourly", rate="1/h"))(note)
    worker = HandWorker([hourly])
    for n in range(20):
        hourly.enqueue(n), worker.finish(worker.claim()), clock.advance(1)
    assert AdmissionRequest.objects.count() <= 2
    clock.advance(3600), worker.drain()
    assert ran == [0, 1]


@pytest.mark.parametrize("straggler", ["expired", "running"])
def test_a_job_that_stays_among_others_that_pass_does_not_make_them_dearer(
    bookmarks, clock, straggler
):
    task = plain.using(expires=1) if straggler == "expired" else metered

    def scene():
        db.execute("SET enable_seqscan = off")
        worker, found, running = HandWorker(TASKS, slots=30), [], []
        if straggler == "expired":
            enqueue("unknown", expires=0.1)
        else:
            task.enqueue("long"), worker.claim()

        def overlap():
            """Some of the jobs are unfinished at every look."""
            clock.advance(0.5), enqueue_many(map(task.prepare, range(5)))
            earlier, running[:] = running[:], worker.claim()
            worker.finish(earlier)

        for _ in range(60):
            found.append(rows_read(overlap))
        return found

    with old_snapshot():
        found = in_a_loop(scene)
    assert len(ran) == 295 and max(found[45:]) <= 1.2 * max(found[5:20]), found


def test_a_rates_row_is_not_rewritten_for_every_job(bookmarks, monkeypatch, settings):
    monkeypatch.setattr(horizon, "is_held", lambda: True)
    settings.ZMSCHED = {"POLL_INTERVAL": 3600}
    worker = HandWorker(TASKS, slots=50)
    for _ in range(2):  # A check that lets many jobs through is followed by another at once.
        enqueue_many(map(metered.prepare, range(200))), worker.service.housekeeping.do_all()
    for n in range(10):
        metered.enqueue(n), worker.drain()
    assert len(ran) == 401 and len(LimitKey.objects.get().admitted) == 401


def test_a_worker_comes_back_to_a_rate_that_has_rested(running, monkeypatch):
    monkeypatch.setattr(horizon, "OLD", 0)
    worker = running(Worker([chained]))
    worker.start(), until(horizon.is_held), chained.enqueue(3)
    assert until(lambda: ran == [3, 2, 1, 0])


def test_a_lowered_limit_holds_as_the_running_jobs_end(bookmarks):
    def with_limit(running):
        return job(name="paired", limit=Limit("pairs", running=running))(note)

    enqueue_many(map(with_limit(5).prepare, range(20)))
    started, lowered = HandWorker([with_limit(5)], slots=9).claim(), HandWorker([with_limit(2)])
    in_use = []
    for each in started:
        each.spec = lowered.service.pipeline.jobs["paired"]
        lowered.finish([each]), lowered.service.housekeeping.do_all()
        in_use.append(Job.objects.filter(stage="ready", finished_at=None).count())
    assert in_use == [4, 3, 2, 2, 2]


def test_a_row_that_is_changed_by_hand_is_found_by_a_later_look_from_the_head(
    bookmarks, monkeypatch, settings
):
    settings.ZMSCHED = {"POLL_INTERVAL": 1e-6}
    monkeypatch.setattr(horizon, "rest_after", lambda began: 0)
    worker, sent = HandWorker(TASKS), plain.using(delay=3600).enqueue(1)
    worker.drain(), changed(sent, stage="ready", next_attempt_at=db.now()), worker.drain()
    assert ran == [1]


def test_spans_keep_their_order_when_the_connections_clocks_go_back(bookmarks):
    back = datetime(2025, 10, 26, 1, tzinfo=UTC)  # In Berlin, 03:00 becomes 02:00.

    def scene():
        db.connection().settings_dict["TIME_ZONE"] = "Europe/Berlin"
        (worker := HandWorker(TASKS)).claim()
        assert db.connection().timezone_name == "Europe/Berlin"
        for minutes in (10, -10, 50, -50):
            plain.using(due_at=back + timedelta(minutes=minutes)).enqueue(minutes)
        assert gauges.oldest_due(db.now()) == {("default", "plain"): back - timedelta(minutes=50)}
        worker.drain()

    in_a_loop(scene)
    assert ran == [-50, -10, 10, 50]


def test_bookmarks_start_afresh_on_a_server_that_has_lost_transactions(bookmarks):
    looks.look(indexes.FOR_CLAIMS).moment["next"] += 10**6
    plain.enqueue(1)
    assert claims.ready_names() == {"default": (["plain"], [])}


@pytest.mark.parametrize("why", ["too many lanes", "a date out of range"])
def test_where_a_look_cannot_help_jobs_are_found_without(bookmarks, monkeypatch, why):
    monkeypatch.setattr(looks, "_GIVEN_UP", 30)
    enqueue_many(plain.using(priority=-n).prepare(n) for n in range(9))
    if why == "too many lanes":
        monkeypatch.setattr(looks, "MOST_SPANS", 5)
    else:
        (
            plain.using(delay=1, priority=1).enqueue(0),
            plain.using(queue="paused", priority=1).enqueue(0),
        )
        operations.pause_queue("paused")
        db.execute(
            "UPDATE django_zmsched_job SET next_attempt_at = '20000-01-01' WHERE priority = 1"
        )
    HandWorker(TASKS).drain()
    assert ran == [*range(9)] and looks.last_look(indexes.FOR_CLAIMS) is None


def test_a_replica_takes_up_bookmarks_for_an_old_snapshot_but_not_beside_release_1_1(
    running, monkeypatch, settings
):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.05, "LEASE": 1.5}
    monkeypatch.setattr(horizon, "OLD", 0.2)
    running(Worker([plain])).start()
    assert plain.enqueue(1).wait(30).state == "done"
    with old_snapshot():
        until(horizon.is_held)
        assert plain.enqueue(2).wait(30).state == "done"
        older = scenes.replica("1.1")
        until(lambda: not horizon.is_held()), older.delete(), until(horizon.is_held)


def test_a_look_notices_a_replica_of_release_1_1_at_once(monkeypatch):
    monkeypatch.setattr(horizon, "OLD", 0)

    def scene():
        horizon.check()
        before = looks.look(indexes.FOR_CLAIMS)
        scenes.replica("1.1")
        return bool(before), looks.look(indexes.FOR_CLAIMS), horizon.is_held()

    assert in_a_loop(scene) == (True, None, False)


def test_no_bookmarks_are_used_without_an_old_snapshot():
    in_a_loop(horizon.check)
    assert not horizon.is_held()


def test_a_snapshot_of_another_role_is_noticed_though_its_start_is_hidden(monkeypatch):
    monkeypatch.setattr(horizon, "OLD", 0.3)
    monkeypatch.setattr(horizon, "_readings", deque(maxlen=1000))
    role = f"{connection.settings_dict['NAME']}_user"
    db.execute(f"CREATE ROLE {role}; GRANT SELECT ON {Replica._meta.db_table} TO {role}")

    def scene():
        db.execute(f"SET ROLE {role}"), horizon.check()
        return horizon.is_held()

    try:
        with old_snapshot():
            plain.enqueue(1)
            assert not in_a_loop(scene) and until(lambda: in_a_loop(scene))
    finally:
        db.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("seed", range(20))
def test_joining_and_halving_spans_uncovers_no_row(seed):
    dice, start = random.Random(seed), datetime(2030, 1, 1, tzinfo=UTC)

    def any_span():
        first = start + timedelta(seconds=dice.randrange(60))
        last = first + timedelta(seconds=dice.choice([0, 0, 1, 5]))
        return spans.Span(first, dice.choice([spans.ANY_ID, "5", "9"]), last, dice.choice([0, 9]))

    def covered(some):
        rows = ((start + timedelta(seconds=n / 2), id) for n in range(140) for id in "159")
        return {row for row in rows if any(s[:2] <= row and row[0] <= s.last for s in some)}

    given = [any_span() for _ in range(dice.randrange(1, 25))]
    joined = spans.joined(given, 9, 4)
    assert covered(given) <= covered(joined) == covered(spans.halve_if_stuck(joined, joined))
    assert all(one.last < following.first for one, following in pairwise(joined))
