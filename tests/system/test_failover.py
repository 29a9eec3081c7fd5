"""Real servers that forget commits, or that cannot hold every character."""

import os
from contextlib import contextmanager

import pytest
from django.db import connection

from tests.support.databases import from_url
from tests.support.rows import sql
from tests.support.servers import Postgres
from tests.support.waiting import until
from tests.system.test_replicas import marks

IMPORTS = """
from django_zmsched.models import *
from tests.app.models import Effect
from tests.app.tasks import *
from tests.support.waiting import until
"""


def shell(fleet, code):
    process = fleet.manage("shell", "-v0", "-c", IMPORTS + code)
    assert process.wait() == 0, process.output
    return process.output.strip()


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_a_failover_to_a_backup_from_before_the_claims_doubles_no_effect(fleet, require, tmp_path):
    require(Postgres.installed(), "PostgreSQL")
    with Postgres() as server:
        fleet.database = from_url(server.url)
        assert fleet.manage("migrate").wait() == 0
        shell(fleet, f"[marks_late.enqueue({str(tmp_path)!r}) for _ in range(6)]")
        server.take_backup()
        replicas = [fleet.start("--concurrency=6", zmsched={"LEASE": 10}) for _ in range(2)]
        until(lambda: len(marks(tmp_path, "started")) == 6)
        server.fail_over()
        until(lambda: len(marks(tmp_path, "started")) >= 12)
        (tmp_path / "go").touch()
        shell(fleet, "[job.wait(30) for job in Job.objects.all()]")
        until(lambda: len(marks(tmp_path, "ended")) == len(marks(tmp_path, "started")))
        assert [each.stop() for each in replicas] == [0, 0]
        counts = "Effect.objects.count(), Job.objects.filter(state='done', attempts=1).count()"
        assert shell(fleet, f"print({counts})") == "6 6"


@contextmanager
def without_emoji(fleet):
    if connection.vendor == "mysql":
        fleet.database = {**fleet.database, "OPTIONS": {"charset": "utf8mb3"}}
        yield
        return
    name = f"latin1_{os.getpid()}"
    sql(f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    try:
        fleet.database = {**fleet.database, "NAME": name}
        assert fleet.manage("migrate").wait() == 0
        yield
    finally:
        fleet.kill()
        sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.only("postgresql", "mysql")
def test_an_emoji_in_a_result_or_an_error_where_the_character_set_lacks_it(fleet):
    code = r"""
sent = [smiles.enqueue(), smiles_atomically.enqueue(), frowns.enqueue(), record.enqueue("later")]
for job in sent:
    print(job.wait(30).state, ascii(job.result), job.error[-11:].strip())
run = until(lambda: Run.objects.filter(outcome="failed").first())
print(run.error[-11:].strip())
"""
    with without_emoji(fleet):
        replica = fleet.start(zmsched={"MODULES": ["tasks", "frowning"]})
        assert [line.split() for line in shell(fleet, code).splitlines()] == [
            ["done", r"'\U0001f600'"],
            ["done", r"'\U0001f600'"],
            ["dead", "None", r"\U0001f641"],
            ["done", "'later'"],
            [r"\U0001f641"],
        ]
        assert replica.stop() == 0 and "unavailable" not in replica.output
