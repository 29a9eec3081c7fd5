"""Finds the tasks and beat entries of adopted apps, and warns of what cannot be honoured."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from celery import signals
from django.apps import apps
from django.core.checks import Tags
from django.core.checks.registry import registry as checks
from kombu.common import Broadcast

from ...common import values
from ...declare.jobspec import DeclaredJob
from ...declare.schedulespec import CLUSTER, MARK, Declaration
from . import beat, bootsteps, endings, internals, settings
from .adoption import BUILT_IN, Adoption
from .tasks import CeleryJob, job_of

#: We never send these Celery signals, so we warn if they have receivers. `setup_logging` is left
#: out: it is mostly used to stop Celery from changing the logging, which we never change.
NEVER_SENT = (
    *("after_setup_logger", "after_setup_task_logger"),
    *("heartbeat_sent", "worker_before_create_process"),
)


@cache
def import_what_checks_do() -> list[str]:
    """Run Django's checks, as Celery's worker does, and return a warning for each that raised.

    The point is their side effect: they import the URLconf and other modules that may define tasks.
    """
    warnings = []
    for check in () if os.environ.get("CELERY_SKIP_CHECKS") else checks.get_checks():
        if not {"zmsched", Tags.database}.intersection(check.tags):
            try:
                list(check(app_configs=None, databases=[]))
            except Exception as error:
                warnings.append(
                    f"Django's checks raised {error!r}, so a Celery task that only they import, "
                    "as through the URLconf, may not be found."
                )
    return sorted(set(warnings))


def jobs(adoptions: Sequence[Adoption], warnings: list[str]) -> list[DeclaredJob]:
    """Make a job for each task, with its schedules. If apps share a task, the last adopted wins."""
    found: dict[str, CeleryJob] = {}
    entries: dict[str, beat.BeatEntry] = {}
    for adoption in adoptions:
        internals.import_tasks(adoption.app)
        own = beat.entries(adoption, warnings) if adoption.beat else {}
        names = [*filter(adoption.takes, adoption.app.tasks), *(e.task for e in own.values())]
        found |= {name: job_of(adoption, name) for name in names}
        entries |= own
        warnings += _of_app(adoption)
    declared = defaultdict(list)
    fired_by: dict[str, dict[str, Mapping[str, Any]]] = defaultdict(dict)
    for name, entry in entries.items():
        shown = beat.shown_name(str(name), entry)
        fired_by[entry.task][shown] = {**entry.given, "name": name}
        given = {**entry.options, "name": shown, "runs": CLUSTER}
        kind = "cron" if "cron" in given else "every"
        declared[entry.task].append(Declaration(kind, given.pop(kind), given))
    for name, job in found.items():
        setattr(job, MARK, declared[name])
        job.entries = fired_by[name]
        if job.task and not name.startswith(BUILT_IN):
            lacking = settings.unhonoured_options(job.task)
            warnings += (f"Celery's task {name} {each}." for each in lacking)
    return [*found.values(), *(endings.reporter(each) for each in adoptions[-1:])]


def _of_app(adoption: Adoption) -> Iterator[str]:
    app = adoption.app
    for pattern in [*(adoption.patterns or ()), *adoption.immediate]:
        if not any(fnmatchcase(name, pattern) for name in app.tasks):
            hint = values.suggestion(pattern, app.tasks) or "."
            yield f"adopt() has {pattern!r}, which matches the name of no task{hint}"
    yield from settings.unhonoured(app, keeps_results=adoption.keeps_results)
    if steps := bootsteps.left_out(app):
        yield f"These bootsteps need Celery's own worker, and do not run: {', '.join(steps)}."
    if any(isinstance(queue, Broadcast) for queue in app.conf.task_queues or ()):
        yield "A task that is sent to a Broadcast queue runs once, and not on every replica."
    if heard := [name for name in NEVER_SENT if internals.is_heard(getattr(signals, name))]:
        yield f"A replica does not send these signals of Celery's: {', '.join(heard)}."
    if adoption.beat and apps.is_installed("django_celery_beat"):
        yield (
            "No replica fires django-celery-beat's rows. Move them with "
            "'manage.py zmsched import-beat', and then remove that app."
        )
