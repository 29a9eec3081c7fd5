"""Finds the tasks and beat entries of adopted apps, and what cannot be honoured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from celery import Task, signals
from django.apps import apps
from kombu.common import Broadcast

from ...common import values
from ...declare.jobspec import DeclaredJob
from ...declare.schedulespec import CLUSTER, MARK, Declaration
from . import beat, endings, internals, options
from .adoption import BUILT_IN, Adoption
from .tasks import CeleryJob, job_of

#: Of a worker's own machinery. `setup_logging` is mostly used to keep Celery's hands off, as we do.
_NEVER_SENT = ("after_setup_logger", "after_setup_task_logger", "heartbeat_sent")


def jobs(adoptions: Sequence[Adoption], warnings: list[str]) -> list[DeclaredJob]:
    """Apps share some tasks. The one that was adopted last runs those."""
    found: dict[str, CeleryJob] = {}
    entries: dict[str, beat.Entry] = {}
    for adoption in adoptions:
        internals.import_tasks(adoption.app)
        own = beat.entries(adoption, warnings) if adoption.beat else {}
        names = [*filter(adoption.takes, adoption.app.tasks), *(e.task for e in own.values())]
        found |= {name: job_of(adoption, name) for name in names}
        entries |= own
        warnings += _of_app(adoption)
    declared = defaultdict(list)
    for name, entry in entries.items():
        given = {**entry.options, "name": beat.shown_name(str(name), entry), "runs": CLUSTER}
        kind = "cron" if "cron" in given else "every"
        declared[entry.task].append(Declaration(kind, given.pop(kind), given))
    for name, job in found.items():
        setattr(job, MARK, declared[name])
        if job.task and not name.startswith(BUILT_IN):
            warnings += (f"Celery's task {name} {each}." for each in _of_task(job.task))
    return [*found.values(), *(endings.reporters() if found else ())]


def _of_app(adoption: Adoption) -> Iterator[str]:
    app = adoption.app
    for pattern in adoption.patterns or ():
        if not any(fnmatchcase(name, pattern) for name in app.tasks):
            hint = values.suggestion(pattern, app.tasks) or "."
            yield f"adopt() has {pattern!r}, which matches the name of no task{hint}"
    if app.conf.task_protocol != 2:
        yield "Celery's task_protocol must be 2, or sending an adopted task raises."
    if str(app.conf.result_backend).startswith("rpc"):
        yield "Celery's rpc:// results go through a broker. Remove result_backend; none is needed."
    if steps := sorted(str(step.name) for part in app.steps.values() for step in part):
        yield f"Celery's bootsteps do not run in a replica: {', '.join(steps)}."
    if any(isinstance(queue, Broadcast) for queue in app.conf.task_queues or ()):
        yield "A task that is sent to a Broadcast queue runs once, and not on every replica."
    if heard := [name for name in _NEVER_SENT if internals.is_heard(getattr(signals, name))]:
        yield f"A replica does not send these signals of Celery's: {', '.join(heard)}."
    if adoption.beat and apps.is_installed("django_celery_beat"):
        yield (
            "No replica fires django-celery-beat's rows. Move them with "
            "'manage.py zmsched import-beat', and then remove that app."
        )


def _of_task(task: Any) -> Iterator[str]:
    if task.serializer != "json":
        yield f"has the serializer {task.serializer!r}, so sending it raises; only json is stored"
    for attribute in ("Request", "Strategy"):
        if getattr(task, attribute) != getattr(Task, attribute):
            yield f"has a {attribute} of its own, which only Celery's worker uses"
    if task.acks_late and task.reject_on_worker_lost and any(options.time_limits(task.app, task)):
        yield "has reject_on_worker_lost, but is dead if its own process dies under it"
    for option in ("acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout"):
        if task.acks_late and getattr(task, option, None) is False:
            yield f"has {option} off, but is dead if it fails, and not sent again"
            break
    if getattr(task, "retry_on_worker_lost", False) and not task.acks_late:
        yield "has retry_on_worker_lost, but runs again after a crash only with acks_late"
