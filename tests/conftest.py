import os
from collections import Counter
from datetime import UTC, datetime

import pytest
from django.db import connection
from django.db.models.signals import post_migrate

from django_zmsched.declare import registry
from django_zmsched.store.bookmarks import horizon
from django_zmsched.testing import FakeClock
from tests import everyday
from tests.support.bookmarks import by_bookmarks
from tests.support.replicas import Fleet, database_of

_LEFT = pytest.StashKey[Counter]()


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*vendors): run on these databases alone")
    config.addinivalue_line("markers", "once: needs no particular database, so run with SQLite")
    config.addinivalue_line("markers", "slow: left out of the everyday run")
    config.stash[_LEFT] = Counter()


def _vendors_of(item):
    if only := [mark.args for mark in item.iter_markers("only")]:
        return [vendor for vendor in only[0] if all(vendor in each for each in only)]
    uses_database = {"db", "transactional_db"} & set(item.fixturenames)
    uses_database = uses_database or item.get_closest_marker("django_db") or item.cls
    anywhere = item.get_closest_marker("once") or not uses_database
    return ["sqlite"] if anywhere else ["sqlite", "postgresql", "mysql"]


def _why_left(item):
    """Say why a run that is spread over the databases does not have this test here."""
    if not (installed := os.environ.get("TEST_SPREAD_OVER", "").split()):
        return None
    slow = bool(item.get_closest_marker("slow"))
    if slow and not os.environ.get("TEST_SLOW"):
        return "marked slow"
    possible = [each for each in _vendors_of(item) if each in installed]
    places = everyday.databases_for(item.nodeid.partition("::")[0], possible, slow=slow)
    return None if connection.vendor in places else "run on another database"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deselected and not skipped, so that a skip always means that something is not installed."""
    left = {item: _why_left(item) for item in items if connection.vendor in _vendors_of(item)}
    config.stash[_LEFT].update(filter(None, left.values()))
    kept = {item for item, why in left.items() if not why}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    if counts := [f"{count} {why}" for why, count in sorted(config.stash[_LEFT].items())]:
        terminalreporter.write_line(f"Left to CI on this database: {', '.join(counts)}.")


@pytest.fixture(scope="session")
def require():
    """Skip for want of a program, except in CI, where it must be there."""

    def check(installed, what):
        if not installed:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")

    return check


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup):
    """Tests that need permissions run before the first flush, so no flush has to make them anew."""
    post_migrate.disconnect(dispatch_uid="django.contrib.auth.management.create_permissions")


@pytest.fixture(autouse=True)
def _no_strays():
    yield
    registry.outsiders.clear()


@pytest.fixture
def clock():
    with FakeClock(datetime(2026, 1, 14, 10, 0, tzinfo=UTC)) as fake:
        yield fake


@pytest.fixture(autouse=True)
def _no_old_snapshot():
    """One test's old snapshot must not put the next test's workers on bookmarks."""
    yield
    horizon.distrust()


@pytest.fixture
def bookmarks(monkeypatch):
    """Every thread scans by bookmarks, as a loop does under an old snapshot."""
    with by_bookmarks(monkeypatch):
        yield
        monkeypatch.undo()  # The test may have patched the same names again.


@pytest.fixture
def fleet(transactional_db, tmp_path):
    processes = Fleet(tmp_path, database_of(connection))
    yield processes
    processes.close()


@pytest.fixture
def running(transactional_db):
    """Shuts down the schedulers and workers that it is given, when the test ends."""
    services = []

    def adopt(service):
        services.append(service)
        return service

    yield adopt
    for service in services:
        service.shutdown(0)
