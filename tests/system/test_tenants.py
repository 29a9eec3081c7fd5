"""With the real django-tenants, on its default settings."""

import pytest

from django_zmsched import enqueue
from django_zmsched.models import Job
from tests.support.rows import sql

pytestmark = pytest.mark.only("postgresql")
SHARED = ["django_tenants", "django.contrib.contenttypes", "django_zmsched", "tests.tenants"]
OURS = {"MIDDLEWARE": ["django_zmsched.contrib.tenants.TenantMiddleware"]}
LOOKS = ["looks", "looks.async", "looks.atomic"]


@pytest.fixture
def project(fleet):
    sql("CREATE SCHEMA a; CREATE SCHEMA b")
    yield {
        "database": {**fleet.database, "ENGINE": "django_tenants.postgresql_backend"},
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "INSTALLED_APPS": SHARED,
        "SHARED_APPS": SHARED,
        "TENANT_APPS": ["django.contrib.contenttypes"],
        "TENANT_MODEL": "tenants.Customer",
        "TENANT_DOMAIN_MODEL": "tenants.Domain",
        "ROOT_URLCONF": None,
    }
    fleet.kill(), sql("DROP SCHEMA a, b")


def results(names):
    return [each.wait(30).result for each in [enqueue(name) for name in names]]


def test_a_schema_that_one_job_sets_is_gone_for_the_next(fleet, project):
    fleet.start("--concurrency=1", **project)
    for first in ("switches", "switches.async"):
        for look in LOOKS:
            assert results([first, look])[1] == "public"
    assert len(set(results(["backend", "switches", "backend"])[::2])) == 1


def test_a_middlewares_schema_holds_for_every_kind_of_handler(fleet, project):
    fleet.start(zmsched={"MIDDLEWARE": ["tests.tenants.tasks.InB"]}, **project)
    assert results(LOOKS) == ["b"] * 3


@pytest.mark.parametrize("runner", ["replica", "drain"])
def test_a_job_runs_in_the_schema_that_enqueued_it(fleet, project, runner):
    code = f"""
from django_tenants.utils import schema_context
from django_zmsched import enqueue, testing
for schema in ("a", "b", "public"):
    with schema_context(schema):
        for name in {LOOKS}:
            enqueue(name)
{"testing.drain()" * (runner == "drain")}
"""
    assert fleet.manage("shell", "-c", code, zmsched=OURS, **project).wait() == 0
    if runner == "replica":
        fleet.start("--concurrency=2", zmsched=OURS, **project)
    found = [each.wait(30).result for each in Job.objects.order_by("pk")]
    assert found == ["a"] * 3 + ["b"] * 3 + ["public"] * 3


def test_check_warns_of_a_job_table_for_each_tenant(fleet, project):
    check = fleet.manage("check", "--tag=zmsched", **{**project, "TENANT_APPS": ["django_zmsched"]})
    assert check.wait() == 0 and "zmsched.W009" in check.output
