"""What release 1.1 has stored must open and run in every later one. Never edit the fixture."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from io import StringIO

import pytest
from celery.result import AsyncResult
from django.apps import apps
from django.core.management import call_command
from django.http import QueryDict

from django_zmsched import DatabaseLeaseStore, Failed, Scheduler, Worker, cron, job
from django_zmsched.models import Batch, Job, Schedule
from django_zmsched.testing import FakeClock, drain
from tests.adoption.conftest import app  # noqa: F401

from .stored import load

STORED_AT = datetime(2026, 12, 27, 10, 30, tzinfo=UTC)
ran = []


class Size(Enum):
    LARGE = "l"


@dataclass
class Order:
    size: Size
    price: Decimal


class Declined(Exception):
    pass


def decline():
    ran.append("declined")
    raise Declined("no funds")


@job(name="double")
def double(n):
    ran.append(f"double {n}")
    return 2 * n


@job(name="order")
def order(ctx, waits_in):
    """Each job waits in another call. One that is woken must not repeat what came before."""
    seen = [ctx.step("price", lambda: ran.append("priced") or Decimal("1.10"))]
    try:
        ctx.step("charge", decline, throws=Declined)
    except Failed as failed:
        seen.append(failed.error_message)
    if waits_in == "sleep":
        ctx.sleep("trial", 3600)
    if waits_in == "gather":
        seen += ctx.gather("parts", [double.prepare(1), double.using(delay=3600).prepare(2)])
    else:
        seen += [ctx.receive("answer"), ctx.receive("answer", timeout=86400)]
    return seen


@job(name="picky", throws=Declined)
def picky(ctx):
    ctx.progress(1, 2, {"file": "a.csv"})
    decline()


@job(name="typed")
def typed(order: Order, tags: set[str], form):
    ran.append("typed")
    assert (order, tags) == (Order(Size.LARGE, Decimal("1.10")), {"a"})
    assert isinstance(form, QueryDict) and form.getlist("x") == ["1", "2"]


@job(name="fragile", rerun=False)
def fragile():
    ran.append("fragile")


@cron("0 * * * *", name="bill", runs="once-per-cluster", catch_up="latest")
def bill(ctx):
    ran.append(f"bill {ctx.scheduled_for:%H:%M}")


JOBS = [double, order, picky, typed, fragile]


@pytest.fixture
def celery_tasks(app):  # noqa: F811
    @app.task(name="add", shared=False)
    def add(x, y):
        ran.append(f"add {x} {y}")
        return x + y

    @app.task(name="total", shared=False)
    def total(numbers):
        return sum(numbers)

    return app


def named(key):
    return Job.objects.get(dedupe_key=key)


def test_rows_of_every_new_kind_open_and_run(running, celery_tasks):
    load("0002_release_1_1")
    for name in ("Step", "InboxItem", "TaskState", "NameSample", "Memo"):
        assert [str(each) for each in apps.get_model("django_zmsched", name).objects.all()]
    rejected = named("rejected")
    assert (rejected.state, rejected.reason) == ("cancelled", "rejected")
    assert (rejected.error_message, rejected.progress_detail) == ("no funds", {"file": "a.csv"})
    assert [(each.kind, each.result, each.error_text) for each in named("sleep").steps] == [
        ("step", Decimal("1.10"), None),
        ("step", None, "no funds"),
        ("sleep", None, None),
    ]
    assert Batch.objects.values_list("name", "dead", "cancelled").get() == ("picky", 0, 1)
    assert Schedule.objects.get(name="bill").owed_instants == [STORED_AT.replace(minute=0)]

    ran.clear()
    with FakeClock(STORED_AT) as clock:
        for each in Job.objects.all():
            assert "history-lost" not in [event["event"] for event in each.history]
            call_command("zmsched", "explain", str(each.pk), stdout=(said := StringIO()))
            assert each.name in said.getvalue()
        custom = AsyncResult("custom", app=celery_tasks)
        assert (custom.state, custom.info) == ("PACKING", {"box": 3})
        running(Scheduler([bill], leases=DatabaseLeaseStore())).tick()
        assert named("receive").send("answer", "again", dedupe_key="first")
        assert named("receive").send("answer", "second")
        clock.advance(timedelta(hours=2))
        for _ in range(3):
            Worker(JOBS).run_once(), drain()
        assert [AsyncResult(id, app=celery_tasks).get(1) for id in ("chain", "chord")] == [13, 6]

    assert sorted(ran) == ["add 1 2", "add 2 2", "add 3 10", "bill 10:00", "double 2", "typed"]
    for key, rest in {"gather": [2, 4], "sleep": ["first", "second"]}.items():
        assert named(key).result == [Decimal("1.10"), "no funds", *rest]
    assert named("receive").result == named("sleep").result
    assert (named("typed").state, named("fragile").reason) == ("done", "crashed")
    assert not Job.objects.filter(finished_at=None).exists()
