"""Each scenario leaves the same trace on a real prefork worker over Redis, and adopted."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from tests.support.replicas import ROOT, database_of
from tests.support.servers import Redis

from .differences import DIFFERENCES
from .sessions import SESSIONS

#: Those that read results in other ways run with a result backend too.
RUNS = [(session, "bare") for session in SESSIONS]
RUNS += [(session, "adopted") for session in ("tasks", "endings", "packed")]
RUNS[1:] = [pytest.param(*each, marks=pytest.mark.slow) for each in RUNS[1:]]


def observe(session, side, folder, database):
    folder.mkdir()
    with Redis() as redis:
        given = {"session": session, "side": side, "folder": str(folder)}
        given |= {"redis": redis.url, "database": database}
        env = {"DIFFERENTIAL": json.dumps(given), "C_FORCE_ROOT": "1"}
        env |= {"DJANGO_SETTINGS_MODULE": "tests.differential.project.settings"}
        with (folder / "log").open("w") as log:
            ran = subprocess.run(
                [sys.executable, "-m", "tests.differential.stage"],
                cwd=ROOT,
                env={**os.environ, **env, "PYTHONDONTWRITEBYTECODE": ""},
                stdout=subprocess.PIPE,
                stderr=log,
            )
    assert ran.returncode == 0, f"On the side {side!r}:\n{(folder / 'log').read_text()[-6000:]}"
    return json.loads(ran.stdout)


@pytest.fixture(scope="module")
def on_celery():
    """By session, so that its worker is asked only once."""
    return {}


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(("session", "side"), RUNS)
def test_the_traces_are_equal(session, side, on_celery, transactional_db, tmp_path, require):
    require(Redis.installed(), "Redis")
    database = database_of(connection)
    with ThreadPoolExecutor() as beside:
        if session not in on_celery:
            on_celery[session] = beside.submit(observe, session, "celery", tmp_path / "c", database)
        ours = observe(session, side, tmp_path / side, database)
    theirs = dict(on_celery[session].result())
    assert len(theirs) > 3
    for differences in DIFFERENCES.values():
        for each in differences:
            each.settle(theirs, ours, side)
    keys = sorted(theirs.keys() | ours.keys())
    unequal = [
        f"{key}\n  Celery:  {theirs.get(key)}\n  adopted: {ours.get(key)}"
        for key in keys
        if theirs.get(key) != ours.get(key)
    ]
    assert not unequal, "\n".join(unequal)


def test_the_manual_lists_the_same_differences():
    manual = (ROOT / "docs/celery.rst").read_text()
    section = re.search(r"\nWhat is different\n~+\n(.*?)\n[^\n]+\n[~-]{4,}\n", manual, re.S)[1]
    assert re.findall(r"^(\S.*)\n   \S", section, re.M) == [*DIFFERENCES]
