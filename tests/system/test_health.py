"""A replica that makes no progress says so everywhere, whatever the cause."""

import re
from contextlib import contextmanager

import pytest
from django.core.management import CommandError, call_command

from django_zmsched import enqueue, enqueue_many
from django_zmsched.models import Job, Replica
from tests.app import tasks
from tests.support.rows import refusing, sql
from tests.support.waiting import until
from tests.system.test_http import Served

QUICK = {"LEASE": 1.5}
SETUP = "import django, threading; django.setup()\n"
HANGING_RECEIVER = f"""{SETUP}
from django_zmsched import signals
signals.task_failed.connect(lambda **_: threading.Event().wait(), weak=False)
"""
BROKEN_SLOTS = f"""{SETUP}
from django_zmsched.execution.runners.resources import Resources
Resources.before_handler = lambda self, **_: 1 / 0
"""
BLOCKING = f"""{SETUP}
import asyncio
from django_zmsched import job
from tests.app import tasks

async def block():
    await asyncio.sleep(0.2)
    threading.Event().wait()
tasks.block = job(name="block")(block)
"""


@contextmanager
def renamed_column():
    rename = f"ALTER TABLE {Job._meta.db_table} RENAME COLUMN {{}} TO {{}}"
    sql(rename.format("metadata_json", "gone"))
    try:
        yield
    finally:
        sql(rename.format("gone", "metadata_json"))


def health():
    try:
        call_command("zmsched", "health", verbosity=0)
    except CommandError as error:
        return str(error)
    return "ok"


def assert_stalled(served, admin_client, why):
    assert re.search(why, served.answers("/livez", 503))
    until(lambda: re.search(why, health()), explain=health)
    overview = admin_client.get("/admin/django_zmsched/").content.decode()
    assert "is in trouble" in overview and "Work is flowing" not in overview


@pytest.mark.parametrize(
    ("cause", "why"),
    [
        (lambda: refusing("1 = 1"), "none starts.*refused by a trigger"),
        (lambda: refusing("NEW.finished_at IS NOT NULL"), "no result can be stored"),
        (renamed_column, "none starts.*metadata_json"),
    ],
    ids=["no claim", "no result", "a missing column"],
)
@pytest.mark.slow
def test_a_database_that_answers_and_refuses(fleet, admin_client, cause, why):
    served = Served(fleet, zmsched=QUICK)
    served.answers("/readyz", 200)
    with cause():
        sent = tasks.record.enqueue("a")
        assert_stalled(served, admin_client, why)
    assert sent.wait(30).state == "done"
    served.answers("/livez", 200)
    until(lambda: health() == "ok")
    assert "The database is unavailable" not in served.process.output


@pytest.mark.once
@pytest.mark.parametrize(
    ("prelude", "name", "why"),
    [
        (HANGING_RECEIVER, "fail", "a slot hangs after the end of fail"),
        (BROKEN_SLOTS, "fail", "the slots do not start them"),
        (BLOCKING, "block", "blocks the event loop"),
    ],
    ids=["a receiver", "the slots", "the event loop"],
)
def test_a_process_that_stands_still(fleet, admin_client, prelude, name, why):
    enqueue(name), enqueue(name)
    assert_stalled(Served(fleet, zmsched=QUICK, prelude=prelude), admin_client, why)


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_long_jobs_and_a_full_backlog_are_no_stall(fleet, tmp_path):
    enqueue_many(tasks.gated.prepare(str(tmp_path)) for _ in range(4))
    served = Served(fleet, "--concurrency=2", zmsched=QUICK)
    started = until(lambda: Job.objects.filter(state="running").first()).started_at
    until(lambda: (Replica.objects.get().beat_at - started).total_seconds() > 6)
    assert (served.get("/livez")[0], health()) == (200, "ok")
