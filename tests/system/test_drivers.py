"""Drivers other than the usual ones, for our database and for the project's others."""

import pytest
from django.db import connection

from django_zmsched import enqueue
from tests.app import tasks
from tests.support.replicas import database_of

CONNECTOR = "mysql.connector.django"
PYMYSQL = "import pymysql; pymysql.install_as_MySQLdb()"
TRUSTS_NONE = """
import django; django.setup()
from django_zmsched.store import sessions; sessions.TRUSTED_SECONDS = 0
"""


def asked(fleet, others, **options):
    """Have each kind of handler ask each of the other databases twice, and return the jobs."""
    databases = {"default": fleet.database, **others}
    sent = {
        alias: [
            enqueue(name, {"alias": alias}) for name in ["asks", "asks.async", "asks.isolated"] * 2
        ]
        for alias in others
    }
    zmsched = {"MODULES": ["elsewhere"]}
    burst = fleet.start(
        "--burst", "--concurrency=1", DATABASES=databases, zmsched=zmsched, **options
    )
    assert burst.wait() == 0 and "thread failed" not in burst.output
    return {alias: [each.wait(0) for each in jobs] for alias, jobs in sent.items()}


@pytest.mark.once
@pytest.mark.slow
def test_no_other_database_breaks_a_handler(fleet):
    plain = {"ENGINE": "tests.support.foreign", "NAME": ":memory:"}
    others = {
        "plain": plain,
        "pooled": {**plain, "OPTIONS": {"pool": True}},
        "manual": {**plain, "AUTOCOMMIT": False},
        "absent": {"ENGINE": "tests.support.no_such_backend"},
    }
    jobs = asked(fleet, others, prelude=TRUSTS_NONE)
    assert all("isn't an available database backend" in each.error for each in jobs.pop("absent"))
    assert [each.error or each.result for some in jobs.values() for each in some] == [1] * 18


@pytest.mark.only("mysql")
@pytest.mark.slow
def test_connector_python_may_serve_another_database(fleet):
    others = {
        "connector": database_of(connection, ENGINE=CONNECTOR),
        "manual": database_of(connection, AUTOCOMMIT=False),
    }
    jobs = asked(fleet, others)
    assert [each.error or each.result for some in jobs.values() for each in some] == [1] * 12


@pytest.mark.only("mysql")
@pytest.mark.slow
def test_connector_python_is_refused_for_ours(fleet):
    database = database_of(connection, ENGINE=CONNECTOR)
    # Only our checks, since from Django 6.1 that backend crashes some of Django's own.
    for command in (["check", "-t=zmsched"], ["runscheduler"], ["runscheduler", "--skip-checks"]):
        process = fleet.manage(*command, database=database)
        assert process.wait() == 1 and "Traceback" not in process.output
        assert "'mysql.connector'" in process.output and "mysqlclient or PyMySQL" in process.output


@pytest.mark.only("mysql")
def test_pymysql_runs_jobs(fleet):
    sent = [tasks.record.enqueue("a"), tasks.record_atomic.enqueue("b")]
    assert fleet.start("--burst", prelude=PYMYSQL).wait() == 0
    assert [each.wait(0).state for each in sent] == ["done"] * 2
