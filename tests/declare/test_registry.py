"""Declaring, discovering, and the errors of both."""

import abc
import asyncio
import functools
import sys
from datetime import timedelta
from types import ModuleType

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.utils.functional import SimpleLazyObject

from django_zmsched import (
    DatabaseLeaseStore,
    Exponential,
    Fixed,
    InvalidOption,
    Limit,
    Scheduler,
    Worker,
    cron,
    interval,
    job,
)
from django_zmsched.declare import limits, registry
from django_zmsched.declare.registry import Registry
from django_zmsched.management.startup import warning_lines

R = {"runs": "once-per-replica"}
C = {"runs": "once-per-cluster"}


def module(**members):
    made = ModuleType("shop.tasks")
    vars(made).update(members)
    return made


def names(*tasks):
    registry = Registry(tasks)
    assert registry.problems == []
    return sorted(name.rpartition("<locals>.")[2] for name in registry.schedules)


def test_functions_methods_and_classes_with_run_stack_and_stay_callable():
    @cron("@daily", name="a", **R)
    @interval(5, name="b", **R)
    def function():
        return 1

    class Tasks:
        @cron("@daily", **R)
        async def method(self):
            return 2

        @cron("@daily", **R)
        @staticmethod
        def static(): ...

    @cron("@daily", **R)
    class Whole:
        def run(self, ctx): ...

    @cron("@daily", **C)
    @job
    def durable(number=3):
        return number

    found = names(module(function=function, again=function, T=Tasks, W=Whole, durable=durable))
    assert found == ["Tasks.method", "Tasks.static", "Whole", "a", "b", "durable"]
    assert (function(), asyncio.run(Tasks().method()), durable(), durable(4)) == (1, 2, 3, 4)


def test_the_default_name_is_the_dotted_path():
    assert job(names).name == "tests.declare.test_registry.names"


def test_a_subclass_inherits_and_a_redeclared_method_replaces():
    class _Base:
        @cron("@daily", **R)
        def kept(self): ...

        @cron("@daily", **R)
        def replaced(self): ...

    class Abstract(_Base, abc.ABC):
        @abc.abstractmethod
        def needed(self): ...

    class Child(Abstract):
        def needed(self): ...
        def kept(self): ...

        @interval(5, name="new", **R)
        def replaced(self): ...

    assert names(module(_Base=_Base, Abstract=Abstract, Child=Child)) == ["Child.kept", "new"]


def test_each_registry_makes_one_instance_of_its_own(clock):
    class Tasks:
        made = []

        def __init__(self):
            self.calls = 0
            self.made.append(self)

        @interval(1, name="a", **R)
        @interval(1, name="b", **R)
        def count(self):
            self.calls += 1

    first, _second = Scheduler([Tasks]), Scheduler([Tasks])
    clock.advance(1)
    first.tick()
    assert [each.calls for each in Tasks.made] == [2, 0]


def test_discovery_wakes_no_lazy_object_and_sees_through_wrappers():
    wrapped = functools.cache(cron("@daily", name="cached", **R)(lambda: None))
    assert names(module(lazy=SimpleLazyObject(lambda: 1 / 0), wrapped=wrapped)) == ["cached"]


@pytest.fixture
def app(tmp_path, settings, monkeypatch):
    """Installs an app `shop` with the given files, and returns the messages of `check`."""

    def install(**files):
        for name, source in {"__init__": "", **files}.items():
            path = tmp_path / "shop" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source and f"from django_zmsched import *\n{source}")
        monkeypatch.syspath_prepend(tmp_path)
        settings.INSTALLED_APPS = ["django_zmsched", "shop"]
        return [(each.id, each.msg) for each in checks.run_checks(tags=["zmsched"])]

    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_a_tasks_package_is_read_with_its_submodules_and_errors_come_together(app):
    found = app(
        **{
            "tasks/__init__": "@cron('61 * * * *', time_zone='Mars/Base')\ndef one(): ...",
            "tasks/deep/__init__": "",
            "tasks/deep/more": "@job(attempts=0)\ndef two(): ...",
        }
    )
    assert [(id, text.split(":")[0]) for id, text in found] == [
        *[("zmsched.E001", "shop.tasks.one")] * 3,
        ("zmsched.E001", "shop.tasks.deep.more.two"),
    ]


def test_modules_can_be_named(app, settings):
    settings.ZMSCHED = {"MODULES": ["jobs"]}
    assert len(app(jobs="@cron('@daily')\ndef one(): ...", tasks="1 / 0")) == 1


def test_a_module_that_cannot_be_imported_is_named_and_can_be_left_out(app, settings):
    found = app(tasks="import celery_is_gone", jobs="@job(name='own')\ndef own(): ...")
    [(id, text), (undiscovered, _)] = found
    assert undiscovered == "zmsched.W007"
    assert id == "zmsched.E001" and "shop.tasks cannot be imported: No module named" in text
    settings.ZMSCHED = {"MODULES": ["shop.jobs"]}
    assert app() == [] and list(registry.project().jobs) == ["own"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"MODULES": ["tasks.py"]}, "zmsched.E001"),
        ({"MODULES": ["taks"]}, "zmsched.W005"),
        ({"RETENTION": {"dead": 90, "finished": 0}}, "zmsched.W006"),
    ],
)
def test_a_setting_that_is_hardly_what_was_meant(app, settings, given, expected):
    settings.ZMSCHED = given
    assert [id for id, _ in app()] == [expected]


def test_a_decorator_over_a_job_is_an_error_unless_the_job_is_found_too():
    send = job(name="send")(lambda: None)
    hidden = cron("@daily", name="daily", **C)(transaction.atomic(send))
    [problem] = Registry([module(send=hidden)]).problems
    assert problem == "send: a decorator over @job hides the job; put it below @job"
    assert Registry([module(daily=hidden, send=send)]).problems == []


def test_a_class_may_refer_to_a_job_but_not_declare_one():
    class Notifier:
        task = job(plain)

        @job
        def method(self): ...

    [problem] = Registry([Notifier]).problems
    assert problem.endswith("Notifier.method: @job goes on a function, not a method")


class AsyncHook:
    async def on_enqueue(self, prepared): ...


class BareGenerator:
    def around(self, ctx):
        yield


def test_hooks_that_could_never_run_are_refused():
    with pytest.raises(InvalidOption, match="on_error must be a function, and not async def"):
        Worker([], on_error=coroutine)
    with pytest.raises(ImproperlyConfigured, match=r"an instance: DatabaseLeaseStore\(\)"):
        Scheduler([], leases=DatabaseLeaseStore)


@pytest.mark.parametrize(
    ("declared", "zone", "expected"),
    [
        ("'0 0 1 * MON', time_zone='UTC'", "UTC", ["zmsched.W001"]),
        ("'0 0 */2 * MON', time_zone='UTC'", "UTC", ["zmsched.W001"]),
        ("'0 9 * * *'", "Asia/Tokyo", ["zmsched.W002"]),
        ("'0 9 * * *', time_zone='UTC'", "Asia/Tokyo", []),
        ("'*/5 * * * *'", "Asia/Tokyo", []),
        ("'0 9 * * MON'", "UTC", []),
    ],
)
def test_warnings(app, settings, declared, zone, expected):
    settings.TIME_ZONE = zone
    found = app(tasks=f"@cron({declared}, runs='once-per-cluster')\ndef one(): ...")
    assert [id for id, _ in found] == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"LEAS": 5}, "unknown setting 'LEAS'; did you mean 'LEASE'?"),
        ({"lease": 5}, "did you mean 'LEASE'?"),
        ({"LEASE": "60"}, "LEASE must be a timedelta or a number of seconds"),
        ({"QUEUES": {"a": {"concurency": 1}}}, "QUEUES['a']: unknown key 'concurency'"),
        ({"QUEUES": {"a": {"transport": "no.Such"}}}, "'no.Such' cannot be used"),
        ({"RETENTION": {"dead": -1}}, "dead must be a duration"),
        ({"JOB_DEFAULTS": {"atempts": 1}}, "did you mean 'attempts'?"),
        ({"MIDDLEWARE": "a.B"}, "MIDDLEWARE must be a list"),
        ({"MIDDLEWARE": ["builtins.object"]}, "neither on_enqueue() nor around()"),
        ({"MIDDLEWARE": [f"{__name__}.AsyncHook"]}, "on_enqueue() must not be async def"),
        ({"MIDDLEWARE": [f"{__name__}.BareGenerator"]}, "needs @contextmanager"),
        ({"LEASE_STORE": "builtins.object"}, "has no acquire() method"),
        ({"LISTEN": "direct"}, "LISTEN: unknown database 'direct'"),
        ({"LISTEN": 0}, "LISTEN must be True, False or the alias"),
        ([], "ZMSCHED must be a dict"),
    ],
)
def test_bad_settings(app, settings, given, said):
    settings.ZMSCHED = given
    [(id, text)] = app()
    assert id == "zmsched.E002" and said in text


def test_without_use_tz_check_says_why_and_nothing_starts(app, settings):
    settings.USE_TZ = False
    [(_, text)] = app()
    assert "USE_TZ must be True" in text
    with pytest.raises(ImproperlyConfigured, match="USE_TZ"):
        Worker([])


async def coroutine(): ...
def plain(): ...
def needs(number): ...
def generator():
    yield


def positional(number, /): ...
def late_context(number, ctx): ...


class NeedsArguments:
    def __init__(self, needed): ...

    @cron("@daily", name="t", **R)
    def method(self): ...


def fresh(function):
    """A copy, since decorators record on the function itself."""
    return type(function)(function.__code__, function.__globals__)


@pytest.mark.parametrize(
    ("decorators", "target", "said"),
    [
        ([cron("@daily")], plain, "runs is missing"),
        ([cron("@daily", runs="twice")], plain, "runs must be 'once-per-cluster' or"),
        ([cron("@daily", name=" ", **R)], plain, "name cannot be empty"),
        ([cron("@daily", **R), interval(5, **R)], plain, "2 schedules have this name"),
        ([cron("@daily", timeout=0, **R)], plain, "timeout must be a positive duration"),
        ([cron("@daily", timezone="UTC", **R)], plain, "did you mean 'time_zone'"),
        ([cron("@daily", catch_up="some", **R)], plain, "catch_up must be"),
        ([interval(-1, **R)], plain, "the interval must be a positive duration"),
        ([interval(float("nan"), **R)], plain, "the interval must be"),
        ([interval(5, time_zone="UTC", **R)], plain, "time_zone does not apply to an interval"),
        ([interval(timedelta(milliseconds=2**31), **R)], plain, "use @cron"),
        ([cron("@daily", atomic=True, **R)], coroutine, "atomic=True cannot go on async def"),
        ([cron("@daily", **R)], needs, "a schedule passes no number"),
        ([cron("@daily", **R)], generator, "a generator cannot be a handler"),
        ([cron("@daily", payload={"a": 1}, **C)], plain, "put it over @job"),
        ([job, cron("@daily", **R)], plain, "runs must be 'once-per-cluster'"),
        ([job, cron("@daily", timeout=5, **C)], plain, "timeout goes on the @job"),
        ([job, cron("@daily", **C)], needs, "missing argument 'number'"),
        ([job(atomic=True)], coroutine, "atomic=True cannot go on async def"),
        ([job], positional, "positional-only"),
        ([job], late_context, "ctx must be the first parameter"),
        ([job(backoff=30)], plain, "backoff must be"),
        ([job(backoff=Fixed())], plain, "at least one delay"),
        ([job(backoff=Exponential(base=-1))], plain, "base must be a positive duration"),
        ([job(retry_on="ValueError")], plain, "retry_on must be an exception class"),
        ([job(on_failure=job(needs))], plain, "on_failure is enqueued with job_id= alone"),
        ([job(limit=Limit("l", rate="100"))], plain, "rate must be like '100/m'"),
        ([job(limit=Limit("l", rate="0/s"))], plain, "rate must be like"),
        ([job(limit=Limit("l"))], plain, "give it running, rate or ordered"),
        ([job(limit=Limit("l", key="{numbr}", running=1))], needs, "did you mean 'number'"),
        ([job(limit=Limit("l", key="number", running=1))], needs, "names no argument"),
        ([job(limit=Limit("l", key="{", running=1))], needs, "not a format string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_of_declaration_names_the_task_and_stops_the_start(decorators, target, said):
    task = functools.reduce(lambda task, decorate: decorate(task), decorators, fresh(target))
    with pytest.raises(ImproperlyConfigured) as refusal:
        Scheduler([task])
    [line] = str(refusal.value).splitlines()
    assert line.startswith(f"tests.declare.test_registry.{target.__name__}: ") and said in line


def test_errors_that_span_tasks():
    class Misplaced:
        @job
        def method(self): ...

    problems = Registry(
        [
            job(name="a", limit=Limit("crm", running=1))(plain),
            job(name="b", aliases=["a"], limit=Limit("crm", running=2))(plain),
            NeedsArguments,
            Misplaced,
            cron("@daily", **R)(type("NoRun", (), {})),
            needs,
        ]
    ).problems
    expected = [
        "two different limits are named 'crm'",
        "made without arguments",
        "goes on a function, not a method",
        "needs a run() method",
        "declares no @job",
        "a: 2 jobs have this name or alias",
    ]
    assert len(problems) == len(expected) and all(map(str.__contains__, problems, expected))


@pytest.mark.parametrize("typed", ["100/m", " 100 / M ", "100/min", "100/minute", "100/60s"])
def test_a_rate_as_people_type_it(typed):
    assert limits.read(Limit("l", rate=typed), "limit").rate == (100, 60)


DAILY = "cron('@daily', runs='once-per-cluster', name={})"
HIDING = "def hide(f):\n    return lambda: f()\n"


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (f"for m in ('eu', 'us'):\n    @{DAILY.format('m')}\n    def sync(): ...", "schedule eu"),
        ("for m in ('eu', 'us'):\n    @job(name=m)\n    def sync(): ...", "job eu"),
        (f"@{DAILY.format(repr('a'))}\ndef f(): ...\ndef f(): ...", "schedule a"),
        (f"def make(m):\n    return {DAILY.format('m')}(lambda: None)\nmake('a')", "schedule a"),
        (f"{HIDING}@hide\n@{DAILY.format(repr('a'))}\ndef f(): ...", "schedule a"),
        (f"{HIDING}@hide\n@job(name='a')\ndef f(): ...", "job a"),
        (f"class _Base:\n    @{DAILY.format(repr('a'))}\n    def f(self): ...", "schedule a"),
    ],
    ids=["loop", "loop of jobs", "reused name", "factory", "no wraps", "hidden job", "unused base"],
)
def test_a_declaration_that_no_name_refers_to_is_named(app, source, lost):
    [(id, text)] = app(tasks=source)
    assert id == "zmsched.W007" and text.startswith(f"The {lost} ") and "no name in that" in text


def test_a_list_of_jobs_over_another_modules_function_is_blamed_on_the_list(app):
    source = "from .services import sync\nJOBS = [job(sync, name='eu')]"
    [(id, text)] = app(tasks=source, services="def sync(): ...")
    assert id == "zmsched.W007" and "eu in shop.tasks will never run, because no name" in text


def test_the_advice_for_a_loop_works_and_a_replaced_schedule_is_no_mistake(app):
    source = f"""
for m in ('eu', 'us'):
    @{DAILY.format("m")}
    def sync(): ...
    globals()[m] = sync

class _Base:
    @{DAILY.format(repr("old"))}
    def f(self): ...

class Child(_Base):
    @{DAILY.format(repr("new"))}
    def f(self): ...
"""
    assert app(tasks=source) == [] and set(registry.project().schedules) == {"eu", "us", "new"}


READY = """
from django.apps import AppConfig
class Shop(AppConfig):
    name = "shop"
    def ready(self):
        from . import services
"""


@pytest.mark.parametrize("imported", [True, False], ids=["by ready()", "by nothing"])
def test_a_module_that_discovery_does_not_reach_is_named(app, settings, imported):
    source = f"@{DAILY.format(repr('a'))}\ndef f(): ..."
    [(id, text)] = app(services=source, test_services=source, apps=READY if imported else "")
    assert id == "zmsched.W007" and "in shop.services will never run" in text
    assert "Warning: " + text + " Add 'shop.services'" in next(warning_lines(registry.discover()))
    settings.ZMSCHED = {"MODULES": ["tasks", "shop.services"]}
    assert checks.run_checks(tags=["zmsched"]) == []


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("*/45 * * * *", "*/45 in the minute field means only 0, 45, because a step starts again"),
        ("0 */7 * * *", "hour field means only 0, 7, 14, 21,"),
        ("0 9-17/12 * * *", "means only 9,"),
    ],
)
def test_a_step_that_does_not_do_what_it_says(app, expression, said):
    declared = f"@cron({expression!r}, runs='once-per-cluster', time_zone='UTC')\ndef one(): ..."
    [(id, text)] = app(tasks=declared)
    assert id == "zmsched.W008" and said in text
    assert said in next(warning_lines(registry.discover()))
