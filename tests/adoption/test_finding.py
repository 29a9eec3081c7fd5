"""Tasks are found, and reached, without the set-up that the project's own commands have."""

import pytest
from django.core.checks.registry import registry as checks

from django_zmsched.contrib.celery import discovery
from django_zmsched.declare import registry
from django_zmsched.models import Job
from tests.adoption.test_tasks import warnings


@pytest.fixture
def add_check(app, monkeypatch):
    monkeypatch.setattr(checks, "registered_checks", set(checks.registered_checks))
    discovery.import_what_checks_do.cache_clear()
    yield checks.register
    discovery.import_what_checks_do.cache_clear()


@pytest.mark.parametrize("skipped", ["", "1"])
def test_a_task_that_any_check_imports_is_found(add_check, task, monkeypatch, skipped):
    monkeypatch.setenv("CELERY_SKIP_CHECKS", skipped)
    add_check(lambda **given: task()(lambda: None) and [])
    assert "it" not in registry.project().jobs  # A web process runs no checks.
    assert ("it" in registry.load(None).jobs) == (not skipped)


def test_a_check_that_raises_is_named_and_stops_no_other(add_check, task):
    add_check(lambda **given: {}["no such view"])
    add_check(lambda **given: task()(lambda: None) and [])
    assert "no such view" in warnings() and "it" in registry.load(None).jobs


@pytest.mark.once
@pytest.mark.parametrize("backend", [None, "cache+memory://"])
def test_a_script_can_send_before_django_is_set_up(fleet, backend):
    script = f"""
from celery import Celery
from django_zmsched.contrib.celery import adopt
adopt(app := Celery(broker="memory://", backend={backend!r}))
app.send_task("from a script")
raise SystemExit
"""
    assert fleet.manage(prelude=script).wait() == 0
    assert Job.objects.get().name == "from a script"
