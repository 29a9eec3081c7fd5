"""Features two at a time. Each pair works, or is refused with the reason."""

import json
from datetime import timedelta
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command

from django_zmsched import (
    DatabaseLeaseStore,
    Failed,
    Fixed,
    InvalidPayload,
    Scheduler,
    batch,
    enqueue,
    enqueue_many,
    job,
    signals,
)
from django_zmsched.backend import framework
from django_zmsched.models import Job
from django_zmsched.reports import names
from django_zmsched.reports.replicas import Cluster
from django_zmsched.testing import drain, enqueued
from tests.app import paired
from tests.app.models import Effect
from tests.app.paired import EVERYWHERE, Cart, Size, SoldOut
from tests.app.tasks import note, record
from tests.backend.test_backend import heard, tasks  # noqa: F401
from tests.contrib.test_sentry import sent as sentry  # noqa: F401
from tests.contrib.test_tracing import exporter, traces  # noqa: F401
from tests.support.turns import check_tenants
from tests.support.waiting import until
from tests.system.test_replicas import marks

pytestmark = pytest.mark.django_db
PAIRED = {"MODULES": ["tasks", "paired"]}
FULL, EMPTY = Cart(Size.LARGE, {4}), Cart(Size.SMALL, set())


@pytest.fixture(params=["drain", "eager"])
def settle(request, settings):
    """A function to call where a test without EAGER would call `drain()`."""
    settings.ZMSCHED = {**PAIRED, "EAGER": request.param == "eager"}
    return drain if request.param == "drain" else lambda: None


@pytest.fixture
def eager(settings):
    settings.ZMSCHED = {**PAIRED, "EAGER": True}


def fire(scheduled, clock, after):
    scheduler = Scheduler([scheduled], leases=DatabaseLeaseStore())
    scheduler.tick()
    clock.advance(after)
    scheduler.tick()
    scheduler.shutdown()
    drain()


def order_everywhere():
    return [(each.enqueue(FULL), each.enqueue(EMPTY)) for each in EVERYWHERE]


def check_orders(orders):
    for full, empty in orders:
        assert (full.wait(30).result, full.progress_detail) == ([0, 4], {"size": "LARGE"})
        assert (empty.wait(30).reason, empty.progress_detail) == ("rejected", {"size": "SMALL"})
        assert (empty.error_type, empty.error_message, empty.error) == ("SoldOut", "none left", "")


class TestThrowsDetailAndTypes:
    def test_with_each_kind_of_handler(self, settle):
        orders = order_everywhere()
        settle()
        check_orders(orders)

    def test_with_batches(self, settle):
        jobs = [paired.order.prepare(FULL), paired.awaited.prepare(EMPTY)]
        batch(jobs, then=record.prepare("then"), on_failure=paired.atomic.prepare(FULL))
        settle()
        assert not enqueued(record) and enqueued(paired.atomic)[0].result == [0, 4]

    def test_with_schedules(self, clock, settings):
        settings.ZMSCHED = PAIRED
        fire(paired.unlucky, clock, timedelta(days=29, hours=14))
        [fired] = enqueued()
        assert (f"{fired.due_at:%a %d}", fired.reason) == ("Fri 13", "rejected")

    def test_with_a_schedule_whose_payload_would_not_come_back(self):
        with pytest.raises(InvalidPayload, match="no member of Size"):
            paired.order.schedule("s", every=60, payload={"cart": Cart("xl", {1})})

    def test_with_the_command(self, settle):
        payload = json.dumps({"cart": {"size": "l", "seats": [4, 4]}})
        call_command("zmsched", "enqueue", "order", payload, stdout=StringIO())
        settle()
        assert enqueued()[0].result == [0, 4]

    @pytest.mark.once
    def test_with_sentry(self, sentry):  # noqa: F811
        orders = order_everywhere()
        drain()
        check_orders(orders)
        assert not sentry.of("event")

    @pytest.mark.once
    def test_with_opentelemetry(self, traces, exporter):  # noqa: F811
        job(name="waits")(lambda ctx: ctx.sleep("long", 60)).enqueue()
        orders = order_everywhere()
        drain()
        check_orders(orders)
        assert {span.status.is_ok for span in exporter.get_finished_spans()} == {True}


@pytest.mark.once
class TestThrows:
    @pytest.mark.parametrize(
        ("handler", "error_type"),
        [
            (lambda ctx: ctx.step("unstorable", object), "GiveUp"),
            (lambda ctx: record.enqueue(typo=1), "InvalidPayload"),
            (lambda ctx: record.using(delay="soon"), "InvalidOption"),
            (lambda ctx: ctx.step("a", lambda: ctx.sleep("b", 1)), "RuntimeError"),
        ],
    )
    def test_a_wide_one_hides_no_misuse(self, handler, error_type):
        sent = job(handler, name="wide", throws=Exception, attempts=1).enqueue()
        drain()
        assert (sent._reload().state, sent.error_type) == ("dead", error_type)

    def test_a_steps_keeps_no_misuse_as_its_outcome(self):
        @job(name="flow", attempts=1)
        def flow(ctx):
            ctx.step("a", lambda: record.enqueue(typo=1), throws=ValueError)

        sent = flow.enqueue()
        drain()
        assert (sent._reload().error_type, sent.steps) == ("InvalidPayload", [])

    def test_it_may_name_an_error_of_ours(self):
        errors = [SoldOut()]

        def reserve():
            if errors:
                raise errors.pop()

        @job(name="flow", throws=Failed)
        def flow(ctx):
            ctx.step("reserve", reserve, throws=SoldOut)

        sent = flow.using(dedupe_key="k").enqueue()
        drain()
        assert sent._reload().reason == "rejected"
        flow.using(dedupe_key="k", replace=True).enqueue()
        drain()
        assert sent._reload().state == "done"


def test_a_job_that_succeeds_at_last_has_no_error_message():
    sent = job(name="flaky", backoff=Fixed(0))(lambda ctx: 1 / (ctx.attempt - 1)).enqueue()
    drain()
    assert (sent._reload().state, sent.error_type, sent.error_message) == ("done", "", "")


def test_a_detail_alone_keeps_the_counts():
    @job(name="imports")
    def imports(ctx):
        ctx.progress(3, 4)
        ctx.progress(detail={"stage": "a"})
        ctx.progress({"stage": "b"})

    sent = imports.enqueue()
    drain()
    assert (sent._reload().progress, sent.progress_detail) == ((3, 4), {"stage": "b"})


class TestWorkflows:
    def test_as_the_members_and_the_callback_of_a_batch(self, settle):
        member = job(name="member")(lambda ctx: ctx.receive("go"))

        @job(name="then")
        def then(ctx):
            return ctx.call("order", paired.order.prepare(FULL)), ctx.batch.jobs.get().result

        started = batch([member.using(dedupe_key="k").prepare()], then=then.prepare())
        settle()
        assert not enqueued(then)
        async_to_sync(member.asend)("k", "go", 7)
        settle()
        started.refresh_from_db()
        assert (started.state, enqueued(then)[0].result) == ("done", [[0, 4], 7])

    def test_that_start_a_batch_in_a_step(self, settle):
        @job(name="flow")
        def flow(ctx):
            ctx.step("start", lambda: batch([record.prepare("a")]).id, atomic=True)
            ctx.call("wait", record.prepare("b"))

        sent = flow.enqueue()
        settle()
        assert (sent._reload().state, Effect.objects.count()) == ("done", 2)

    def test_with_replace_and_typed_arguments(self, settle):
        @job(name="flow")
        def flow(ctx, cart: Cart):
            ctx.step("note", lambda: note(cart.size.name), atomic=True)
            ctx.receive("go")

        for cart in (Cart(Size.SMALL, {0, 8}), Cart(Size.SMALL, {8, 0}), FULL):
            flow.using(dedupe_key="k", replace=True).enqueue(cart)
            settle()
        assert sorted(Effect.objects.values_list("key", flat=True)) == ["LARGE", "SMALL"]

    @pytest.mark.once
    def test_that_wait_under_a_sentry_monitor(self, sentry, settings, clock):  # noqa: F811
        settings.ZMSCHED = {**settings.ZMSCHED, **PAIRED}
        fire(paired.patient, clock, timedelta(hours=1))
        assert [each["status"] for each in sentry.of("check_in")] == ["in_progress", "ok"]

    def test_have_their_run_time_counted_before_a_wait(self):
        job(name="waits")(lambda ctx: ctx.receive("go")).enqueue()
        drain()
        [waits] = names.find(Cluster.read(), "waits")
        assert (waits.hour.run_times.total(), waits.hour.done, waits.hour.failed) == (1, 0, 0)

    def test_with_durations_that_count_down_to_a_date(self, clock):
        @job(name="flow", attempts=1)
        def flow(ctx):
            ctx.sleep("first", ctx.enqueued_at + timedelta(days=1) - clock.now())
            try:
                ctx.receive(
                    "go", timeout=86400 * 3 - (clock.now() - ctx.enqueued_at).total_seconds()
                )
            except TimeoutError:
                return "lapsed"

        sent = flow.enqueue()
        for _ in range(3):
            drain()
            clock.advance(timedelta(days=2))
        assert sent._reload().result == "lapsed"


@pytest.mark.usefixtures("eager")
class TestEager:
    @pytest.mark.parametrize(
        "cause",
        [
            lambda: enqueue_many([record.prepare("a")]),
            lambda: batch([], then=record.prepare("a")),
            lambda: enqueued("waits")[0].send("go"),
        ],
        ids=["enqueue_many", "batch", "send"],
    )
    def test_a_handler_runs_what_it_causes_and_no_bystander(self, cause):
        job(name="waits")(lambda ctx: note(ctx.receive("go") or "a")).enqueue()
        bystander = job(name="bystander")(lambda: note("bystander"))

        @job(name="causes", priority=1, atomic=True)
        def outer():
            cause()
            return list(Effect.objects.values_list("key", flat=True))

        enqueue_many([outer.prepare(), bystander.prepare()])
        assert enqueued(outer)[0].result == ["a"] and enqueued(bystander)[0].state == "done"

    def test_with_django_tasks(self, tasks, heard, settings):  # noqa: F811
        settings.ZMSCHED = {**settings.ZMSCHED, "EAGER": True}
        result = tasks.add.enqueue(1, 2)
        assert (result.status, result.return_value) == (framework.TaskResultStatus.SUCCESSFUL, 3)
        assert [(name, status) for name, _, status in heard] == [
            ("enqueued", "READY"),
            ("started", "RUNNING"),
            ("ended", "SUCCESSFUL"),
        ]

    def test_with_a_receiver_that_enqueues(self):
        def follow(name, **said):
            if name == "order":
                record.enqueue("followed")

        signals.job_finished.connect(follow)
        try:
            paired.order.enqueue(FULL)
        finally:
            signals.job_finished.disconnect(follow)
        assert [each.state for each in enqueued(record)] == ["done"]


def test_a_replica_runs_the_same_pairs(fleet, tmp_path):
    orders = order_everywhere()
    limited = [paired.limited.enqueue(Size.SMALL, str(tmp_path)) for _ in range(2)]
    fleet.start("--no-schedules", "--concurrency", "2", zmsched=PAIRED)
    until(lambda: marks(tmp_path, "started"))
    assert sorted(each._reload().state for each in limited) == ["pending", "running"]
    (tmp_path / "go").touch()
    check_orders(orders)
    assert [each.wait(30).state for each in limited] == ["done", "done"]


def test_a_replica_runs_eagerly_inside_each_kind_of_handler(fleet):
    replica = fleet.start("--no-schedules", zmsched={**PAIRED, "EAGER": True})
    for name in ("outer", "outer.atomic", "outer.async", "outer.isolated"):
        sent = enqueue(name, attempts=1).wait(30)
        assert sent.state == "done", sent.error
    until(lambda: Job.objects.filter(state="done", attempts=1).count() == 20)
    replica.says("EAGER is on")


@pytest.mark.parametrize("queues", [{}, {"default": {"concurrency": 1}}], ids=["", "capped"])
def test_a_replica_serves_tenants_with_each_kind_of_handler(fleet, queues):
    zmsched = {**PAIRED, "QUEUES": queues}
    check_tenants("default", lambda: fleet.start("--no-schedules", zmsched=zmsched))


def test_stored_schedules_take_turns_under_their_jobs_limits(clock, settings):
    settings.ZMSCHED = PAIRED
    for n, tenant in enumerate("aaab"):
        paired.turn.schedule(f"s{n}", every=60, payload={"tenant": tenant, "n": n})
    fire(paired.turn, clock, 60)
    filed = sorted((each.fair_key, each.limit_keys, each.state) for each in enqueued())
    assert filed == [(tenant, ("api", f"tenant:{tenant}"), "done") for tenant in "aaab"]
    assert "b3" in Effect.objects.order_by("pk").values_list("key", flat=True)[:2]
