"""Runs the Python of each page, from top to bottom."""

import re
import textwrap
import unittest
from pathlib import Path
from types import ModuleType, SimpleNamespace

import django
import pytest
from django.contrib.admin import AdminSite
from django.core import checks
from django.db import connection

from django_zmsched import DatabaseLeaseStore, Scheduler, Worker
from django_zmsched.contrib.celery.adoption import adoptions
from django_zmsched.declare.registry import Registry
from django_zmsched.testing import drain
from tests.app.tasks import record

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^\.\. code-block:: python\n\n((?:   .*\n|\n)+)", re.MULTILINE)
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]
    if (blocks := BLOCK.findall(path.read_text(encoding="utf-8")))
}
#: What examples take from the reader's own project.
SURROUNDINGS = {"upload": SimpleNamespace(pk=7), "parse": record, "MyAdminSite": AdminSite}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, transactional_db, settings, clock, monkeypatch, request):
    for setter in ("_set_current_app", "set_default_app"):  # Other tests have a Celery app too.
        monkeypatch.setattr(f"celery.app.base.{setter}", lambda app: None)
    request.addfinalizer(adoptions.clear)
    vars(module := ModuleType("example")).update(SURROUNDINGS)
    for block in PAGES[page]:
        source = textwrap.dedent(block)
        if django.VERSION < (6, 0):
            source = source.replace("from django.tasks", "from django_tasks")
        exec(compile(source, page, "exec"), vars(module))
        for name in {"ZMSCHED", "TASKS"} & vars(module).keys():
            setattr(settings, name, getattr(module, name))
    assert checks.run_checks(tags=["zmsched"]) == []

    cases = unittest.defaultTestLoader.loadTestsFromModule(module)
    outcome = cases.run(unittest.TestResult())
    assert outcome.errors + outcome.failures == []
    connection.close()

    errors, registry = [], Registry([module])
    told = {"on_error": lambda *args: errors.append(args)}
    scheduler = Scheduler(registry, leases=DatabaseLeaseStore(), **told)
    clock.advance(3600)
    scheduler.tick(), scheduler.shutdown()
    drain(**told)
    if page != "isolation.rst":  # No child could import a page.
        Worker(registry, **told).run_once()
    assert errors == []
