"""Jobs under several limits, and keys with sizes of their own. See also `tests/model/turns`."""

import threading
from collections import Counter
from datetime import timedelta
from uuid import UUID

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from django_zmsched import InvalidOption, Limit, Retry, Worker, batch, enqueue, enqueue_many, job
from django_zmsched.models import AdmissionRequest, Job, LimitKey, LimitSize, LimitUser
from django_zmsched.store import pruning
from django_zmsched.store.limits import redeploys, starts
from django_zmsched.testing import drain
from tests.support.costs import queries, statements
from tests.support.hands import HandWorker
from tests.support.scenes import changed, fresh
from tests.support.threads import uncommitted
from tests.support.waiting import until

pytestmark = pytest.mark.django_db
TENANT = Limit("tenant", key="{tenant}", running=2)
API = Limit("api", running=3)
ONE = Limit("one", running=1)
started = []


def note(tenant, n=""):
    started.append(f"{tenant}{n}")


def declare(limit, name="sync", **options):
    return job(name=name, limit=limit, **options)(note)


def take(worker):
    """Return what starts now, and its tenants."""
    while worker.service.housekeeping.do_all():
        pass
    running = worker.claim()
    return running, "".join(sorted(each.arguments()["tenant"] for each in running))


@pytest.fixture(autouse=True)
def _clear():
    started.clear()


def test_a_full_key_holds_up_no_other_under_the_shared_limit():
    worker = HandWorker([sync := declare([TENANT, API])], slots=20)
    enqueue_many(sync.prepare(tenant) for tenant in "a" * 50 + "bb")
    assert take(worker)[1] == "aab" and not AdmissionRequest.objects.exists()


def test_a_job_takes_no_room_while_it_waits_for_another_limit(clock):
    hourly = Limit("hourly", rate="1/h")
    both, own = declare([hourly, TENANT]), declare(TENANT, "own")
    enqueue_many(both.prepare("a", n) for n in range(5)), drain()
    own.enqueue("a"), own.enqueue("a")
    assert take(HandWorker([both, own], slots=9))[1] == "aa"


def test_a_job_spends_no_start_of_a_rate_while_it_waits_for_another_limit(clock):
    hourly = Limit("hourly", rate="3/h")
    both, call = declare([TENANT, hourly]), declare(hourly, "call")
    worker = HandWorker([both, call], slots=9)
    enqueue_many(both.prepare("a") for _ in range(5))
    assert take(worker)[1] == "aa"
    call.enqueue("b"), call.enqueue("c")
    assert take(worker)[1] == "b"


@pytest.mark.parametrize("limit", [[], [TENANT]], ids=["one limit", "two"])
@pytest.mark.parametrize("shared", [{"running": 1}, {"rate": "1/m"}], ids=["running", "rate"])
@pytest.mark.parametrize(("fair_by", "order"), [("{tenant}", "abcabaa"), (None, "aaaabbc")])
def test_fair_keys_take_turns_for_a_limits_room(clock, limit, shared, fair_by, order):
    sync = declare([*limit, Limit("shared", **shared)], fair_by=fair_by)
    enqueue_many(map(sync.prepare, "aaaabbc"))
    for _ in order:
        drain(), clock.advance(62)
    assert "".join(started) == order


def by_document(kind, shared):
    """Return a job, and a function that prepares it in a line of its own."""
    if kind == "a limit":
        own = Limit("document", key="{tenant}{n}", running=1)
        return (sync := declare([shared, own], fair_by="{tenant}")), sync.prepare
    sync = declare(shared, fair_by="{tenant}")
    return sync, lambda *each: sync.using(debounce_key=repr(each), delay=0).prepare(*each)


@pytest.mark.parametrize("kind", ["a limit", "debounced"])
@pytest.mark.parametrize("shared", [ONE, Limit("burst", rate="6/m")], ids=["running", "rate"])
def test_a_fair_key_has_one_turn_however_many_lines_it_has(clock, kind, shared):
    sync, prepare = by_document(kind, shared)
    enqueue_many(prepare("a", n) for n in range(40))
    HandWorker([sync]).service.housekeeping.do_all()
    enqueue_many(prepare(tenant, n) for tenant in "bc" for n in range(4))
    for _ in range(9):
        drain(), clock.advance(62)
    assert len(started) == 48
    first = 6 if shared.rate else 1
    assert Counter(each[0] for each in started[first : first + 12]) == dict.fromkeys("abc", 4)


def test_a_fair_keys_lines_go_in_the_order_due(clock):
    sync, _ = by_document("a limit", ONE)
    enqueue_many(sync.using(delay=20 - n).prepare("a", 19 - n) for n in range(20))
    sync.enqueue("b")
    running, _ = take(worker := HandWorker([sync]))
    clock.advance(20), take(worker), worker.finish(running), worker.drain()
    assert started == ["b", *(f"a{n}" for n in range(20))]


def test_a_fair_key_gets_its_turn_back_if_the_job_that_had_it_is_cancelled(clock):
    sync, prepare = by_document("a limit", ONE)
    enqueue_many(prepare(tenant, n) for tenant in "abcde" for n in range(10))
    running, _ = take(worker := HandWorker([sync]))
    Job.objects.get(fair_key="e", stage="held", blocked_at__year__lt=3000).cancel()
    clock.advance(60), worker.finish(running), worker.drain()
    assert "e" in [each[0] for each in started[:10]]


def test_more_lines_than_one_pass_reads_keep_their_priorities():
    sync = declare([TENANT, ONE])
    enqueue_many(sync.using(priority=n % 3).prepare(n % 3, f" {n}") for n in range(30))
    enqueue_many(sync.using(priority=n % 3).prepare(f"{n % 3} {n}") for n in range(30))
    drain()
    assert [each[0] for each in started] == sorted("012" * 20, reverse=True)


def test_an_ordered_limit_keeps_its_order_while_its_first_job_waits_for_another(clock):
    book, meter = Limit("book", key="{tenant}", ordered=True), Limit("meter", rate="1/m")

    @job(name="post", limit=[meter, book])
    def post(ctx, tenant, n):
        note(tenant, n)
        if (n, ctx.attempt) == (1, 1):
            raise Retry(after=1)

    local = declare(book, "local")
    local.enqueue("a", 0), post.enqueue("a", 1), post.enqueue("a", 2), local.enqueue("a", 3)
    seen = []
    for _ in range(3):
        drain(), seen.append(" ".join(started)), started.clear(), clock.advance(62)
    assert seen == ["a0 a1", "a1", "a2 a3"]


def test_jobs_from_elsewhere_and_a_batchs_callback_come_under_every_limit(clock):
    sync = declare([TENANT, Limit("hourly", rate="1/h")])
    enqueue("sync", {"tenant": "a"}), enqueue("sync", {"tenant": "b"})
    batch([], then=sync.prepare("c"))
    assert drain() == 1 and Job.objects.filter(stage="held", attempts=0).count() == 2


DAILY = Limit("api", rate="1/d")
BOOK = Limit("book", key="{tenant}", ordered=True)


@pytest.mark.parametrize("old", [[TENANT, DAILY], [BOOK, DAILY], [DAILY]], ids=repr)
@pytest.mark.parametrize(
    "new",
    [
        lambda old: [],
        lambda old: old[:-1] or [TENANT],
        lambda old: [*old[:-1], Limit("api", rate="100/m")],
        lambda old: [*old[:-1], Limit("renamed", running=1)],
    ],
    ids=["none", "fewer", "raised", "renamed"],
)
def test_a_deploy_that_changes_the_limits_strands_no_job(clock, old, new):
    before = declare(old, fair_by="{tenant}")
    enqueue_many(before.prepare(tenant, n) for n, tenant in enumerate("aabb"))
    assert Worker([before]).run_once() == 1
    assert Worker([declare(new(old), fair_by="{tenant}")]).run_once() == 3


def test_a_deploy_that_adds_a_limit_applies_it_to_waiting_jobs(clock):
    enqueue_many(declare(TENANT).prepare(tenant) for tenant in "aabb")
    assert Worker([declare([TENANT, DAILY])]).run_once() == 1


def long_after(clock, task):
    for _ in range(4):
        clock.advance(timedelta(hours=2)), Worker([task]).run_once()


@pytest.mark.parametrize("limit", [[TENANT, ONE, API], [ONE]], ids=["more", "fewer"])
def test_a_job_that_ends_on_an_old_replica_leaves_its_room_to_the_new(clock, limit):
    old, new = declare([TENANT, ONE]), declare(limit)
    old.enqueue("a")
    running, _ = take(leaving := HandWorker([old]))
    new.enqueue("b")
    assert take(HandWorker([new]))[1] == ""
    leaving.finish(running), long_after(clock, new)
    assert started == ["a", "b"]


@pytest.mark.parametrize("own", [[BOOK], []], ids=["ordered", "debounced"])
def test_a_job_that_an_old_replica_holds_for_a_removed_limit_goes_on(clock, own):
    old, new = declare([*own, DAILY]), declare(own)
    for tenant in "ab":
        (old if own else old.using(debounce_key=tenant, delay=0)).enqueue(tenant)
    (leaving := HandWorker([old])).drain()
    redeploys.review(HandWorker([new]).service.housekeeping._catalog)
    take(leaving), long_after(clock, new)
    assert started == ["a", "b"]


def test_replicas_that_know_different_jobs_share_a_limit():
    call, both = (
        declare(ONE, "call", fair_by="{tenant}"),
        declare([TENANT, ONE], fair_by="{tenant}"),
    )
    workers = HandWorker([call], slots=5), HandWorker([both], slots=5)
    enqueue_many([*map(call.prepare, "aaa"), *map(both.prepare, "bbb")])
    for _ in range(6):
        while sum(each.service.housekeeping.do_all() for each in workers):
            pass
        taken = [each.claim() for each in workers]
        assert sum(map(len, taken)) == 1
        for worker, running in zip(workers, taken, strict=True):
            worker.finish(running)
    assert sorted(started) == [*"aaabbb"] and "b" in started[:3]


def test_a_late_start_keeps_its_turn_under_each_rate(clock):
    sync = declare([Limit("a", rate="1/m"), Limit("b", rate="1/m")])
    sync.enqueue("x"), sync.enqueue("y")
    [late], _ = take(worker := HandWorker([sync], slots=5))
    starts.postpone([late.claim]), clock.advance(90)
    assert take(worker)[1] == "" and starts.confirm(late.claim) == clock.now()


def test_keys_are_pruned_only_when_no_line_needs_them(clock):
    worker = HandWorker([sync := declare([TENANT, ONE])], slots=5)
    sync.enqueue("a"), sync.enqueue("b")
    running, _ = take(worker)
    clock.advance(timedelta(hours=2)), list(pruning.prune()), sync.enqueue("c")
    assert take(worker)[1] == ""
    worker.finish(running), worker.drain(), clock.advance(timedelta(hours=2)), list(pruning.prune())
    assert started == [*"abc"] and not LimitKey.objects.exists() and not LimitUser.objects.exists()


def test_a_prune_just_after_a_long_job_leaves_its_room_to_the_next(clock):
    worker = HandWorker([sync := declare([TENANT, ONE])], slots=5)
    sync.enqueue("a"), sync.enqueue("b")
    running, _ = take(worker)
    clock.advance(timedelta(hours=2)), worker.finish(running), list(pruning.prune())
    worker.drain()
    assert started == ["a", "b"]


def test_damaged_keys_are_made_anew_and_the_limits_hold(clock):
    sync = declare([TENANT, DAILY])
    sent = [changed(sync.enqueue(tenant), limit_keys_json="[7") for tenant in "ab"]
    assert drain() == 1 and fresh(sent[1]).limit_keys == ("api", "tenant:b")


def test_a_pass_takes_no_more_statements_when_more_lines_wait():
    sync = declare([TENANT, ONE], fair_by="{tenant}")
    worker, costs = HandWorker([sync]), []
    for count in (20, 200):
        enqueue_many(sync.prepare(f"{count} {n}") for n in range(count) for _ in range(2))
        worker.finish(take(worker)[0])
        costs.append(statements(lambda: worker.finish(take(worker)[0])))
    assert costs[1] <= costs[0] + 2


@pytest.mark.only("postgresql")
def test_room_is_passed_on_within_a_line_only_while_no_other_waits():
    worker = HandWorker([sync := declare([TENANT, API], fair_by="{tenant}")], slots=9)
    enqueue_many(map(sync.prepare, "a" * 9))
    worker.finish(take(worker)[0])
    assert Job.objects.filter(stage="turn", state="pending").count() == 2
    assert not AdmissionRequest.objects.exists()
    enqueue_many(map(sync.prepare, "bc"))
    running, tenants = take(worker)
    assert tenants == "aab"
    worker.finish([each for each in running if each.arguments()["tenant"] == "a"][:1])
    assert take(worker)[1] == "c"


def test_no_limit_is_passed_on_three_workers(running):
    lock, at_work, most = threading.Lock(), Counter(), Counter()

    def work(ctx, tenant, keys):
        with lock:
            at_work.update(keys)
            most.update(at_work - most)
        ctx.signal.wait(0.003)
        with lock:
            at_work.subtract(keys)

    kinds = {"own": [TENANT], "call": [API], "both": [TENANT, API]}
    tasks = [job(name=name, limit=own, fair_by="{tenant}")(work) for name, own in kinds.items()]
    for _ in range(3):
        running(Worker(tasks)).start()
    for n in range(120):
        tenant = "abcd"[n % 4]
        tasks[n % 3].enqueue(tenant, [[tenant], ["api"], [tenant, "api"]][n % 3])
    until(lambda: not Job.objects.exclude(state="done").exists(), 60)
    assert most.pop("api") <= 3 and max(most.values()) <= 2


@pytest.mark.parametrize(
    ("limit", "why"),
    [
        ([Limit(name, running=1) for name in "abcde"], "at most 4 limits, not 5"),
        ([API, API], "two limits that are named 'api'"),
        ([API, "tenant"], "a Limit, or a list"),
        ([BOOK, Limit("other", ordered=True)], "only one .* can be ordered"),
        ([API, Limit("odd", key="{tenat}", running=1)], "names 'tenat'"),
    ],
)
def test_a_wrong_list_is_refused(limit, why):
    with pytest.raises(ImproperlyConfigured, match=why):
        declare(limit).enqueue("a")


@pytest.mark.parametrize("limit", [[TENANT], [TENANT, Limit("wide", running=50)]], ids=len)
def test_a_key_gets_more_room_or_less_and_goes_back(limit):
    worker = HandWorker([sync := declare(limit)], slots=30)
    enqueue_many(map(sync.prepare, "ab" * 30))
    worker.finish(take(worker)[0])
    first, tenants = take(worker)
    assert tenants == "aabb"
    TENANT.set("a", running=5), TENANT.set("b", running=1)
    more, tenants = take(worker)
    assert tenants == "aaa"
    worker.finish(first + more)
    running, tenants = take(worker)
    assert tenants == "aaaaab"
    assert TENANT.unset("a") and TENANT.unset("b") and not TENANT.unset("b")
    assert take(worker)[1] == "b"
    worker.finish(running)
    assert take(worker)[1] == "aab"


def test_a_size_leaves_the_other_option_to_the_code_and_outlives_the_keys_row(clock):
    worker = HandWorker([sync := declare(TENANT)], slots=9)
    TENANT.set(7, running=9), TENANT.set(7, rate=" 3 / Minute"), take(worker)
    clock.advance(timedelta(days=400)), list(pruning.prune())
    enqueue_many(sync.prepare("7") for _ in range(9))
    assert take(worker)[1] == "77"
    assert LimitKey.objects.get().applied.policy == "running=2 rate=3/60s"


def test_a_raised_rate_holds_at_once(clock):
    enqueue_many(map(declare(DAILY).prepare, "abcd"))
    assert drain() == 1
    DAILY.set("", rate="3/d")
    assert drain() == 2


def test_a_size_joins_the_callers_transaction():
    with transaction.atomic():
        TENANT.set(UUID(int=1), running=5), transaction.set_rollback(True)
    assert not LimitSize.objects.exists()


@pytest.mark.only("postgresql", "mysql")
def test_an_uncommitted_size_holds_up_no_job(transactional_db):
    worker = HandWorker([sync := declare(TENANT)], slots=9)
    enqueue_many(map(sync.prepare, "aaaa"))
    with uncommitted(lambda: TENANT.set("a", running=3)):
        assert take(worker)[1] == "aa"
    assert take(worker)[1] == "a"


@pytest.mark.parametrize(
    ("limit", "key", "size", "why"),
    [
        (TENANT, "a", {}, "running or rate"),
        (TENANT, "a", {"running": 0}, "running must be"),
        (TENANT, "a", {"running": "2"}, "running must be"),
        (TENANT, "a", {"rate": "fast"}, "rate must be"),
        (TENANT, "", {"running": 1}, "a key for each"),
        (TENANT, None, {"running": 1}, "key must be"),
        (API, "a", {"running": 1}, "has no keys"),
        (BOOK, "a", {"running": 2}, "one job at a time"),
    ],
)
def test_a_wrong_size_is_refused_before_any_sql(limit, key, size, why):
    with queries() as sent, pytest.raises(InvalidOption, match=why):
        limit.set(key, **size)
    assert not sent
