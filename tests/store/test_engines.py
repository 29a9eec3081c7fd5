"""The contract of `Engine`. The portable one runs on every database, and PostgreSQL runs all."""

from dataclasses import replace
from datetime import timedelta
from uuid import UUID

import pytest

from django_zmsched import Limit, enqueue_many, job
from django_zmsched.declare.prepared import Prepared
from django_zmsched.declare.results import PENDING
from django_zmsched.models import AdmissionRequest, InboxItem, Job, LimitKey, LimitUser, Step
from django_zmsched.store import db, engines
from django_zmsched.store.engines.portable import Engine
from django_zmsched.store.jobs import new_rows, operations
from django_zmsched.store.jobs.awaiting import link
from django_zmsched.store.records import Call, Checkpoint, Holder, Level, StepWrite, Wanted
from tests.app.tasks import record
from tests.support import attempts
from tests.support.costs import in_a_loop
from tests.support.scenes import changed, fresh
from tests.support.threads import uncommitted

pytestmark = pytest.mark.django_db(transaction=True)
HOLDER = Holder("replica", 7)
HOUR = timedelta(hours=1)
has_row_locks = pytest.mark.only("postgresql", "mysql")


class OnALoop:
    """Calls an engine on a connection such as a loop has, where statements are prepared."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return lambda *args, **options: in_a_loop(
            lambda: getattr(self._engine, name)(*args, **options)
        )


@pytest.fixture(
    params=[
        "portable",
        *(
            pytest.param(e, marks=pytest.mark.only("postgresql"))
            for e in ("postgres", "bookmarked")
        ),
    ]
)
def engine(request):
    if request.param == "bookmarked":
        request.getfixturevalue("bookmarks")
    return getattr(engines, request.param.upper())


@pytest.fixture(params=["caller", "loop"])
def anywhere(request, engine):
    return OnALoop(engine) if request.param == "loop" else engine


def stored(name="record", **options):
    """Store a job as it is described, by no engine's method but the portable insert."""
    engines.PORTABLE.insert([row := new_rows.of(Prepared(name, "{}", **options), db.now())])
    return Job.objects.get(pk=row["id"])


def ids(claims):
    return [UUID(each.id) for each in claims]


def claim_one(**columns):
    sent = changed(stored(), **columns)
    [claim] = engines.PORTABLE.claim(HOLDER, "default", ["record"], 1)
    return sent, claim


def test_every_method_of_the_interface_is_tested_here():
    source = open(__file__).read()  # noqa: SIM115
    methods = vars(type(engines.POSTGRES)) | vars(type(engines.BOOKMARKED))
    own = {name for name, each in methods.items() if callable(each) and name[0] != "_"}
    assert own <= vars(Engine).keys() and all(f".{name}(" in source for name in own)


@pytest.mark.parametrize("count", [1, 3])
def test_insert_stores_each_column_and_returns_the_ids(engine, count):
    now = db.now()
    each = [Prepared("é'%s", f'{{"n":{n}}}', "q", n, delay=HOUR * n) for n in range(count)]
    rows = [new_rows.of(prepared, now) for prepared in each]
    assert engine.insert(rows) == {row["id"] for row in rows}
    columns = ("name", "payload_json", "queue", "priority", "state", "stage", "due_at", "token")
    assert [*Job.objects.order_by("id").values_list(*columns)] == [
        ("é'%s", f'{{"n":{n}}}', "q", n, "pending", "later" if n else "ready", now + HOUR * n, 0)
        for n in range(count)
    ]


@pytest.mark.parametrize("keys", [["taken"], ["free"], ["taken", "free", "free"]])
def test_insert_skips_a_key_that_is_taken(engine, keys):
    stored(dedupe_key="taken")
    rows = [new_rows.of(Prepared("record", "{}", dedupe_key=key), db.now()) for key in keys]
    new = {row["id"] for row in rows if row["dedupe_key"] == "free"}
    assert engine.insert(rows) == set(sorted(new)[:1]) and Job.objects.count() == 1 + bool(new)


def test_a_job_that_is_due_now_gets_the_databases_time(engine):
    before = db.now()
    row = engine.insert_due_now(new_rows.of(Prepared("record", "{}"), before - HOUR))
    sent = Job.objects.get()
    assert before <= sent.enqueued_at == sent.due_at == sent.next_attempt_at == row["due_at"]


def test_a_job_that_is_due_now_gets_the_time_of_a_fake_clock(engine, clock):
    engine.insert_due_now(new_rows.of(Prepared("record", "{}"), clock.now() - HOUR))
    assert Job.objects.get().due_at == clock.now()


@has_row_locks
def test_a_job_that_is_being_coalesced_with_is_not_claimed(engine):
    sent = stored(coalesce_key="k")
    with uncommitted(lambda: engine.lock_coalescing(Job.objects.all())) as found:
        assert found == sent and engine.claim(HOLDER, "default", ["record"], 1) == []
    assert ids(engine.claim(HOLDER, "default", ["record"], 1)) == [sent.id]
    assert fresh(sent).key_scope is None


def test_promotion_takes_the_earliest_that_are_due_and_holds_those_with_a_limit(anywhere):
    second, first = stored(delay=2 * HOUR, limit_key="l:k"), stored(delay=HOUR, queue="q")
    future, now = stored(delay=9 * HOUR, priority=1), db.now() + 3 * HOUR
    assert sorted(anywhere.due_lines(now, 10)) == [("default", 0), ("q", 0)]
    assert anywhere.promote(now, 5, ("default", 1)) == 0 and anywhere.promote(now, 1, None) == 1
    assert [fresh(each).stage for each in (first, second)] == ["ready", "later"]
    assert anywhere.promote(now, 5, ("default", 0)) == 1
    assert [fresh(each).stage for each in (second, future)] == ["held", "later"]
    assert AdmissionRequest.objects.get().limit_key == "l:k"


@pytest.mark.parametrize("ordered", [False, True])
def test_admission_lets_the_first_of_each_key_through(engine, ordered):
    early, urgent = stored(limit_key="l:a"), stored(limit_key="l:a", priority=1)
    other, _ = stored(limit_key="l:b"), stored(limit_key="l:c")
    LimitKey.objects.bulk_create(LimitKey(key=f"l:{key}", idle_at=db.now()) for key in "abcd")
    with db.write():
        admitted = engine.admit({"l:a": 1, "l:b": 1, "l:d": 1}, ordered=ordered)
    first = early if ordered else urgent
    assert admitted == {"l:a": [first.id.hex], "l:b": [other.id.hex]}
    assert set(Job.objects.filter(stage="ready")) == {first, other}


def test_what_is_ready_leaves_out_paused_queues_and_its_age_does_not(anywhere, engine):
    old, _ = stored("b", priority=-1), stored("b")
    lone, paused = stored("a"), stored("a", queue="paused")
    stored("c", delay=HOUR), stored("d", limit_key="l"), operations.pause_queue("paused")
    assert anywhere.ready_names() == {"default": (["a", "b"], [])}
    oldest = {row[:2]: row[2] for row in sorted(engine.oldest_ready(), reverse=True)}
    assert oldest == {(each.queue, each.name): each.due_at for each in (old, lone, paused)}


@pytest.mark.parametrize("most", [3, 40])
def test_a_claim_merges_its_names_by_priority_and_then_by_time(anywhere, most):
    enqueue_many(Prepared("abc"[n % 3], "{}", priority=n % 4 // 3) for n in range(90))
    stored("a", queue="other", priority=9), stored("a", priority=9, delay=HOUR)
    line = Job.objects.filter(name__in="ab", priority__lt=9).order_by("-priority", "id")
    claimed = anywhere.claim(HOLDER, "default", ["a", "b"], most)
    assert ids(claimed) == [each.id for each in line[:most]]
    running = Job.objects.filter(state="running", replica="replica", token=1, claim_id=7)
    assert {(each.id, each.started_at) for each in running.exclude(started_at=None)} == {
        (UUID(each.id), each.started_at) for each in claimed
    }


def test_what_is_ready_can_be_asked_of_one_queue(anywhere):
    stored("b"), stored("a"), stored("c", queue="other"), stored("d", queue="paused")
    operations.pause_queue("paused")
    found = [anywhere.ready_names(queue) for queue in ("default", "paused", "empty")]
    assert found == [{"default": (["a", "b"], [])}, {}, {}]


@pytest.mark.parametrize("names", ["a", "ab"])
def test_the_first_ready_jobs_are_listed_in_order_and_left_ready(anywhere, names):
    enqueue_many(Prepared("abc"[n % 3], '"é"', priority=n % 4 // 3) for n in range(30))
    stored("a", queue="other", priority=9), stored("a", priority=9, delay=HOUR)
    Job.objects.update(bulk_group="g", bulk_size=4)
    line = Job.objects.filter(name__in=names, priority__lt=9).order_by("-priority", "id")
    places = anywhere.first_ready("default", [*names], 7)
    assert [each._replace(size=each.size // 3) for each in places] == [
        (-each.priority, each.due_at, str(each.id), 1, 0, None, "g", 4, None) for each in line[:7]
    ]
    assert not Job.objects.exclude(state="pending").exists()


@has_row_locks
def test_the_first_ready_jobs_can_be_listed_without_those_that_are_locked(anywhere):
    first, second = stored(), stored(priority=-1)
    with uncommitted(first.cancel, commit=False):
        found = [anywhere.first_ready("default", ["record"], 1, free=e) for e in (False, True)]
    assert [ids(each) for each in found] == [[first.id], [second.id]]


def test_of_the_chosen_jobs_those_that_are_ready_are_claimed_in_order(anywhere, monkeypatch):
    monkeypatch.setattr(db, "BATCH_BYTES", 1)
    late, urgent, cancelled, _ = stored(), stored(priority=1), stored(), stored()
    cancelled.cancel()
    chosen = [str(each.id) for each in (late, cancelled, stored(delay=HOUR), urgent)]
    assert ids(anywhere.claim_chosen(HOLDER, chosen)) == [urgent.id, late.id]
    assert set(Job.objects.filter(state="running", claim_id=7)) == {urgent, late}


def test_due_and_published_jobs_are_counted(anywhere):
    stored(), stored("b", priority=1), stored(delay=HOUR), stored(delay=3 * HOUR), stored(queue="q")
    for queue in ("default", "q", "q"):
        changed(stored(queue=queue), state="published")
    assert [anywhere.count_due("default", db.now() + 2 * HOUR, most) for most in (9, 1)] == [3, 1]
    assert (anywhere.count_published(), anywhere.count_published("q")) == (3, 2)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_limit_key_has_jobs_in_use_and_may_hold_others(engine, ordered):
    ways = [{"stage": "ready"}, {"state": "running", "stage": "ready"}, {"state": "published"}]
    using = {changed(stored(limit_key="l:a"), **way).id for way in ways}
    changed(stored(limit_key="l:a"), state="done"), changed(stored(limit_key="l:z"), stage="ready")
    stored(limit_key="l:b"), stored(limit_key="l:c", delay=HOUR)
    LimitKey.objects.bulk_create(LimitKey(key=f"l:{key}", idle_at=db.now()) for key in "abc")
    keys = ["l:a", "l:b", "l:c"]
    assert sorted(engine.in_use(keys)) == [
        ("l:a", id, "record", None, None) for id in sorted(using)
    ]
    assert engine.holding(keys, ordered=ordered) == ["l:b"]


def test_a_relays_claim_has_no_start(engine):
    stored()
    [claim] = engine.claim(HOLDER._replace(to_run=False), "default", ["record"], 1)
    assert claim.started_at is Job.objects.get().started_at is None


def test_a_claim_stops_at_the_job_that_takes_it_past_its_bytes(engine, monkeypatch):
    monkeypatch.setattr(db, "BATCH_BYTES", 5)
    sent = [stored().id for _ in range(5)]
    assert ids(engine.claim(HOLDER, "default", ["record"], 5)) == sent[:3]


def test_arrivals_are_said_to_be_all_only_if_none_is_left(anywhere):
    wanted = {stored().id, stored(queue="q").id}
    stored("unknown"), stored(queue="apart"), stored(queue="unserved")
    for most in (1, 5):
        served = ["default", "q", "apart"]
        claimed, were_all = anywhere.claim_arrivals(
            HOLDER, Wanted(["record"], served, ["apart"]), most
        )
        assert set(ids(claimed)) <= wanted and len(claimed) <= most
        wanted -= set(ids(claimed))
        assert not (were_all and wanted)


@has_row_locks
def test_a_locked_job_is_passed_over_and_not_waited_for(engine):
    (running, claim), ready, later = claim_one(), stored(), stored(delay=HOUR)
    changed(stored(), state="done", finished_at=db.now(), awaited_at=db.now())
    with uncommitted(lambda: list(Job.objects.select_for_update())), db.write():
        assert engine.claim(HOLDER, "default", ["record"], 1) == []
        assert engine.promote(db.now() + 2 * HOUR, 1, None) == engine.deliver(db.now()) == 0
        assert engine.complete([done := attempts.done(claim, record)]) == [done]
    assert (fresh(running).state, fresh(ready).token, fresh(later).stage) == ("running", 0, "later")


def complete(engine, done):
    return not engine.complete([done])


def mark(engine, done, again=False, last=False):
    with db.write():
        return engine.mark_done(done, 60, again=again, last=last)


def mark_last(engine, done):
    return mark(engine, done, last=True)


each_way = pytest.mark.parametrize("finish", [complete, mark, mark_last])


@each_way
def test_a_job_becomes_done_with_all_that_its_transition_has(engine, finish):
    sent, claim = claim_one(dedupe_key="k", attempts=2, error_type="E", checkpoints=3)
    done = replace(
        attempts.done(claim, record),
        result_json='"é"',
        progress_json="[1,2]",
        detail_json='{"a":1}',
    )
    assert finish(engine, done) and not finish(engine, done)
    assert (fresh(sent).state, sent.attempts, sent.error_type) == ("done", 3, "")
    assert (sent.result, sent.progress, sent.progress_detail) == ("é", (1, 2), {"a": 1})
    assert sent.dedupe_seconds == 90 * 86400 and sent.finished_at >= claim.started_at


@each_way
def test_becoming_done_keeps_the_progress_of_an_earlier_run(engine, finish):
    sent, claim = claim_one(progress_json="[1,2]", detail_json="{}")
    assert finish(engine, attempts.done(claim, record))
    assert (fresh(sent).progress, sent.progress_detail, sent.dedupe_seconds) == ((1, 2), {}, 0)


@each_way
@pytest.mark.parametrize("column", ["token", "claim_id", "checkpoints"])
def test_a_job_that_has_changed_under_its_claim_does_not_become_done(engine, finish, column):
    sent, claim = claim_one(checkpoints=1)
    changed(sent, **{column: 99})
    assert not finish(engine, attempts.done(claim, record)) and fresh(sent).state == "running"


@each_way
@pytest.mark.parametrize("keep", [None, 0, 30])
def test_a_job_that_becomes_done_is_kept_for_its_own_time(engine, finish, keep):
    sent, claim = claim_one()
    assert finish(engine, attempts.done(claim, job(name="record", keep=keep)(lambda: None)))
    kept = fresh(sent).kept_until and round((sent.kept_until - sent.finished_at).total_seconds())
    assert kept == keep


def test_a_delivery_stops_at_the_job_that_takes_it_past_its_bytes(anywhere, monkeypatch):
    monkeypatch.setattr(db, "BATCH_BYTES", 250)
    for _ in range(5):
        now = db.now()
        changed(stored(), state="done", finished_at=now, awaited_at=now, result_json="1" * 100)
    assert [anywhere.deliver(now) for _ in range(3)] == [3, 2, 0]


def test_each_of_many_gets_its_own_result(anywhere):
    sent = [changed(stored(), checkpoints=n % 2 or None) for n in range(5)]
    claimed = engines.PORTABLE.claim(HOLDER, "default", ["record"], 5)
    done = [
        replace(attempts.done(claim, record), result_json=str(n) if n else None)
        for n, claim in enumerate(claimed)
    ]
    sent[2].cancel()
    assert anywhere.complete(done) == [done[2]]
    assert [fresh(each).result for each in sent] == [None, 1, None, 3, 4]


def test_completing_a_limited_job_passes_its_room_on_or_asks_for_an_admission(engine):
    task = job(name="record", limit=Limit("l", running=1))(lambda: None)
    (_, claim), held = claim_one(limit_key="l"), stored(limit_key="l")
    assert engine.complete([attempts.done(claim, task)]) == []
    assert (fresh(held).stage == "ready") != AdmissionRequest.objects.filter(limit_key="l").exists()


def test_a_marker_without_its_result_can_be_sent_again_and_is_looked_at_after_a_lease(engine):
    sent, claim = claim_one()
    done = replace(attempts.done(claim, record), result_json=PENDING)
    assert mark(engine, done) and mark(engine, done, again=True) and fresh(sent).attempts == 1
    assert 59 < (sent.awaited_at - sent.finished_at).total_seconds() < 61


@pytest.mark.parametrize("atomic", [False, True])
def test_a_step_is_stored_under_the_fence_and_gives_the_attempts_back(engine, clock, atomic):
    def save(claim, use):
        call = Call("é", use, "step", "b")
        write = StepWrite(claim, call, point, 60, is_new=True, atomic=atomic, seconds=2)
        return (db.transactional(engine.save_step) if atomic else engine.save_step)(write)

    (sent, claim), point = claim_one(attempts=2, setbacks=1), Checkpoint('"r"', "E", "why")
    assert [save(claim, 1), save(claim, 2), save(claim.advanced(), 2)] == [point, None, point]
    assert save(claim.advanced().advanced()._replace(claim_id=8), 3) is None
    assert (fresh(sent).checkpoints, sent.attempts, sent.setbacks) == (2, 0, None)
    columns = ("name", "use", "kind", "branch", "turn", "result_json", "error_type", "error_text")
    assert [*Step.objects.order_by("id").values_list(*columns)] == [
        ("é", n, "step", "b", n, '"r"', "E", "why") for n in (1, 2)
    ]
    times = Step.objects.values_list("started_at", "finished_at")
    assert set(times) == {(clock.now() - timedelta(seconds=2), clock.now())}


def test_a_wait_is_begun_and_then_finished_with_what_its_transaction_finds(engine):
    (_, claim), until = claim_one(), db.now() + HOUR
    write = StepWrite(
        claim, Call("w", 1, "receive"), Checkpoint(until=until, finished=False), 60, True
    )
    engine.save_step(write)
    assert Step.objects.values_list("until", "finished_at").get() == (until, None)
    found = Checkpoint('"event"')
    write = write._replace(claim=claim.advanced(), is_new=False, first=lambda claim: found)
    assert engine.save_step(write) == found and Step.objects.get().result == "event"
    assert engine.save_step(write._replace(first=pytest.fail)) is None


def test_delivery_copies_each_end_to_every_link_with_one_notice_for_a_waiter(engine, anywhere):
    now = db.now()
    ends = [("done", '"r"', ""), ("dead", None, "E"), ("done", PENDING, ""), ("running", None, "")]
    children = [
        changed(stored(), state=state, result_json=result, error_type=error, awaited_at=now)
        for state, result, error in ends
    ]
    Job.objects.exclude(state="running").update(finished_at=now)
    one, other = stored(), stored()
    link(str(one.id), Call("c", 1, "gather"), [(each.id.hex, True) for each in children])
    link(other.id.hex, Call("c", 2, "call"), [(children[0].id.hex, False)])
    assert (anywhere.deliver(now), anywhere.deliver(now)) == (2, 0)
    columns = ("job_id", "use", "owned", "state", "value_json", "error_type")
    assert [*InboxItem.objects.order_by("id").values_list(*columns)] == [
        *((one.id, 1, True, *end) for end in ends[:2]),
        *[(one.id, 1, True, "awaited", None, None)] * 2,
        (other.id, 2, False, *ends[0]),
    ]
    noticed = InboxItem.objects.filter(notice_at=now).values_list("job_id", flat=True)
    assert sorted(noticed) == [one.id, other.id]


def test_fair_keys_are_listed_in_a_ring_for_each_name_and_level(anywhere):
    for name, key in ("a1", "a1", "a2", "a3", "b2", "c9"):
        stored(name, fair_key=key)
    stored("a", fair_key="4", priority=-3), stored("a", fair_key="5", queue="other"), stored("a")
    stored("a", fair_key="6", delay=HOUR), stored("a", fair_key="7", limit_key="l")
    assert anywhere.ready_names("default") == {"default": (["a"], ["a", "b", "c"])}
    tops = [anywhere.top_level("default", ["a", "b"], below) for below in (2**31, 0, -3)]
    assert tops == [0, -3, None]
    level = Level("default", 0)
    assert anywhere.fair_keys(level, ["a"], "1", 2) == [("2", "a"), ("3", "a")]
    assert anywhere.fair_keys(level, ["a"], "2", 9) == [("3", "a"), ("1", "a"), ("2", "a")]
    assert {("2", "a"), ("2", "b")} <= {*anywhere.fair_keys(level, ["a", "b"], "1", 1)}


def test_the_first_jobs_of_fair_keys_are_listed_and_can_be_claimed(anywhere):
    first, second, _ = (stored(fair_key="k") for _ in range(3))
    other, _ = stored(fair_key="o"), stored(fair_key="unasked")
    lanes = [("k", "record"), ("o", "record")]
    found = anywhere.first_in_turn(Level("default", 0), lanes, 2, free=False)
    wanted = [(job.fair_key, job.due_at, str(job.id), 2) for job in (first, second, other)]
    assert sorted(found) == wanted
    assert min(anywhere.oldest_in_turn()) == ("default", "record", first.due_at)
    assert anywhere.count_due("default", db.now(), 100) == 5
    assert not anywhere.claim(HOLDER, "default", ["record"], 9)
    assert ids(anywhere.claim_chosen(HOLDER, [str(second.id)])) == [second.id]


@has_row_locks
def test_a_fair_keys_locked_job_is_left_out_on_request(engine):
    first, second = stored(fair_key="k"), stored(fair_key="k")
    with uncommitted(lambda: list(Job.objects.filter(pk=first.pk).select_for_update())):
        [found] = engine.first_in_turn(Level("default", 0), [("k", "record")], 1, free=True)
    assert found[2] == str(second.id)


@pytest.mark.parametrize("ordered", [False, True])
def test_the_heads_of_a_line_are_locked_and_made_claimable(engine, ordered):
    LimitKey.objects.create(key="l", idle_at=db.now())
    early, urgent = stored(limit_key="l", fair_key="k"), stored(limit_key="l", priority=1)
    stored(limit_key="l", priority=-1), stored(limit_key="m")
    with db.write():
        heads = engine.lock_heads({"l": 1 if ordered else 2}, ordered=ordered)
        assert ids(heads) == ([early.id] if ordered else [urgent.id, early.id])
        engine.make_ready([each.id for each in heads])
    assert (fresh(early).stage, fresh(urgent).stage) == ("turn", "held" if ordered else "ready")


def test_a_key_knows_the_jobs_that_it_blocks_and_the_lines_that_use_it(engine):
    LimitKey.objects.create(key="k", idle_at=(now := db.now()))
    marks = [("k", 0, now + HOUR), ("k", 0, now), ("k", 1, now + 2 * HOUR), ("other", 5, now)]
    _, early, urgent, _ = (
        changed(stored(limit_key="l"), blocked_by=key, priority=priority, blocked_at=at)
        for key, priority, at in marks
    )
    changed(stored(limit_key="l", priority=9), blocked_by="k", blocked_at=now, stage="ready")
    assert ids(engine.blocked({"k": 2})) == [urgent.id, early.id]
    own, _ = (LimitUser.objects.create(limit_key=key, line="l", at=now) for key in ("k", "other"))
    assert list(engine.users(["k"])) == [(own.pk, "k", "l")]
