import os
from datetime import UTC, datetime
from zlib import crc32

import pytest
from django.db import connection
from django.db.models.signals import post_migrate

from django_zmsched.declare import registry
from django_zmsched.testing import FakeClock
from tests.support.replicas import Fleet, database_of

_SHARES = {"sqlite": 0, "postgresql": 1, "mysql": 2}


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*vendors): run on these databases alone")
    config.addinivalue_line("markers", "once: needs no particular database, so run with SQLite")


def _vendors_of(item):
    if only := [mark.args for mark in item.iter_markers("only")]:
        return [vendor for vendor in only[0] if all(vendor in each for each in only)]
    uses_database = {"db", "transactional_db"} & set(item.fixturenames)
    uses_database = uses_database or item.get_closest_marker("django_db") or item.cls
    anywhere = item.get_closest_marker("once") or not uses_database
    return ["sqlite"] if anywhere else ["sqlite", "postgresql", "mysql"]


def pytest_collection_modifyitems(config, items):
    """Deselected and not skipped, so that a skip always means that something is not installed."""

    spread_over = os.environ.get("TEST_SPREAD_OVER", "").split()

    def belongs(item):
        vendors = _vendors_of(item)
        if here := [each for each in vendors if each in spread_over]:
            # One of them, and always the same. SQLite has its share in the tests that run `once`,
            # and PostgreSQL much of its own in those that run nowhere else.
            here = [each for each in here for _ in range(_SHARES[each])] or here
            vendors = [here[crc32(item.nodeid.partition("[")[0].encode()) % len(here)]]
        return connection.vendor in vendors

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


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
