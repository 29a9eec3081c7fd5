"""Each of Celery's settings, task options and signals is honoured, meaningless here, or named."""

import inspect
import os

import pytest
from celery import Task, bootsteps, signals
from celery.app.defaults import DEFAULTS

from django_zmsched.contrib.celery import discovery, pools, settings
from django_zmsched.declare import registry
from django_zmsched.management import startup
from tests.adoption.test_tasks import warnings

NAMED = [*settings.NAMED, *settings.NAMED_BY_TASK]

HONOURED_OPTIONS = str.split("""
    name typing abstract backend trail throws serializer resultrepr_maxsize max_retries
    default_retry_delay rate_limit priority expires time_limit soft_time_limit ignore_result
    store_errors_even_if_ignored track_started acks_late reject_on_worker_lost store_eager_result
""")
MEANINGLESS_OPTIONS = ["send_events"]


def another_value(default):
    return not default if isinstance(default, bool) else 1 if isinstance(default, int) else "other"


def test_every_setting_has_one_class():
    classes = settings.HONOURED, settings.MEANINGLESS, NAMED
    found = {name: sum(bool(settings.matches(name, each)) for each in classes) for name in DEFAULTS}
    assert len(found) > 150 and {name: n for name, n in found.items() if n != 1} == {}


def test_every_task_option_has_one_class():
    options = [
        name
        for name, value in vars(Task).items()
        if not name.startswith("_") and not callable(value) and not inspect.isdatadescriptor(value)
    ]
    options = {*options, *dict(Task.from_config)} - {"app", "request_stack", "from_config"}
    options = {name for name in options if not isinstance(vars(Task).get(name), classmethod)}
    classed = HONOURED_OPTIONS + MEANINGLESS_OPTIONS + settings.NAMED_OPTIONS
    assert len(options) > 20 and {name for name in options if classed.count(name) != 1} == set()


@pytest.mark.parametrize("name", [each for each in DEFAULTS if settings.matches(each, NAMED)])
def test_check_names_a_setting_once_it_is_changed(app, task, name):
    assert warnings() == ""
    app.conf[name] = False if name.startswith("task_acks") else another_value(DEFAULTS[name])
    task(acks_late=True)(lambda: None)
    assert name.removeprefix("task_") in warnings()


@pytest.mark.parametrize("name", [each for each in settings.NAMED_OPTIONS if hasattr(Task, each)])
def test_check_names_an_option_once_it_is_changed(task, name):
    value = "shop:Other" if name.istitle() else name.startswith("retry")
    task(acks_late=True, **{name: value})(lambda: None)
    assert name in warnings()


def test_check_names_a_setting_of_a_later_celery(app, monkeypatch):
    monkeypatch.setitem(DEFAULTS, "worker_of_tomorrow", 1)
    assert warnings() == ""
    app.conf.worker_of_tomorrow = 2
    assert "worker_of_tomorrow is not honoured" in warnings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("worker_pool", "shop.pools:Own"),
        ("worker_concurrency", "auto"),
        ("worker_max_tasks_per_child", -1),
        ("result_expires", 60),
        ("result_backend", "rpc://"),
    ],
)
def test_check_names_a_value_that_cannot_be_honoured(app, name, value):
    app.conf[name] = value
    assert name in warnings()


def test_check_passes_the_schedulers_whose_entries_we_know(app):
    app.conf.beat_scheduler = "celery.beat:PersistentScheduler"
    assert warnings() == ""
    app.conf.beat_scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    assert warnings() == ""


@pytest.mark.parametrize("name", discovery.NEVER_SENT)
def test_check_names_a_signal_that_is_never_sent(app, hear, name):
    hear(getattr(signals, name), lambda **said: None)
    assert name in warnings()


def test_check_names_the_bootsteps_that_need_a_real_worker(app):
    class Plain(bootsteps.Step):
        requires = ["celery.worker.components:Timer"]

    class Pooled(bootsteps.Step):
        requires = ["celery.worker.components:Pool"]

    class Later(bootsteps.Step):
        requires = [Pooled]

    app.steps["worker"] |= {Plain, Later}
    app.steps["consumer"].add(bootsteps.ConsumerStep)
    assert "Later" in warnings() and "ConsumerStep" in warnings() and "Plain" not in warnings()


@pytest.mark.parametrize(
    ("given", "size", "isolated"),
    [
        ({}, os.cpu_count(), True),
        ({"worker_concurrency": " 3 "}, 3, True),
        ({"worker_concurrency": 0, "worker_pool": "processes"}, os.cpu_count(), True),
        ({"worker_concurrency": 9, "worker_pool": "solo"}, 1, True),
        ({"worker_concurrency": 9, "worker_pool": " Threads"}, 9, False),
        ({"worker_concurrency": 9, "worker_pool": "celery.concurrency.gevent:TaskPool"}, 9, False),
    ],
)
def test_the_pool_follows_the_settings(app, add, given, size, isolated):
    app.conf.update(given)
    spec = registry.load(None).jobs["add"]
    assert (spec.handler.adapter.pool, spec.isolated) == (pools.of_app(app), isolated)
    assert spec.handler.adapter.pool.size == size


def test_the_banner_says_how_it_differs_from_a_bare_worker(app, add):
    def banner(queues=None, concurrency=None):
        return "\n".join(startup.job_lines(registry.load(None), queues, concurrency))

    app.conf.update(worker_concurrency=3, task_queues={"celery": {}, "mail": {}})
    assert "8 jobs and 3 Celery tasks at a time" in banner()
    assert "serves every queue" in banner() and "--queues default,mail" in banner()
    assert "; 5 jobs at a time" in banner(["mail"], 5) and "every queue" not in banner(["mail"])
