"""Where each test runs when no database is named, as in a plain `make test`.

Tests marked `slow` are left out. A test that cannot run in its place, because of an `only` or
`once` marker or a server that is not installed, runs on the first database of `ALL` where it can.
"""

from pathlib import PurePosixPath

SQLITE, POSTGRES, MYSQL = ALL = "sqlite", "postgresql", "mysql"

#: The nearest file or folder decides. The three run side by side, so keep their times alike.
PLACES = {
    "tests": [SQLITE],
    # SQLite runs the portable engine, and PostgreSQL its own.
    "tests/model": [SQLITE, POSTGRES],
    "tests/runtime": [POSTGRES],
    "tests/store": [POSTGRES],
    "tests/store/test_engines.py": ALL,
    "tests/system/test_crashes.py": [POSTGRES],
    "tests/workflows": [POSTGRES],
    # MariaDB has its own schema changes, character sets, plans and locks.
    "tests/models": ALL,
    "tests/store/test_costs.py": ALL,
    "tests/store/test_damage.py": [POSTGRES, MYSQL],
    "tests/store/test_keys.py": ALL,
    "tests/test_payloads.py": [SQLITE, MYSQL],
    "tests/workflows/test_contention.py": [POSTGRES, MYSQL],
    # Each database has cases of its own here.
    "tests/execution/test_resources.py": ALL,
    # Only on MariaDB do real processes contend for rows through the portable engine.
    "tests/system": [MYSQL],
}
#: For the slow tests under `--slow`. The other two have many that can run nowhere else.
SLOW_PLACE = [MYSQL]


def databases_for(path, possible, *, slow=False):
    """Return where a test of this file runs, among the databases that are `possible` for it."""
    file = PurePosixPath(path)
    places = next(filter(None, (PLACES.get(str(each)) for each in (file, *file.parents))), [])
    chosen = [each for each in (SLOW_PLACE if slow else places) if each in possible]
    return chosen or [each for each in ALL if each in possible][:1]
