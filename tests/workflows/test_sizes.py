"""A workflow's memory is bounded, and past a stated limit the job is given up."""

import asyncio
import tempfile
import tracemalloc
from collections import defaultdict
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import count

import pytest
from django.db import OperationalError

from django_zmsched import GiveUp, job
from django_zmsched.execution.workflows import gathering, run
from django_zmsched.models import InboxItem, Step
from django_zmsched.store import db as store
from django_zmsched.store.workflows import checkpoints, inbox
from django_zmsched.testing import enqueued
from tests.app.tasks import record

MIB = 2**20
TEXT = "x" * 100_000


@job(name="large")
def large(fails=False):
    if fails:
        raise GiveUp("x" * 5000)
    return TEXT


@contextmanager
def peak():
    found = []
    tracemalloc.start()
    try:
        yield found
        found.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


@pytest.fixture
def one_mib(monkeypatch):
    monkeypatch.setattr(run, "MOST_BYTES", MIB)


def is_refused(sent, what):
    return sent.state == "dead" and what in sent.error and "limit of 1 MiB" in sent.error


@pytest.mark.parametrize("mib", [16, 64])
@pytest.mark.parametrize("is_async", [False, True])
def test_endless_children_are_refused_in_little_memory(start, monkeypatch, mib, is_async):
    monkeypatch.setattr(gathering, "MOST_BYTES", mib * MIB)
    made = count()
    jobs = (record.prepare(f"{next(made):020000}") for _ in range(5000))

    async def async_flow(ctx):
        await ctx.agather("all", jobs)

    with peak() as used:
        sent = start(async_flow if is_async else lambda ctx: ctx.gather("all", jobs))
    assert sent.state == "dead" and f"more than {mib} MiB of arguments" in sent.error
    assert used[0] < 8 * MIB and next(made) < mib * 53
    assert not enqueued(record) and not sent.steps


@pytest.mark.parametrize("has_directory", [True, False])
def test_children_from_the_file_are_whole_and_in_order_also_on_a_second_try(
    transactional_db, start, monkeypatch, has_directory
):
    def refused_once(write):
        if not tries:
            with store.rehearsal():
                tries.append(save(write))
            raise OperationalError("deadlock")
        return save(write)

    save, tries = checkpoints.save, []
    monkeypatch.setattr(checkpoints, "save", refused_once)
    monkeypatch.setattr(type(store.vendor()), "classify", lambda self, error: "contention")
    monkeypatch.setattr(store, "BATCH_BYTES", 300)
    if not has_directory:
        monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    echo = job(name="echo")(lambda ctx, n: [n, ctx.metadata["about"]["price"]])
    metadata = {"about": defaultdict(lambda: 0, price=Decimal("1.10"))}
    jobs = (echo.using(metadata=metadata, dedupe_key=str(n)).prepare(n) for n in range(20))
    sent = start(lambda ctx: ctx.gather("all", jobs))
    assert tries and sent.result == [[n, Decimal("1.10")] for n in range(20)]


@pytest.mark.parametrize("atomic", [False, True])
def test_the_step_that_would_pass_the_limit_is_refused_even_if_caught(
    start, after, one_mib, atomic
):
    def flow(ctx):
        for n in range(12):
            if n == 6:
                ctx.sleep("pause", 1)
            with suppress(Exception):
                ctx.step(f"s{n}", lambda: TEXT, atomic=atomic, throws=Exception)

    sent = after(start(flow), 1)
    assert is_refused(sent, "storing the result of 's10'") and len(sent.steps) == 11


def test_steps_side_by_side_share_the_limit(start, one_mib):
    async def flow(ctx):
        await asyncio.gather(*(ctx.astep(f"s{n}", lambda: TEXT) for n in range(12)))

    assert is_refused(start(flow), "storing the result")
    assert Step.objects.exclude(result_json=None).count() == 10


def test_an_event_that_does_not_fit_stays_unreceived(start, after, one_mib):
    sent = start(lambda ctx: len([ctx.receive("a") for _ in range(11)]))
    for _ in range(11):
        sent.send("a", TEXT)
    assert is_refused(after(sent), "storing the result of 'a'")
    assert inbox.unreceived(sent.id).get().value == TEXT


def test_steps_and_children_share_the_limit(start, one_mib):
    def flow(ctx, before, children, later):
        for _ in range(before):
            ctx.step("before", lambda: TEXT)
        assert ctx.gather("all", [large.prepare()] * children) == [TEXT] * children
        for _ in range(later):
            ctx.step("later", lambda: TEXT)

    assert start(flow, 3, 4, 3, name="fits").state == "done"
    assert is_refused(start(flow, 3, 4, 4, name="step"), "storing the result of 'later'")
    assert is_refused(start(flow, 3, 8, 0, name="children"), "loading its children's results")


def test_the_messages_of_failed_children_count(start, monkeypatch):
    monkeypatch.setattr(run, "MOST_BYTES", 12_000)
    jobs = [large.prepare(fails=True)] * 3
    sent = start(lambda ctx: len(ctx.gather("all", jobs, return_exceptions=True)))
    assert sent.state == "dead" and "loading its children's results" in sent.error


@pytest.mark.parametrize("many", [30, 120])
@pytest.mark.parametrize("kind", ["checkpoints", "children's results"])
def test_what_is_too_large_never_leaves_the_database(start, after, one_mib, kind, many):
    def flow(ctx):
        ctx.gather("all", [record.prepare("a")] * many)
        for _ in range(many):
            ctx.step("s", int)
        ctx.sleep("pause", 1)

    sent = start(flow)
    if kind == "checkpoints":
        Step.objects.filter(kind="step").update(result_json=f'"{TEXT}"')
    else:
        InboxItem.objects.filter(state="done").update(value_json=f'"{TEXT}"')
    with peak() as used:
        after(sent, 1)
    assert is_refused(sent, f"loading its {kind}") and used[0] < 2 * MIB
