"""What keeps it fast, held by query counts and plans. Timings belong to `make bench`."""

from types import SimpleNamespace

import pytest
from django.db import connection

from django_zmsched import DatabaseLeaseStore, Limit, cron, enqueue_many, job
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.declare.prepared import Prepared
from django_zmsched.execution.outcome import failure_of
from django_zmsched.execution.runners.inline import Inline
from django_zmsched.models import Job
from django_zmsched.runtime.worker import rounds
from django_zmsched.store import db, engines
from django_zmsched.store.jobs import claims, operations, results
from django_zmsched.store.limits import admission
from django_zmsched.store.transitions import DONE, Dead, Transition
from tests.app.tasks import record
from tests.support import attempts, parts
from tests.support.costs import in_a_loop, queries, rows_read, statements
from tests.support.hands import HandWorker
from tests.support.parts import catalog
from tests.support.threads import uncommitted


@pytest.mark.only("postgresql")
def test_an_enqueue_is_one_statement_and_a_chunk_is_two(db):
    with queries() as single:
        record.enqueue("a")
    with queries() as bulk:
        enqueue_many(record.prepare("a") for _ in range(4000))
    assert (len(single), len(bulk)) == (1, 4)


@pytest.mark.only("postgresql")
def test_notifications_wait_for_the_commit_and_are_one(db, django_capture_on_commit_callbacks):
    with queries() as sent, django_capture_on_commit_callbacks() as hooks:
        record.enqueue("a"), record.enqueue("b")
    assert len(hooks) == 1 and not any("NOTIFY" in each for each in sent)


def test_claiming_and_completing_take_no_more_statements_for_more_jobs(transactional_db):
    def statements_for(count):
        with queries() as sent:
            taken = claims.claim("replica", "default", ["record"], count)
            assert (
                len(taken),
                results.complete([attempts.done(each, record) for each in taken]),
            ) == (count, [])
        return len(sent)

    enqueue_many(record.prepare("a") for _ in range(502))
    _, one, many = in_a_loop(lambda: [statements_for(count) for count in (1, 1, 500)])
    # MySQL has no limit for idle transactions alone, so it lifts its own after each of the two.
    most = {"PostgreSQL": 2, "MySQL": 15}.get(connection.display_name, 13)
    assert one == many <= most


def results_of(count, fate, **fields):
    enqueue_many(record.prepare("a") for _ in range(count))
    taken = claims.claim("replica", "default", ["record"], count)
    return [Transition(each, spec_of(record), fate, **fields) for each in taken]


@pytest.mark.only("postgresql")
def test_failures_take_no_more_statements_for_more_jobs(transactional_db):
    def statements_for(count):
        batch = results_of(count, Dead("gave-up"), failure=failure_of(ValueError()))
        return statements(lambda: attempts.store(*batch))

    one, many = in_a_loop(lambda: [statements_for(count) for count in (1, 300)])
    assert one == many and Job.objects.filter(state="dead", attempts=1).count() == 301


def test_a_cancelled_job_does_not_slow_the_rest_of_its_results(transactional_db):
    def statements_for(count):
        batch = results_of(count, DONE)
        Job.objects.get(pk=batch[0].claim.id).cancel()
        return statements(lambda: attempts.store(*batch))

    _, few, many = in_a_loop(lambda: [statements_for(count) for count in (2, 2, 300)])
    assert few == many and Job.objects.filter(state="done").count() == 301


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("kind", [{"running": 2}, {"ordered": True}, {"rate": "2/m"}], ids=str)
def test_an_admission_takes_no_more_statements_for_more_keys(transactional_db, settings, kind):
    settings.ZMSCHED = {"LISTEN": False}  # A NOTIFY is sent or not by the time since the last.
    task = job(name="task", limit=Limit("tenants", key="{key}", **kind))(lambda key: None)

    def statements_for(keys):
        enqueue_many(task.prepare(f"{keys} {key}") for key in range(keys) for _ in range(3))
        return statements(lambda: admission.admit(db.now(), catalog(task)))

    one, many = in_a_loop(lambda: [statements_for(keys) for keys in (1, 300)])
    assert one == many
    assert Job.objects.filter(stage="ready").count() == 301 * (1 if "ordered" in kind else 2)


@pytest.mark.only("postgresql")
def test_many_queues_are_claimed_from_in_turns_and_not_in_crumbs(transactional_db, monkeypatch):
    enqueue_many(record.using(queue=f"q{n % 20}").prepare("a") for n in range(8000))
    worker = parts.worker([record])
    backlog = worker.pipeline.crews[0].backlog
    attempts.claim_ahead(monkeypatch, 1000)

    def turn():
        sent = statements(worker.claimers[0].poll)
        taken = list(iter(backlog.take, None))
        backlog.unfinished.clear()
        return sent, {each.claim.queue for each in taken}

    sent, queues = zip(*in_a_loop(lambda: [turn() for _ in range(5)]), strict=True)
    # A look at what is ready, and four claims.
    assert max(sent) <= 5 and len(set().union(*queues)) == 20


@pytest.fixture
def round_clock(monkeypatch):
    """A round also ends by time, so on the real clock a slow machine would list queues more."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rounds, "time", clock)
    return clock


def test_each_of_many_queues_costs_the_same_however_many_there_are(transactional_db, round_clock):
    def cost_of_each(queues):
        enqueue_many(record.using(queue=f"q{n}").prepare("a") for n in range(queues))
        if is_postgres := connection.vendor == "postgresql":
            db.execute("SET enable_seqscan = off")  # A table as small as this would be read whole.
        measure = rows_read if is_postgres else statements
        return measure(HandWorker([record]).drain) / queues

    few, many = in_a_loop(lambda: [cost_of_each(queues) for queues in (20, 120)])
    assert many <= 1.2 * few and Job.objects.filter(state="done").count() == 140, (few, many)


def test_a_new_queue_is_found_half_a_poll_into_a_long_round(transactional_db, round_clock):
    worker = HandWorker([record])
    enqueue_many(record.using(queue=f"q{n}").prepare("a") for n in range(20))
    worker.finish(worker.claim())
    record.using(queue="new").enqueue("a")
    for now, is_found in (0.4, False), (0.5, True):
        round_clock.now = now
        worker.finish(worker.claim())
        assert ("new" in worker.claimer._round.queues) == is_found


def test_among_many_queues_an_urgent_job_of_another_name_still_goes_first(transactional_db):
    ran = []
    usual, urgent = (job(name=e)(lambda queue, e=e: ran.append((queue, e))) for e in ("a", "b"))
    queues, worker = [f"q{n}" for n in range(20)], HandWorker([usual, urgent])
    enqueue_many(usual.using(queue=each).prepare(each) for each in queues)
    worker.finish(worker.claim())
    enqueue_many(urgent.using(queue=each, priority=1).prepare(each) for each in [*queues, "new"])
    worker.drain()
    assert len(ran) == 41 and all(ran.index((q, "b")) < ran.index((q, "a")) for q, _ in ran[1:20])


@pytest.mark.parametrize("bulky", ["payload", "metadata"])
def test_a_claim_ends_at_four_megabytes_and_keeps_the_order(transactional_db, bulky):
    text = "x" * 1_000_000
    large = record.prepare(text) if bulky == "payload" else None
    large = large or record.using(metadata={"text": text}).prepare("a")
    enqueue_many([record.prepare("a")] * 2 + [large] * 5 + [record.prepare("a")] * 2)

    taken = in_a_loop(lambda: [claims.claim("replica", "default", ["record"], 100) for _ in "12"])
    assert [len(each) for each in taken] == [6, 3]
    ids = [each.id for claimed in taken for each in claimed]
    assert ids == sorted(ids)


def test_an_idle_replica_asks_the_same_whatever_its_schedules(db):
    def idle_statements(count):
        declare = [cron("@yearly", runs="once-per-cluster", name=str(n)) for n in range(count)]
        scheduler = parts.scheduler(
            [each(lambda: None) for each in declare], leases=DatabaseLeaseStore()
        )
        scheduler.tick()
        with queries() as sent:
            scheduler.cluster.poll(scheduler.heartbeat)
        scheduler.shutdown()
        return len(sent)

    assert idle_statements(10) == idle_statements(1000) == 1


def test_an_idle_worker_asks_twice_a_poll(db):
    worker = parts.worker([job(lambda: None)])
    worker.housekeeping.do_all()
    with queries() as sent:
        worker.housekeeping.do_all(), worker.claimers[0].poll()
    assert len(sent) == 2


@pytest.fixture
def woken(transactional_db):
    """Wakes an idle worker of one slot, whose last job was in the default queue, and runs one."""
    first, second = (job(name=name)(lambda: None) for name in ("first", "second"))
    worker = parts.worker([first, second], concurrency=1)

    def wake():
        worker.claimers[0].announce(only_ready=True)
        with queries() as sent:
            worker.claimers[0].poll()
        if attempt := worker.pipeline.crews[0].backlog.take():
            worker.pipeline.crews[0].work(attempt, Inline())
            worker.pipeline.writer.flush()
        return attempt and (attempt.claim.queue, attempt.name), sent

    first.enqueue()
    in_a_loop(lambda: [wake(), wake()])
    return first, second, lambda: in_a_loop(wake)


@pytest.mark.only("postgresql")
def test_an_idle_worker_claims_in_one_statement_and_by_priority(woken):
    first, second, wake = woken
    first.enqueue(), second.using(priority=1).enqueue()
    started, sent = wake()
    assert (started, len(sent)) == (("default", "second"), 1)


@pytest.mark.only("postgresql")
def test_an_idle_worker_soon_looks_again_for_a_job_that_was_locked(transactional_db, settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 60}
    claimer = parts.worker([record]).claimers[0]
    in_a_loop(claimer.poll), record.enqueue("a"), claimer.announce(only_ready=True)
    with uncommitted(lambda: Job.objects.select_for_update().get()):
        assert in_a_loop(claimer.poll) < 1 and claimer.claimed == 0


def test_an_idle_worker_heeds_a_pause(woken):
    first, _, wake = woken
    operations.pause_queue("default")
    first.enqueue()
    assert wake()[0] is None


def test_an_idle_worker_gives_another_queue_its_turn(woken):
    first, second, wake = woken
    enqueue_many([first.prepare()] * 5 + [second.using(queue="other").prepare()])
    assert ("other", "second") in [wake()[0] for _ in range(3)]


@pytest.fixture
def crowded(transactional_db):
    """Thousands of jobs of each kind that a claim has no use for, and thousands that it has."""
    enqueue_many(record.using(delay=3600, priority=9).prepare("a") for _ in range(3000))
    enqueue_many(Prepared("other", "{}", priority=9) for _ in range(3000))
    enqueue_many(record.using(queue="other").prepare("a") for _ in range(3000))
    enqueue_many(record.prepare("a") for _ in range(3000))


@pytest.mark.only("sqlite", "mysql")
def test_elsewhere_a_claim_walks_the_ready_index_and_does_not_sort(crowded):
    with queries() as sent:
        claims.ready_names(), claims.claim("replica", "default", ["record"], 10)
    prefix = "EXPLAIN QUERY PLAN" if connection.vendor == "sqlite" else "EXPLAIN"
    reads = [each for each in sent if each.startswith("SELECT") and "ready" in each]
    for sql in reads:
        with connection.cursor() as cursor:
            cursor.execute(f"{prefix} {sql}")
            plan = str(cursor.fetchall())
        assert "zmsched_job_ready" in plan and "filesort" not in plan and "B-TREE" not in plan, sql
    assert reads


def test_large_results_are_written_a_few_at_a_time(transactional_db, monkeypatch):
    sizes, complete = [], (engine := engines.current()).complete
    monkeypatch.setattr(db, "BATCH_BYTES", 250)
    monkeypatch.setattr(engine, "complete", lambda some: sizes.append(len(some)) or complete(some))
    attempts.store(*results_of(7, DONE, result_json="1" * 100))
    assert max(sizes) == 2 and Job.objects.filter(state="done", result_json="1" * 100).count() == 7
