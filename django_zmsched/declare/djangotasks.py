"""Recognises the tasks of `django.tasks` and of its backport, without importing either."""

import sys
from collections.abc import Callable
from typing import Any

from .jobspec import DeclaredJob


def _framework(found: object) -> Any:
    for package in ("django.tasks", "django_tasks"):
        base = sys.modules.get(f"{package}.base")
        if base and issubclass(type(found), base.Task):
            return sys.modules[package]
    return None


def function_of(found: Any) -> Callable[..., Any] | None:
    return found.func if _framework(found) else None


def job_of(task: Any) -> DeclaredJob | None:
    """Return a task's job, even if it has another backend, as `using()` can switch to ours."""
    backends = _framework(task).task_backends
    for alias in (task.backend, *backends):
        if declare := getattr(backends[alias], "declare_job", None):
            job: DeclaredJob = declare(task)
            return job
    return None
