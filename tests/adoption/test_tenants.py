"""With the real django-tenants."""

import pytest

from django_zmsched.models import Job
from tests.support.waiting import until
from tests.system import test_tenants

pytestmark = pytest.mark.only("postgresql")
project = test_tenants.project


def test_a_chain_a_retry_and_the_errback_of_a_time_limit_run_in_their_tenant(fleet, project):
    code = """
from django_tenants.utils import schema_context
from tests.app.adopted import looks, looks_again, sleeps
with schema_context("a"):
    (looks.si() | looks.si() | sleeps.si().set(time_limit=0.2).on_error(looks.si())).delay()
    looks_again.delay()
with schema_context("gone"):
    looks.delay()
"""
    apps = [*project["INSTALLED_APPS"], "tests.app"]
    project |= {"INSTALLED_APPS": apps, "SHARED_APPS": apps}
    project["zmsched"] = {"MODULES": ["adopted"]}
    assert fleet.manage("shell", "-c", code, **project).wait() == 0
    fleet.start(**project)
    done = Job.objects.filter(name="looks", state="done")
    until(lambda: done.count() == 3)
    assert [job.result for job in done] == ["a"] * 3
    assert Job.objects.get(name="looks.again").wait(30).result == "a"
    assert "does not exist" in until(Job.objects.filter(name="looks", state="dead").first).error
