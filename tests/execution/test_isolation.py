"""How a job comes to be isolated, and isolated jobs under a program other than runscheduler."""

import os
from datetime import timedelta

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_zmsched import Worker, job
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.runners.isolated import platforms
from django_zmsched.execution.runners.isolated.runner import _InChild
from django_zmsched.testing import drain
from tests.app import isolated
from tests.support.scenes import fresh


def test_the_jobs_word_comes_before_its_queues_and_that_before_the_default(settings):
    settings.ZMSCHED = {
        "JOB_DEFAULTS": {"isolated": True},
        "QUEUES": {"light": {"isolated": False}},
    }
    specs = [
        spec_of(job(**own)(lambda: None)) for own in ({}, {"isolated": True}, {"isolated": False})
    ]
    found = [[spec.is_isolated(queue) for queue in ("default", "light")] for spec in specs]
    assert found == [[True, False], [True, True], [False, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kill_after": 5}, "kill_after needs isolated=True"),
        ({"max_memory": 5}, "max_memory needs isolated=True"),
        ({"isolated": True, "max_memory": 512 * 2**20}, "a whole number of megabytes"),
        ({"isolated": True, "max_memory": "512M"}, "a whole number of megabytes"),
        ({"isolated": "yes"}, "isolated must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        Worker([job(name="bad", **options)(lambda: None)])


@pytest.mark.parametrize(
    ("lacking", "said"),
    [("has_process_groups", "run in threads"), ("lists_descendants", "max_memory")],
)
def test_check_says_what_the_platform_lacks(settings, monkeypatch, lacking, said):
    def warnings():
        return [each.msg for each in checks.run_checks() if each.id == "zmsched.W010"]

    settings.ZMSCHED = {"MODULES": ["tasks", "isolated"]}
    assert warnings() == []
    monkeypatch.setattr(platforms, lacking, lambda: False)
    assert said in warnings()[0]


def test_a_job_that_no_child_could_import_is_refused(transactional_db):
    with pytest.raises(ImproperlyConfigured, match="top level of a module"):
        Worker([job(name="local", isolated=True)(lambda: None)]).run_once()


def test_a_workers_child_has_its_database_settings_clock_and_observer(
    transactional_db, clock, settings
):
    settings.MARKER, errors = "overridden", []
    sent = isolated.reads_setting.enqueue("MARKER"), isolated.raises.enqueue()
    worker = Worker([isolated], concurrency=1, on_error=lambda *each: errors.append(each[2]))
    assert worker.run_once() == 2
    assert sent[0].wait(0).result == ["overridden", clock.now() + timedelta(seconds=5)]
    assert [(type(each), each.args) for each in errors] == [(KeyError, ("missing",))]


def test_drain_runs_it_in_the_tests_own_process(db):
    sent = isolated.where.enqueue()
    assert drain() == 1 and sent.wait(0).result == os.getpid()


def test_an_error_of_ours_while_a_child_runs_is_not_taken_for_its_success(
    transactional_db, monkeypatch
):
    monkeypatch.setattr(_InChild, "_await_end", lambda self: 1 / 0)
    sent = isolated.raises.enqueue()
    Worker([isolated], concurrency=1).run_once()
    assert (fresh(sent).state, sent.error_type) == ("dead", "ZeroDivisionError")
