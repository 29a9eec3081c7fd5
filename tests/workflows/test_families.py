"""Parents, children and batches, where keys, limits and operators' requests meet."""

from datetime import timedelta

import pytest
from django.db.models import Q

from django_zmsched import Failed, Limit, Worker, batch, enqueue_many, job
from django_zmsched.models import Batch, InboxItem, Job
from django_zmsched.reports import timeline
from django_zmsched.store import pruning
from django_zmsched.store.jobs import claims, operations
from django_zmsched.store.transitions import Dead
from django_zmsched.store.workflows import children, inbox
from django_zmsched.testing import drain, enqueued
from tests.app.tasks import note
from tests.support import attempts
from tests.workflows import test_model
from tests.workflows.test_steps import effects
from tests.workflows.test_waits import _mend, broken, double  # noqa: F401

DAY = 86400


def quick_and_slow(ctx):
    return ctx.gather("all", [double.prepare(1), double.using(delay=60).prepare(2)])


@pytest.mark.parametrize("ends_first", [False, True])
def test_a_child_that_is_replayed_beside_a_sibling_counts_as_it_ends(start, after, ends_first):
    broken.add(1)
    sent = start(quick_and_slow)
    broken.clear()
    operations.replay(Q())
    if not ends_first:
        operations.move(Q(pk=enqueued(double)[0].pk), sent.enqueued_at + timedelta(seconds=90))
        assert after(sent, 60).state == "pending"
    assert after(sent, 60).result == [2, 4]


def test_a_replay_by_the_last_release_is_seen_too(start, after):
    broken.add(1)
    sent = start(quick_and_slow)
    broken.clear()
    Job.objects.filter(state="dead").update(state="pending", finished_at=None, attempts=0)
    assert after(sent, 60).result == [2, 4]


def test_a_replay_revives_the_ancestors_that_died_of_it_and_no_sibling(start, after):
    middle = job(name="middle")(lambda ctx: ctx.gather("all", map(double.prepare, [1, 2])))
    broken.update([1, 2])
    sent = start(lambda ctx: ctx.call("middle", middle.prepare()))
    broken.clear()
    first, second = enqueued(double)
    assert first.replay() and sent._reload().state == "pending"
    assert after(sent).state == second._reload().state == "dead"
    assert second.replay() and after(sent).result == [2, 4]


def test_a_replay_reaches_a_child_that_its_owner_has_named_twice(start, after):
    keyed = double.using(dedupe_key="twice")

    def flow(ctx):
        ctx.gather("first", [keyed.prepare(1)], return_exceptions=True)
        return ctx.call("second", keyed.prepare(1))

    broken.add(1)
    sent = start(flow)
    broken.clear()
    assert sent.replay() and after(sent).result == 2


def test_a_parent_that_died_of_something_else_stays_dead(start, after):
    def flow(ctx):
        try:
            ctx.call("c", double.prepare(1))
        except Failed:
            ctx.step("dun", lambda: 1 / 0)

    broken.add(1)
    sent = start(flow)
    broken.clear()
    assert enqueued(double)[0].replay() and after(sent).reason == "attempts-exhausted"


def test_a_child_that_is_replayed_while_its_parent_dies_saves_it(db, clock, after, monkeypatch):
    flow = job(name="flow")(lambda ctx: ctx.call("c", double.prepare(1)))
    monkeypatch.setattr(test_model, "flow", flow), monkeypatch.setattr(test_model, "child", double)

    def run(name):
        [claim] = claims.claim("replica", "default", [name], 1)
        return test_model.run(claim._replace(name={"double": "child"}.get(name, name)))

    broken.add(1)
    sent = flow.enqueue()
    attempts.store(run("flow")), attempts.store(run("double"))
    children.deliver(clock.now()), inbox.wake(clock.now())
    dying = run("flow")
    broken.clear(), enqueued(double)[0].replay(), attempts.store(dying)
    assert isinstance(dying.fate, Dead) and after(sent).result == 2


@job(name="charge", atomic=True)
def charge(amount):
    return note(f"charged {amount}") or amount


def order(ctx, amount, version=1):
    return ctx.call("pay", charge.using(dedupe_key="order:1", delay=60).prepare(amount))


@pytest.mark.parametrize("amount", [10, 20])
def test_a_workflow_that_starts_over_revives_its_keyed_child(start, after, amount):
    sent = start(order, 10)
    sent.task.using(dedupe_key="k", replace=True).enqueue(amount, version=2)
    assert after(after(sent), 60).result == amount and effects() == [f"charged {amount}"]


def test_whoever_revives_a_child_that_lost_its_parent_owns_it(start, after):
    first = start(order, 10)
    first.cancel()
    second = after(first.task.enqueue(20))
    [child] = enqueued(charge)
    assert child.state == "pending" and second.cancel() and child._reload().state == "cancelled"
    first.task.using(dedupe_key="k", replace=True).enqueue(10)
    assert after(first, 60).state == "done" and len(effects()) == 1


@pytest.mark.parametrize("key", [None, "c"])
@pytest.mark.parametrize(("pause", "state"), [(10, "done"), (200, "dead")])
def test_a_child_that_comes_back_keeps_its_date_and_its_expiry(start, after, key, pause, state):
    later = charge.using(dedupe_key=key, delay=60, expires=60)
    sent = start(lambda ctx: ctx.call("pay", later.prepare(10)))
    sent.cancel(), after(sent, pause)
    sent.task.using(dedupe_key="k", replace=True).enqueue()
    assert after(sent, 49) and not effects()
    assert after(sent, 1).state == state and len(effects()) == (state == "done")


def test_a_child_that_was_cancelled_for_its_own_sake_stays_cancelled(start, after):
    sent = start(order, 10)
    charge.cancel("order:1")
    sent.task.using(dedupe_key="k", replace=True).enqueue(20)
    assert after(sent, 60).error_type == "Failed" and not effects()


@pytest.mark.parametrize("key", ["dedupe_key", "coalesce_key"])
@pytest.mark.parametrize("joiner", ["nobody", "enqueue", "many", "batch", "workflow"])
@pytest.mark.parametrize("request_", ["cancel", "replace"])
def test_a_cancel_spares_a_child_that_somebody_else_asked_for(start, after, key, joiner, request_):
    keyed = charge.using(**{key: "index"}, delay=60)

    def flow(ctx, wants):
        return wants and ctx.gather("twice", [keyed.prepare(1), keyed.prepare(1)])

    sent = start(flow, True)
    {
        "nobody": int,
        "enqueue": lambda: keyed.enqueue(1),
        "many": lambda: enqueue_many([keyed.prepare(1)]),
        "batch": lambda: batch([keyed.prepare(1)]),
        "workflow": lambda: (sent.task.enqueue(True), drain()),
    }[joiner]()
    if request_ == "cancel":
        sent.cancel()
    else:
        sent.task.using(dedupe_key="k", replace=True).enqueue(False)
    after(sent, 60)
    assert effects() == ["charged 1"] * (joiner != "nobody")


@pytest.mark.parametrize("replayed", ["child", "owner"])
@pytest.mark.parametrize("asker", ["waiting", "dead", "cancelled", "open batch", "closed batch"])
def test_a_child_that_comes_back_is_shared_with_those_who_wait_for_it(
    start, after, asker, replayed
):
    keyed = double.using(dedupe_key="shared")
    broken.add(1)
    owner = start(lambda ctx: ctx.call("own", keyed.prepare(1)))
    [child] = enqueued(double)
    wanted = [keyed.prepare(1)]
    if asker not in ("dead", "closed batch"):
        wanted.append(double.using(delay=60).prepare(2))
    if "batch" in asker:
        batch(wanted), drain()
    else:
        other = start(lambda ctx: ctx.gather("all", wanted), name="other")
        assert asker != "cancelled" or other.cancel()
    broken.clear()
    assert {"child": child, "owner": owner}[replayed].replay() and owner.cancel()
    is_wanted = asker not in ("cancelled", "closed batch")
    assert after(child, 60).state == ("done" if is_wanted else "cancelled")


@job(name="summary")
def summary(ctx):
    return [ctx.batch.total, [each.result for each in ctx.batch.jobs]]


def members(*numbers):
    return [double.using(dedupe_key=str(n), delay=n).prepare(n) for n in numbers]


def test_a_batch_waits_for_members_that_exist_and_lists_them_in_order(db, clock, after):
    first = batch(members(1, 60), then=summary.prepare())
    after(enqueued(double)[0], 1)
    again = batch([*members(60, 2, 1, 60, 2), double.prepare(5)], then=summary.prepare())
    assert again.total == 4 and after(enqueued(double)[0], 2) and not enqueued(summary)
    assert not Job.objects.filter(operations.cancellable_members(first.id))
    after(enqueued(double)[0], 60)
    assert sorted(each.result for each in enqueued(summary)) == [
        [2, [2, 120]],
        [4, [120, 4, 2, 10]],
    ]
    clock.advance(100 * DAY), sum(pruning.prune())
    assert not (Job.objects.exists() or Batch.objects.exists() or InboxItem.objects.exists())


def test_a_member_that_exists_fails_the_batch_and_is_kept_for_its_callback(db, clock, after):
    broken.add(1)
    enqueue_many(members(0, 1)), clock.advance(1), drain()
    batch(
        members(0, 1), then=double.prepare(9), on_failure=summary.using(delay=200 * DAY).prepare()
    )
    drain(), clock.advance(200 * DAY), sum(pruning.prune())
    assert after(enqueued(summary)[0]).result == [2, [0, None]]


@pytest.mark.parametrize("how", ["move", "replace", "earlier date"])
def test_a_sleeping_workflow_keeps_its_place_in_an_ordered_line(db, clock, after, how):
    @job(name="queued", limit=Limit("ordered", ordered=True))
    def queued(ctx, name):
        ctx.sleep("pause", 60 * (name == "first"))
        ctx.step("note", lambda: note(name))

    first = queued.using(dedupe_key="first").enqueue("first")
    after(first, 1), queued.using(dedupe_key="second").enqueue("second"), after(first, 1)
    if how == "move":
        queued.move("first", due_at=clock.now() + timedelta(1))
    elif how == "replace":
        queued.using(dedupe_key="first", replace=True).enqueue("first")
    else:
        queued.move("second", due_at=clock.now() - timedelta(1))
    assert after(first, 30).state == "pending" and not effects()
    assert after(first, DAY).state == "done" and effects() == ["first", "second"]


ordered = Limit("ledger", key="{account}", ordered=True)


@job(name="link", limit=ordered)
def link(ctx, account, *, then=()):
    """Waits for a chain of jobs under these accounts. None stands for no limit."""
    ctx.sleep("pause", 1)
    return bool(then) and ctx.call("next", chain(then))


@job(name="free link")
def free_link(ctx, then):
    return ctx.call("next", chain(then))


def chain(accounts):
    first, *rest = accounts
    return free_link.prepare(rest) if first is None else link.prepare(first, then=rest)


def settle(clock):
    for _ in range(8):
        drain(), clock.advance(1)
    assert not Job.objects.filter(finished_at=None)
    assert not InboxItem.objects.filter(state="check")
    return list(Job.objects.filter(reason="deadlocked"))


@pytest.mark.parametrize("chains", [["a", None, "a"], ["a", "b", None, "a"], ["ab", "ba"]], ids=str)
def test_jobs_that_wait_for_one_another_in_ordered_lines_are_named(db, clock, chains):
    crossed = chains[0] == "ab"
    enqueue_many(map(chain, chains if crossed else [chains]))
    behind = link.enqueue("a")
    [dead] = settle(clock)
    assert behind._reload().state == "done"
    assert "stands behind link" in dead.error_message and "'ledger'" in dead.error_message
    on_the_cycle = Job.objects.exclude(pk=behind.pk)
    assert all(str(each) in dead.error_message for each in on_the_cycle)
    assert dead.error_message in timeline.entries(dead)[-1].text


def test_a_long_wait_in_ordered_lines_is_no_deadlock(db, clock):
    enqueue_many(map(chain, [["a", None, "b"], ["b", "c"], ["c"], ["d", "a"]]))
    assert not settle(clock) and not Job.objects.exclude(state="done")


def test_workflows_that_wait_for_each_others_keys_are_named(db, clock):
    alarm = job(name="alarm")(lambda job_id: str(job_id))

    @job(name="peer", on_failure=alarm)
    def peer(ctx, other, own):
        return ctx.call("other", peer.using(dedupe_key=other).prepare(own, other))

    both = (
        peer.using(dedupe_key="a").enqueue("b", "a"),
        peer.using(dedupe_key="b").enqueue("a", "b"),
    )
    [dead] = settle(clock)
    assert all(f"waits for {each}" in dead.error_message for each in both)
    assert str(dead.id) in [each.result for each in enqueued(alarm)]


def test_a_deploy_that_closes_a_cycle_is_seen(db, clock):
    def deploy(**how):
        limit = Limit("books", **how)
        last = job(name="last", limit=limit)(lambda: None)
        waits = job(name="waits")(lambda ctx: ctx.call("c", last.using(delay=DAY).prepare()))
        return [
            job(name="head", limit=limit)(lambda ctx: ctx.call("c", waits.prepare())),
            waits,
            last,
        ]

    head = (before := deploy(running=1))[0].enqueue()
    assert Worker(before).run_once() == 2
    Worker(deploy(ordered=True)).run_once()
    assert head._reload().reason == "deadlocked"


@pytest.mark.parametrize("depth", [0, 1])
def test_a_workflow_that_starts_over_gets_past_its_dead_child(start, after, depth):
    charge = job(name="charge", attempts=1)(lambda amount: 6 // amount)

    def flow(ctx, amount, depth):
        if depth:
            return ctx.call("c", nested.using(dedupe_key="nested").prepare(amount, 0))
        return ctx.call("c", charge.using(dedupe_key="order").prepare(amount))

    nested = job(name="nested")(flow)
    sent = start(flow, 0, depth)
    assert sent.state == "dead"
    sent.task.using(dedupe_key="k", replace=True).enqueue(2, depth)
    assert after(sent).result == 3


def test_a_replacement_that_closes_a_cycle_is_seen(db, clock, after):
    waits = job(name="waits")(lambda ctx: ctx.call("child", child.using(delay=DAY).prepare("b")))
    head = job(name="head", limit=ordered)(lambda ctx, account: ctx.call("c", waits.prepare()))
    child = link.using(dedupe_key="child")
    assert after(head.enqueue("a")).state == "pending" and enqueued(waits)[0].waits_for
    child.using(replace=True).enqueue("a")
    assert [each.name for each in settle(clock)] == ["waits"]
