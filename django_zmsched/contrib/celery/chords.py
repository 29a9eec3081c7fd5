"""Supports `add_to_chord()`, which adds a member to a chord that is already running.

Celery's own polling task knows only the original members, so we record the added ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from celery import Celery
from celery.result import ResultSet

from . import current, internals, messages, task_states


def add(chord_id: str, result: Any) -> None:
    """Add a member to a chord. Each calling task writes its own row, so writers never clash."""
    if (run := current.run.get()) is None:
        raise NotImplementedError("add_to_chord() works only in a task that is adopted")
    key = _key(run.task_id)
    added = [*_added([key]), result.as_tuple()]
    task_states.write(key, messages.dumps(added), None, stands=True, chord=chord_id)


def members(app: Celery, declared: Sequence[Any]) -> list[Any] | None:
    """Return a chord's declared and added members as tuples, or None until all have ended."""
    found, newest = [], list(declared)
    while newest:
        results = [internals.result_of(app, each) for each in newest]
        # Ask the last member first: it is the likeliest to be unfinished, which ends the check.
        if not all(each.ready() for each in reversed(results)):
            return None
        found += newest
        newest = _added([_key(each) for each in _task_ids(results)])
    return found


def last_task_id(app: Celery, found: Sequence[Any]) -> str | None:
    ids = _task_ids([internals.result_of(app, each) for each in found[-1:]])
    return [None, *ids][-1]


def root_of(task_id: str | None) -> str | None:
    """Return the `root_id` of a chord member's task, for the chord's callback to inherit."""
    if not (job := task_id and task_states.newest_job(task_id)):
        return None
    return messages.of_job(job).headers.get("root_id")


def _task_ids(results: Sequence[Any]) -> Iterator[str]:
    for each in results:
        yield from _task_ids(each.results) if isinstance(each, ResultSet) else [each.id]


def _key(task_id: str) -> str:
    return f"added:{task_id}"


def _added(keys: Sequence[str]) -> list[Any]:
    return [
        each for kept in task_states.read_many(keys) for each in messages.loads(kept.plain_text)
    ]
