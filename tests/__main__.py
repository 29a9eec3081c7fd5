"""Runs the suite: python -m tests [--slow] [sqlite] [postgres] [mysql] [-- pytest args]

Every test runs on each database that is named. With none named, tests run where
tests/everyday.py puts them, and the slow ones only with --slow.
A server is reached by POSTGRES_URL or MYSQL_URL, or else started from the installed binaries.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec

from tests.support.servers import MariaDB, Postgres

SERVERS = {"postgres": (Postgres, ["psycopg", "psycopg2"]), "mysql": (MariaDB, ["MySQLdb"])}


def url_of(name, stack):
    if name == "sqlite":
        return "sqlite:"
    server, drivers = SERVERS[name]
    if not any(map(find_spec, drivers)):
        return None
    if given := os.environ.get(f"{name.upper()}_URL"):
        return given
    return stack.enter_context(server()).url if server.installed() else None


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, for_pytest = arguments[:split], arguments[split + 1 :]
    named, slow = [each for each in ours if each != "--slow"], "--slow" in ours
    names, spread = named or ["sqlite", *SERVERS], not named
    if unknown := set(names) - {"sqlite", *SERVERS}:
        return f"Unknown database {unknown.pop()!r}.\n{__doc__}"
    with ExitStack() as stack:
        urls = {name: url_of(name, stack) for name in names}
        missing = [name for name, url in urls.items() if url is None]
        present = [name for name, url in urls.items() if url]
        spread_over = " ".join(present).replace("postgres", "postgresql") if spread else ""
        choice = {"TEST_SPREAD_OVER": spread_over, "TEST_SLOW": "1" if slow else ""}
        runs = {}
        # Side by side, since much of the time goes into waiting for leases to run out.
        for name in present:
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *for_pytest]
            env = {**os.environ, "TEST_DATABASE_URL": urls[name], **choice}
            process = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
            stack.callback(process.terminate)
            runs[name] = process, output
        print(f"Testing on {', '.join(runs)}{', as tests/everyday.py says' * spread}", flush=True)
        for name, (process, output) in runs.items():
            process.wait()
            output.seek(0)
            print(f"\n== {name} ==\n{output.read()}", end="", flush=True)
    if spread:
        left = "the other databases" if slow else "the slow tests and the other databases"
        print(f'\nLeft to CI: {left}. For all: make test ARGS="sqlite postgres mysql"')
    for name in missing:
        print(f"Left out: {name}, whose server or driver is not installed.")
    # pytest exits with 5 when a selection has no test for that database.
    statuses = [process.returncode for process, _ in runs.values()]
    failed = 0 not in statuses or set(statuses) - {0, 5}
    return int(bool(failed or (missing and os.environ.get("CI"))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
