"""Writes down each hook and signal with its arguments, from whichever process it happens in."""

import json
import os

from celery import Task, signals

from tests.support.waiting import until

from .setup import FOLDER

_FILE = FOLDER / "trace"
#: Those that tell a task what it is running for.
_REQUEST = (
    *("task", "args", "kwargs", "retries", "root_id", "parent_id", "group_index", "shadow"),
    *("timelimit", "is_eager", "called_directly", "correlation_id"),
)


def note(what, said=None, *, about=""):
    with _FILE.open("a") as file:
        file.write(json.dumps({"about": about, "what": what, "said": said}) + "\n")


def read():
    lines = _FILE.read_text().splitlines(keepends=True) if _FILE.exists() else []
    return [json.loads(each) for each in lines if each.endswith("\n")]


def shown(value):
    """Without the words that Celery and we each choose for the same error."""
    name = type(value).__name__
    if name in ("WorkerLostError", "Retry", "ChordError", "EncodeError", "ExceptionWithTraceback"):
        return shown(value.exc) if name == "ExceptionWithTraceback" else name
    if name == "TimeLimitExceeded":
        return f"{name}({value.args[0]:g})"
    return f"einfo of {value.type.__name__}" if name == "ExceptionInfo" else repr(value)


def _event(what, task, task_id, retries=None, **facts):
    """The events of each delivery are in order. Deliveries overlap, so each has its own list.

    A scenario gives an id with a slash to each task whose events it wants compared.
    """
    retries = task.request.retries if retries is None else retries
    if "/" in task_id and not task.name.startswith("celery."):
        said = {name: shown(value) for name, value in facts.items()}
        note(what, said, about=f"{task_id} {task.name} {retries}")


class Traced(Task):
    def before_start(self, task_id, args, kwargs):
        if self.request.retries:  # Or Celery might store the last run's RETRY after this one's end.
            last = f"{task_id} {self.name} {self.request.retries - 1}", "task_postrun"
            until(lambda: last in [(each["about"], each["what"]) for each in read()])
        request = {name: self.request.get(name) for name in _REQUEST}
        delivery = self.request.delivery_info
        how = {"priority": delivery["priority"], "again": bool(delivery["redelivered"])}
        _event("before_start", self, task_id, **how, request=request)

    def on_success(self, retval, task_id, args, kwargs):
        _event("on_success", self, task_id, retval=retval, args=args, kwargs=kwargs)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        _event("on_retry", self, task_id, exc=exc, args=args, kwargs=kwargs, einfo=einfo)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        _event("on_failure", self, task_id, exc=exc, args=args, kwargs=kwargs, einfo=einfo)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        _event("after_return", self, task_id, status=status, retval=retval, args=args, einfo=einfo)


@signals.before_task_publish.connect
def _published(sender, body, headers, routing_key, **others):
    said = {"args": repr(list(body[0])), "kwargs": repr(body[1]), "key": routing_key}
    if "/" in headers["id"] and not sender.startswith("celery."):
        note("before_task_publish", said, about=f"{headers['id']} {sender} {headers['retries']}")


@signals.task_prerun.connect
def _prerun(task, task_id, args, kwargs, **others):
    _event("task_prerun", task, task_id, args=args, kwargs=kwargs)


@signals.task_postrun.connect
def _postrun(task, task_id, state, retval, **others):
    _event("task_postrun", task, task_id, state=state, retval=retval)


@signals.task_success.connect
def _success(sender, result, **others):
    _event("task_success", sender, sender.request.id, result=result)


@signals.task_retry.connect
def _retry(sender, request, reason, einfo, **others):
    _event("task_retry", sender, request.id, cause=reason.exc, einfo=einfo)


@signals.task_failure.connect
def _failure(sender, task_id, exception, args, kwargs, traceback, einfo, **others):
    said = {"exc": exception, "args": args, "kwargs": kwargs, "einfo": einfo}
    _event("task_failure", sender, task_id, traceback=type(traceback), **said)


@signals.task_revoked.connect
def _revoked(sender, request, terminated, signum, expired, **others):
    said = {"terminated": terminated, "signum": signum, "expired": expired, "args": request.args}
    _event("task_revoked", sender, request.id, "revoked", **said)


def _of_worker(signal, **others):
    note(signal.name, os.getpid(), about="worker")


for _name in (
    *("celeryd_init", "worker_init", "celeryd_after_setup", "worker_process_init", "worker_ready"),
    *("worker_shutting_down", "worker_process_shutdown", "worker_shutdown"),
):
    getattr(signals, _name).connect(_of_worker)
