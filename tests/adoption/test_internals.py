"""Each undocumented name of Celery's, so that a new release fails here and says which."""

import ast
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from celery import Celery, Task, beat, signals
from celery.backends.base import BaseBackend
from celery.fixups.django import DjangoFixup

from django_zmsched.contrib.celery import internals, results
from django_zmsched.contrib.celery.messages import TaskMessage


@pytest.fixture
def plain():
    return Celery(set_as_current=False, broker="memory://")


def request():
    return TaskMessage([1], {}, {"id": "id", "task": "it"}, {}, "celery", None).request("host")


def test_the_sender_is_wrapped_and_its_event_can_be_dropped(plain):
    seen = []
    plain.conf.task_send_sent_event = True
    internals.wrap_sender(plain, lambda send, producer, name, message, **_: seen.append(message))
    plain.send_task("it")
    assert seen[0].sent_event and not internals.without_event(seen[0]).sent_event


def test_a_default_backend_replaces_a_disabled_one_that_was_already_made(plain):
    ours = SimpleNamespace(thread_safe=False)
    assert plain.backend
    internals.default_backend(plain, lambda: ours)
    assert plain.backend is ours


def test_receivers_leave_out_djangos_fixup(plain, hear):
    fixup, ours = DjangoFixup(plain), lambda **said: None
    hear(signals.worker_init, fixup.on_worker_init), hear(signals.worker_init, ours)
    assert internals.is_heard(signals.worker_init)
    assert internals.receivers(signals.worker_init, None) == [ours]


def test_the_tracer_returns_the_ending_and_marks_its_log_line(task, app, caplog):
    class Base(Task):
        def __call__(self, *args):
            return super().__call__(*args)

    it = task(base=Base, bind=True, ignore_result=True)(lambda self, n: [self.request.id][n])
    assert internals.run(app, it, request(), [0], {}) == ("SUCCESS", "id")
    with caplog.at_level(logging.ERROR):
        state, error = internals.run(app, it, request(), [1], {})
    assert (state, type(error)) == ("FAILURE", IndexError)
    assert internals.describes_failure(caplog.records[-1])


def test_requests_and_results_are_rebuilt(task, app):
    assert internals.context(request()).id == "id"
    received = internals.received(task()(lambda n: None), request(), {})
    assert (received.id, received.request_dict["args"]) == ("id", [1])
    group = app.GroupResult("group", [app.AsyncResult("id")])
    assert internals.result_of(app, group.as_tuple()) == group


def test_a_rate_is_read():
    assert [internals.per_second(each) for each in ("30/m", 2, None)] == [0.5, 2, 0]


def test_the_modules_of_tasks_are_imported(plain, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    plain.conf.imports = ["colorsys"]
    internals.import_tasks(plain)
    assert "colorsys" in sys.modules and plain.finalized


def test_beat_sends_its_entries_through_the_method_that_we_wrap(plain):
    plain.conf.beat_schedule = {"ours": {"task": "it", "schedule": 1e-6}}
    scheduler, asked = beat.Scheduler(plain), []
    internals.skip_in_beat(SimpleNamespace(scheduler=scheduler), lambda n: not asked.append(n))
    scheduler.tick()
    assert asked == ["ours"]


def test_what_our_backend_overrides_or_calls_is_there():
    source = Path(BaseBackend.__init__.__code__.co_filename).read_text()
    ours = {name for name, each in vars(results.JobBackend).items() if callable(each)}
    ours = {name for name in ours if not name.startswith("__")}
    names = (ours | {"_get_result_meta"}) - {"_read", "_stays_on_broker", "_is_packed"}
    assert [
        name for name in sorted(names) if f".{name}(" not in source and f"def {name}(" not in source
    ] == []


def test_no_other_module_reaches_into_celery():
    documented = {"celery", "celery.exceptions", "celery.result", "celery.app.control"}
    documented |= {"celery.backends.base"}
    for path in Path(internals.__file__).parent.glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        used = {
            each.module for each in nodes if isinstance(each, ast.ImportFrom) and not each.level
        }
        reached = {each for each in used if each.startswith("celery")} - documented
        assert path.stem == "internals" or not reached, path.name


def test_adopting_needs_no_django_set_up():
    code = "import celery, django_zmsched.contrib.celery as c; c.adopt(celery.Celery())"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
