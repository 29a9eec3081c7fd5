"""Plants markers in all that can be stored, and searches a dump and the server's statement log."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.db import connection

from tests.support.databases import from_url
from tests.support.keys import key
from tests.support.servers import DATABASE, HOST, USER, MariaDB, Postgres

#: SQLite has no log of its own, but tells each process every statement, with its values.
TRACE = """
from django.db.backends.signals import connection_created
log = open({path!r}, "a", buffering=1)
def trace(connection, **more):
    connection.connection.set_trace_callback(lambda statement: log.write(statement + "\\n"))
connection_created.connect(trace)
"""
LOG_ALL = {
    "postgresql": f"ALTER DATABASE {DATABASE} SET log_statement = 'all'",
    "mysql": "SET GLOBAL general_log_file = '{}', GLOBAL general_log = 1",
}


def output(*command):
    return subprocess.run(command, capture_output=True, check=True).stdout


@contextmanager
def logged_database(fleet, folder, monkeypatch):
    """Give the fleet a database of its own. Yields a function that returns its dump and its log."""
    if connection.vendor == "sqlite":
        # As `sitecustomize`, so that it reaches the processes of isolated jobs too.
        (folder / "sitecustomize.py").write_text(TRACE.format(path=str(log := folder / "log")))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
        fleet.database = {**fleet.database, "NAME": str(folder / "db")}
        assert fleet.manage("migrate").wait() == 0
        yield lambda: (b"".join(map(Path.read_bytes, folder.glob("db*"))), log.read_bytes())
        return
    with (Postgres if connection.vendor == "postgresql" else MariaDB)() as server:
        fleet.database, log = from_url(server.url), server.directory / "log"
        assert fleet.manage("migrate").wait() == 0
        target = [f"--host={HOST}", f"--port={server.port}", f"--user={USER}", DATABASE]
        if connection.vendor == "postgresql":
            client, dumper = ["psql", *target, "-c"], "pg_dump"
        else:
            client, dumper, log = ["mariadb", *target, "-e"], "mariadb-dump", log.with_name("all")
        output(*client, LOG_ALL[connection.vendor].format(log))
        yield lambda: (output(dumper, *target), log.read_bytes())


def store_everything(fleet, stem, **settings):
    settings = {"MODULES": ["tasks", "confidential"], **settings}
    replica = fleet.start(zmsched=settings)
    code = f"from tests.app.confidential import store_everything; store_everything({stem!r})"
    caller = fleet.manage("shell", "-v0", "-c", code, zmsched=settings)
    assert caller.wait(120) == 0, caller.output
    assert replica.stop() == 0


@pytest.mark.slow
def test_no_marker_of_an_encrypted_job_reaches_the_database(fleet, tmp_path, monkeypatch, require):
    require(Postgres.installed() or connection.vendor != "postgresql", "PostgreSQL")
    require(MariaDB.installed() or connection.vendor != "mysql", "MariaDB")
    code = "from tests.app.confidential import PLACES; print(*PLACES, sep='\\n')"
    lister = fleet.manage("shell", "-v0", "-c", code)
    on = {"JOB_DEFAULTS": {"encrypted": True}, "ENCRYPTION_KEYS": [key(1)]}
    with logged_database(fleet, tmp_path, monkeypatch) as read:
        assert lister.wait() == 0
        places = set(lister.output.splitlines())

        def found(stem):
            return [{e for e in places if f"{stem}:{e}:".encode() in text} for text in read()]

        store_everything(fleet, "SECRET", **on)
        assert found("SECRET") == [set(), set()]
        # Without encryption the same search finds each marker, so it does look in the right place.
        store_everything(fleet, "OPEN", ENCRYPTION_KEYS=[key(1)])
        in_dump, in_log = found("OPEN")
        assert in_log == places and len(in_dump) > 30

        zmsched = {"MODULES": ["tasks", "confidential"], **on}
        assert fleet.manage("zmsched", "rekey", zmsched=zmsched).wait() == 0
        if connection.vendor == "sqlite":  # Its file keeps old bytes in pages that are free.
            vacuum = "from django.db import connection as c; c.cursor().execute('VACUUM')"
            assert fleet.manage("shell", "-v0", "-c", vacuum).wait() == 0
        assert found("OPEN")[0] == set()
