"""With the real django-tenants, on its default settings."""

import pytest

from django_zmsched import enqueue
from django_zmsched.models import Job
from tests.app.celery import RELAYED, start_worker
from tests.support.rows import sql
from tests.support.servers import Redis
from tests.support.waiting import until

pytestmark = pytest.mark.only("postgresql")
SHARED = ["django_tenants", "django.contrib.contenttypes", "django_zmsched", "tests.tenants"]
OURS = {"MIDDLEWARE": ["django_zmsched.contrib.tenants.TenantMiddleware"]}
LOOKS = ["looks", "looks.async", "looks.atomic"]
KINDS = {
    "zmsched": {"MODULES": ["tasks", "kinds"]},
    "TASKS": {"default": {"BACKEND": "django_zmsched.backend.ZmschedBackend"}},
}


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
    fleet.kill(), sql("DROP SCHEMA IF EXISTS a, b")


def results(names):
    return [each.wait(30).result for each in [enqueue(name) for name in names]]


def in_schemas(fleet, schemas, code, **options):
    loop = f"""
from django_tenants.utils import schema_context
for schema in {schemas}:
    with schema_context(schema):
        {code}
"""
    assert fleet.manage("shell", "-c", loop, **options).wait() == 0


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
    assert fleet.manage("shell", "-c", code, **project).wait() == 0
    if runner == "replica":
        fleet.start("--concurrency=2", **project)
    found = [each.wait(30).result for each in Job.objects.order_by("pk")]
    assert found == ["a"] * 3 + ["b"] * 3 + ["public"] * 3


@pytest.mark.slow
def test_every_kind_of_job_runs_in_its_schema_or_not_at_all(fleet, project):
    each_kind = "from tests.tenants import kinds; kinds.enqueue_each()"
    in_schemas(fleet, ["a", "b", "gone"], each_kind, **KINDS, **project)
    assert fleet.start("--burst", **KINDS, **project).wait() == 0
    by_schema = {"a": [], "b": [], "gone": []}
    for job in Job.objects.all():
        by_schema[job.metadata["tenant_schema"]].append(job)
    gone = by_schema.pop("gone")
    for schema, jobs in by_schema.items():
        assert {job.result for job in jobs if job.name != "fails"} == {schema} and len(jobs) == 14
    assert len(gone) == 9 and {job.state for job in gone} == {"dead"}
    assert all("its tenant, 'gone', does not exist" in job.error for job in gone)


@pytest.mark.slow
def test_a_stored_schedule_runs_in_the_public_schema(fleet, project):
    code = "from tests.tenants.tasks import looks; looks.schedule('a', every=0.1)"
    in_schemas(fleet, ["a"], code, **project)
    fleet.start(**project)
    assert until(Job.objects.first).wait(30).result == "public"


@pytest.mark.slow
def test_a_relayed_job_runs_in_its_schema(fleet, project, require):
    require(Redis.installed(), "redis-server")
    code = "from tests.tenants.tasks import looks; looks.using(queue='relayed').enqueue()"
    in_schemas(fleet, ["a", "gone"], code, **project)
    with Redis() as broker:
        project["INSTALLED_APPS"] = project["SHARED_APPS"] = [*SHARED, "tests.app"]
        fleet.start(zmsched=RELAYED, CELERY_BROKER_URL=broker.url, **project)
        start_worker(fleet, broker.url, concurrency=1, **project)
        here, gone = (each.wait(60) for each in Job.objects.order_by("pk"))
    assert (here.result, gone.state) == ("a", "dead")


@pytest.mark.parametrize("listed", [OURS["MIDDLEWARE"][0], "tests.tenants.tasks.Subclass"])
def test_a_middleware_that_is_listed_applies_once_and_in_its_place(fleet, project, listed):
    code = """
from django_zmsched.declare.middleware import guards, hooks
names = [[type(hook.__self__).__name__ for hook in each] for each in (*hooks(), guards())]
print(names)
"""
    zmsched = {"MIDDLEWARE": ["tests.tenants.tasks.InB", listed]}
    shell = fleet.manage("shell", "-c", code, zmsched=zmsched, **project)
    name = listed.rpartition(".")[2]
    assert shell.wait() == 0 and str([[name], ["InB", name], [name]]) in shell.output


def test_check_warns_of_a_job_table_for_each_tenant(fleet, project):
    check = fleet.manage("check", "--tag=zmsched", **{**project, "TENANT_APPS": ["django_zmsched"]})
    assert check.wait() == 0 and "zmsched.W009" in check.output
