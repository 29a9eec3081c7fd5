"""`@bulk_job`: many jobs in one call."""

import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from django_zmsched import (
    Fixed,
    GiveUp,
    InvalidOption,
    InvalidPayload,
    Limit,
    Snooze,
    Worker,
    batch,
    bulk_job,
    enqueue_many,
    job,
)
from django_zmsched.declare.prepared import Prepared
from django_zmsched.models import Job
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.runtime.worker import gathering
from django_zmsched.store import db
from django_zmsched.store.jobs import claims
from django_zmsched.testing import drain
from tests.app.models import Effect
from tests.support.costs import statements
from tests.support.scenes import changed, fresh
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


@dataclass
class Event:
    tenant: str
    n: int


class Tracing:
    tracing_keys = ("trace",)

    def on_enqueue(self, prepared):
        prepared.metadata["trace"] = prepared.id.hex


def recording(then=lambda items: None, **options):
    """Return a bulk job, and the list of its calls."""
    calls = []

    @bulk_job(name="bulk", backoff=Fixed(10), **options)
    def task(items):
        calls.append(list(items))
        return then(items)

    return task, calls


def send(task, items, **options):
    return [task.using(**options).enqueue(each) for each in items]


def settle(clock):
    while drain(on_error=lambda *args: None) or Job.objects.filter(state="pending").exists():
        clock.advance(10)


def write(items):
    Effect.objects.bulk_create(Effect(key=str(each)) for each in items)


def written():
    return sorted(map(int, Effect.objects.values_list("key", flat=True)))


def explained(sent):
    return timeline.explain(fresh(sent), Cluster.read())


def test_calls_are_full_and_in_line_order_and_each_item_is_a_job():
    task, calls = recording(size=3)
    sent = [*send(task, range(5)), *send(task, [5, 6], priority=1)]
    assert drain() == 7 and calls == [[5, 6, 0], [1, 2, 3], [4]]
    assert {(fresh(each).state, each.attempts) for each in sent} == {("done", 1)}
    assert sent[0].payload == {"item": 0}


def test_a_call_waits_until_it_is_full_or_its_oldest_item_has_waited(clock):
    task, calls = recording(size=3, wait=60)
    send(task, [0]), clock.advance(59), send(task, [1])
    assert drain() == 0
    clock.advance(1), drain(), send(task, [2, 3, 4, 5]), drain()
    assert calls == [[0, 1], [2, 3, 4]]


def test_a_worker_makes_the_call_when_the_wait_is_over_and_not_at_its_next_poll(running, settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 3600}
    task, calls = recording(size=3, wait=0.3)
    send(task, [0, 1])
    running(Worker([task])).start()
    assert until(lambda: calls) == [[0, 1]]


def test_a_running_worker_hears_of_items_among_other_jobs(running, settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 3600}
    (task, calls), other = recording(), job(name="other")(lambda: None)
    running(Worker([task, other])).start()
    for n in range(5):
        other.enqueue().wait(30), enqueue_many([other.prepare(), task.prepare(n)])
        until(lambda n=n: [n] in calls)


def test_eager_does_not_wait(settings):
    settings.ZMSCHED = {"EAGER": True}
    assert recording(wait=60)[0].enqueue(1).state == "done"


@pytest.mark.parametrize("first", ["bulk", "plain"])
def test_priority_holds_between_calls_and_other_jobs(first):
    task, calls = recording(size=2)
    plain = job(name="plain")(lambda n: calls.append(n))
    send(plain, range(30), priority=int(first == "plain"))
    send(task, "abcd", priority=int(first == "bulk")), drain()
    ours, others = [["a", "b"], ["c", "d"]], [*range(30)]
    assert calls == (ours + others if first == "bulk" else others + ours)


def test_items_that_wait_do_not_hold_up_other_jobs(clock):
    task, calls = recording(size=9, wait=60)
    waiting, plain = task.enqueue(1), job(name="plain")(lambda: None).enqueue()
    drain()
    assert (calls, fresh(plain).state, fresh(waiting).token) == ([], "done", 0)


@pytest.mark.only("postgresql", "mysql")
def test_a_locked_item_or_job_does_not_hold_up_later_calls():
    (task, calls), plain = recording(size=2), job(name="plain")(lambda: None)
    locked = [plain.enqueue(), *send(task, [0, 1, 2])]
    send(task, [3, 4, 5])
    with uncommitted(lambda: [each.cancel() for each in locked], commit=False):
        drain()
    drain()
    assert [n for each in calls for n in each] == [3, 4, 5, 0, 1, 2]


def test_items_and_results_are_typed_by_the_lists():
    @bulk_job
    def task(events: list[Event]) -> list[Event | Exception]:
        return [Event(each.tenant, each.n + 1) for each in events]

    sent = send(task, [Event("a", 1), Event("b", 2)])
    drain()
    assert [fresh(each).result for each in sent] == [Event("a", 2), Event("b", 3)]
    with pytest.raises(InvalidPayload, match="argument 'item'"):
        task.enqueue("no event")


def test_a_call_has_one_groups_items_and_each_group_fills_up_by_itself(clock):
    calls = []

    @bulk_job(size=3, wait=60, group_by="{item.tenant}")
    def task(events: list[Event]):
        calls.append([(each.tenant, each.n) for each in events])

    send(task, [Event(tenant, n) for n, tenant in enumerate("cabababd")]), drain()
    assert calls == [[("a", 1), ("a", 3), ("a", 5)], [("b", 2), ("b", 4), ("b", 6)]]
    clock.advance(60), drain()
    assert calls[2:] == [[("c", 0)], [("d", 7)]]


def test_items_of_different_contexts_never_share_a_call_but_those_of_different_traces_do(settings):
    settings.ZMSCHED = {"MIDDLEWARE": [f"{__name__}.Tracing"]}
    calls = []
    task = bulk_job(lambda ctx, items: calls.append((ctx.metadata.get("schema"), items)), name="b")
    for n in range(6):
        task.using(metadata={"schema": "xy"[n % 2]} if n < 4 else {}).enqueue(n)
    drain()
    assert calls == [("x", [0, 2]), ("y", [1, 3]), (None, [4, 5])]


def test_items_from_a_process_without_the_code_are_grouped_by_the_worker():
    calls = []

    @bulk_job(name="b", group_by="{item[0]}")
    def task(ctx, items):
        calls.append((ctx.metadata["schema"], items))

    task.prepare("a")
    items = [(schema, f"{group}{n}") for n in "12" for schema in "xy" for group in "ab"]
    enqueue_many(Prepared("b", f'{{"item":"{e}"}}', metadata={"schema": s}) for s, e in items)
    drain()
    assert sorted(calls) == [(s, [f"{group}1", f"{group}2"]) for s in "xy" for group in "ab"]
    assert set(Job.objects.values_list("state", "attempts")) == {("done", 1)}


@pytest.mark.parametrize("atomic", [False, True])
def test_an_entry_is_an_items_result_or_its_own_failure(clock, atomic):
    entries = [None, "é", ValueError("no"), GiveUp("never"), Snooze(5), KeyError(), ValueError]
    task, calls = recording(lambda items: entries, atomic=atomic, throws=KeyError)
    sent = send(task, range(7))
    drain(on_error=lambda *args: None)
    assert [(fresh(e).state, e.attempts, e.error_type, e.result) for e in sent] == [
        ("done", 1, "", None),
        ("done", 1, "", "é"),
        ("pending", 1, "ValueError", None),
        ("dead", 1, "GiveUp", None),
        ("pending", 0, "", None),
        ("cancelled", 1, "KeyError", None),
        ("pending", 1, "TypeError", None),
    ]
    assert len(calls) == 1


@pytest.mark.parametrize("error", [ValueError, GiveUp])
@pytest.mark.parametrize("attempts", [1, 3])
def test_a_call_that_raises_is_halved_until_its_bad_item_fails_alone(clock, attempts, error):
    def fail_at_11(items):
        write(items)
        if 11 in items:
            raise error

    task, calls = recording(fail_at_11, size=16, atomic=True, attempts=attempts)
    sent = send(task, range(16))
    drain(on_error=lambda *args: None)
    assert len(calls) == 1 and "call of 16 items raised" in explained(sent[0])
    settle(clock)
    alone = 1 if error is GiveUp else attempts
    assert [len(each) for each in calls if 11 in each] == [16, 8, 4, 2, *[1] * alone]
    assert written() == [n for n in range(16) if n != 11]
    assert list(Job.objects.exclude(state="done", attempts=1, error_type="")) == [sent[11]]
    assert (fresh(sent[11]).state, sent[11].attempts) == ("dead", alone)
    assert "spends no attempt" in timeline.entries(sent[11])[1].text


def test_replayed_items_fill_calls_again(clock):
    task, calls = recording(lambda items: [1 / (len(calls) > 7)] * len(items), size=4, attempts=1)
    sent = send(task, range(4))
    settle(clock)
    assert all(each.replay() for each in sent) and drain() == 4 and calls[-1] == [0, 1, 2, 3]


def test_a_snooze_puts_off_the_whole_call(clock):
    def snooze_once(items):
        if len(calls) == 1:
            raise Snooze(10)

    task, calls = recording(snooze_once)
    send(task, range(3)), settle(clock)
    assert calls == [[0, 1, 2]] * 2


@pytest.mark.parametrize("wrong", [[1, 2, 3], 7, {"a": 1}])
def test_a_list_of_another_length_is_an_error_and_rolls_back(clock, wrong):
    task, _ = recording(lambda items: write(items) or wrong, atomic=True)
    sent = send(task, [1, 2])
    settle(clock)
    assert written() == [] and "a result or an exception for each" in fresh(sent[0]).error_message


def test_entries_for_a_list_that_was_sorted_in_place_go_to_no_wrong_item(clock):
    task, _ = recording(lambda items: items.sort() or [10 * each for each in items])
    sent = send(task, [3, 1, 2])
    drain(on_error=lambda *args: None)
    assert "sort a copy" in fresh(sent[0]).error_message
    settle(clock)
    assert [fresh(each).result for each in sent] == [30, 10, 20]


def test_a_failed_entry_of_an_async_handler_is_reported_off_the_event_loop():
    @bulk_job
    async def task(items):
        return [GiveUp()]

    task.enqueue(1), Worker([task], on_error=lambda *args: write([1])).run_once()
    assert written() == [1]


def test_an_item_does_not_wait_until_it_expires(clock):
    task, calls = recording(wait=60)
    send(task, [1], expires=30), clock.advance(14), drain(), clock.advance(1)
    assert not calls and drain() == 1


def test_an_item_that_is_left_out_of_a_call_keeps_its_expiry(clock):
    task, calls = recording(lambda items: clock.advance(11) and None, group_by="{item}")
    _, second = send(task, "ab", expires=10)
    Job.objects.update(bulk_group=None), drain()
    assert calls == [["a"]] and fresh(second).reason == "expired"


def test_an_item_that_cannot_be_loaded_fails_alone_and_at_once(clock):
    calls = []

    @bulk_job(attempts=1)
    def task(events: list[Event]):
        calls.append([each.n for each in events])

    sent = send(task, [Event("a", n) for n in range(4)])
    changed(sent[0], payload_json='{"item":3}'), changed(sent[2], payload_json="{")
    drain(on_error=lambda *args: None)
    assert calls == [[1, 3]]
    assert [fresh(each).reason for each in sent] == ["invalid-payload", ""] * 2


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.only("postgresql", "mysql")
def test_an_item_that_is_cancelled_during_an_atomic_call_has_no_effect(clock, fails):
    def cancel_one(items):
        write(items)
        if len(calls) == 1:
            in_thread(sent[1].cancel).result(30)
        return [ValueError() if fails and each == 1 else None for each in items]

    task, calls = recording(cancel_one, atomic=True)
    sent = send(task, range(4))
    drain()
    assert written() == [0, 2, 3]
    assert [(fresh(e).state, e.attempts) for e in sent][:2] == [("done", 1), ("cancelled", 0)]


def test_a_call_is_aborted_only_when_all_its_items_are_cancelled(running, settings, monkeypatch):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.05}
    signals, looks, revoked = [], [], claims.revoked
    monkeypatch.setattr(claims, "revoked", lambda keys: looks.append(keys) or revoked(keys))
    task = bulk_job(lambda ctx, items: [signals.append(ctx.signal), ctx.signal.wait(60)], name="b")
    sent = send(task, range(2))
    running(Worker([task])).start()
    until(lambda: signals), sent[0].cancel(), looks.clear(), until(lambda: len(looks) > 4)
    assert not signals[0].aborted
    sent[1].cancel()
    assert until(lambda: signals[0].reason) == "cancelled"


def test_a_call_that_times_out_is_halved_and_spends_no_attempt(running):
    calls = []

    @bulk_job(timeout=0.2, attempts=1, backoff=Fixed(0))
    def task(ctx, items):
        calls.append(items)
        if "slow" in items:
            ctx.items[-1].signal.wait(60)

    quick, slow = send(task, ["quick", "slow"])
    running(Worker([task], on_error=lambda *args: None)).start()
    assert (quick.wait(30).state, slow.wait(30).error_type) == ("done", "TimeoutError")
    assert sorted(calls) == [["quick"], ["quick", "slow"], ["slow"]]


def test_a_call_takes_one_slot_and_a_shutdown_hands_all_its_items_back(running):
    began, ends = [], threading.Event()
    task = bulk_job(lambda items: [began.append(items), ends.wait(60), None], name="b", size=3)
    send(task, range(12))
    (worker := running(Worker([task], concurrency=2))).start()
    until(lambda: len(began) == 2)
    assert Job.objects.filter(state="running").count() == 6
    worker.shutdown(0), ends.set()
    assert set(Job.objects.values_list("state", "attempts")) == {("pending", 0)}


def test_an_async_handler_has_a_context_for_each_item():
    @bulk_job
    async def task(ctx, items):
        return [[str(each.job_id), each.attempt, each.idempotency_key] for each in ctx.items]

    sent = send(task, "ab")
    assert Worker([task]).run_once() == 2 and len({fresh(each).result[2] for each in sent}) == 2
    assert [each.result[:2] for each in sent] == [[str(each.id), 1] for each in sent]


def test_an_item_has_its_own_key_and_expiry(clock):
    task, calls = recording(lambda items: 1 / (len(calls) > 1) and None)
    first = task.using(dedupe_key="k").enqueue("first")
    assert task.using(dedupe_key="k").enqueue("again").id == first.id
    late, started = send(task, ["late"], expires=1)[0], send(task, ["started"], expires=5)[0]
    clock.advance(2), settle(clock)
    assert calls == [["first", "started"], ["first"], ["started"]]
    assert (fresh(late).reason, fresh(started).state) == ("expired", "done")


def test_items_can_be_children_and_members():
    task, calls = recording(lambda items: [2 * each for each in items], atomic=True)
    parent = job(lambda ctx: ctx.gather("all", map(task.prepare, range(3))), name="parent")
    then = job(lambda ctx: [each.result for each in ctx.batch.jobs], name="then")
    sent, started = parent.enqueue(), batch(map(task.prepare, [5, 6]), then=then.prepare())
    drain()
    assert fresh(sent).result == [0, 2, 4] and calls == [[5, 6, 0, 1, 2]]
    assert Job.objects.get(pk=fresh(started).callback_id).result == [10, 12]


def test_an_item_that_was_caught_in_two_crashes_runs_alone():
    task, calls = recording()
    changed(send(task, range(3))[1], crashes=2), drain()
    assert calls == [[0, 2], [1]]


def test_a_call_ends_at_its_bytes(monkeypatch):
    monkeypatch.setattr(gathering, "MOST_BYTES", 200)
    task, calls = recording(wait=60)
    send(task, ["x" * 100] * 5), drain()
    assert [*map(len, calls)] == [2, 2]


@pytest.mark.only("sqlite")
def test_a_damaged_item_is_set_aside_and_the_others_run():
    task, calls = recording()
    sent = send(task, range(3))
    with connection.cursor() as cursor:
        damage = "UPDATE django_zmsched_job SET payload_json = CAST(x'ff' AS TEXT) WHERE id = %s"
        cursor.execute(damage, [sent[1].id.hex])
    drain()
    assert sorted(n for each in calls for n in each) == [0, 2]
    assert Job.objects.filter(state="dead", reason="damaged").count() == 1


@pytest.mark.parametrize("atomic", [False, True])
def test_a_larger_call_takes_no_more_statements(settings, atomic):
    settings.ZMSCHED = {"LISTEN": False}

    def statements_for(count):
        task, _ = recording(size=count, atomic=atomic)
        enqueue_many(map(task.prepare, range(count)))
        return statements(drain)

    _, few, many = map(statements_for, (2, 5, 500))
    assert few == many and not Job.objects.exclude(state="done").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.step("s", int),
        lambda ctx: ctx.sleep("s", 1),
        lambda ctx: ctx.items[0].receive("s"),
        lambda ctx: ctx.mark_done(),
        lambda ctx: ctx.progress(1),
        lambda ctx: ctx.idempotency_key,
    ],
)
def test_what_is_for_one_job_is_refused_in_a_call(call):
    sent = bulk_job(lambda ctx, items: call(ctx), name="b").enqueue(1)
    drain(on_error=lambda *args: None)
    assert (fresh(sent).reason, sent.steps) == ("gave-up", []) and "bulk job" in sent.error_message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": Limit("l", running=1)}, "cannot have limit: a limit counts jobs"),
        ({"rerun": False}, "cannot have rerun"),
        ({"isolated": True}, "give it isolated=False"),
        ({"queue": "apart"}, "give it isolated=False"),
        ({"queue": "relayed"}, "relays one job at a time"),
        ({"size": 0}, "size must be"),
        ({"size": 10_001}, "at most 10,000"),
        ({"wait": -1}, "wait must be"),
        ({"group_by": "tenant"}, "such as '{item.tenant}'"),
        ({"group_by": "{event.tenant}"}, "such as '{item.tenant}'"),
        ({"sise": 3}, "size"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused_with_the_reason(settings, options, message):
    settings.ZMSCHED = {"QUEUES": {"apart": {"isolated": True}, "relayed": {"transport": "x.Y"}}}
    with pytest.raises(ImproperlyConfigured, match=message):
        recording(**options)[0].enqueue(1)


def test_other_mistakes_are_refused_before_anything_is_stored():
    for function in (lambda: None, lambda a, b: None, lambda items, *, flag: None):
        with pytest.raises(ImproperlyConfigured, match="takes one list"):
            bulk_job(function).enqueue(1)
    with pytest.raises(ImproperlyConfigured, match="size"):
        job(size=3)(lambda: None).enqueue()
    with pytest.raises(InvalidOption, match="no timeout of its own"):
        recording()[0].using(timeout=timedelta(seconds=1)).enqueue(1)
    with pytest.raises(InvalidPayload, match="does not fit group_by"):
        recording(group_by="{item.tenant}")[0].enqueue(1)
    assert not db.rows(Job).exists()
