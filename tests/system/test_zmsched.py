"""The `zmsched` command as a process of its own."""

import pytest

from tests.app import tasks
from tests.support import scenes
from tests.support.waiting import until


def test_health_fails_while_the_process_lives_but_consumes_nothing(fleet):
    replica = fleet.start("--concurrency=1", zmsched={"GRACE": 0.2})
    until(lambda: fleet.manage("zmsched", "health").wait() == 0)
    tasks.stuck.enqueue()
    until(lambda: fleet.manage("zmsched", "health").wait() == 1)
    assert "No replica is working" in fleet.processes[-1].output
    assert replica.alive


@pytest.mark.once
def test_it_works_without_the_admin(fleet):
    job = scenes.later()
    process = fleet.manage("zmsched", "explain", str(job.pk), INSTALLED_APPS=["django_zmsched"])
    assert process.wait() == 0
    assert "Waiting for its time" in process.output


@pytest.mark.once
def test_an_empty_database_asks_for_migrate(fleet, tmp_path):
    empty = {**fleet.database, "NAME": str(tmp_path / "empty.sqlite3")}
    process = fleet.manage("zmsched", "status", database=empty)
    assert process.wait() == 1
    assert "manage.py migrate" in process.output
