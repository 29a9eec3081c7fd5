"""Lays out schedules and their runs for `zmsched schedules`, with the admin's reasons."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...models.jobs import FAILED
from ...reports.runs import Link, Story
from ...reports.schedules import Summary
from .output import table

#: A last run that stands so needs no note below the table.
_UNREMARKABLE = ("done", "running", "pending", "published", "enqueued", "paused")


def facts_of(
    summary: Summary, last: Story | None, recent: Sequence[Story] | None
) -> dict[str, Any]:
    row = summary.row
    outcome, ending = (last.run.outcome, last.run.ending) if last else (None, None)
    defined = ("every", "time_zone", "tolerance", "catch_up", "jitter", "expires")
    return {
        "name": row.name,
        "state": summary.state,
        "paused": row.paused,
        "stored": row.stored,
        "cron": row.cron or None,
        **{each: getattr(row, each) for each in defined},
        "next_at": summary.next_at,
        "starts_at": summary.starts_at,
        "last_outcome": ending if ending in FAILED else outcome,
        "last_ending": ending,
        "last_why": (last and last.why) or None,
        "explanation": summary.explanation or None,
        "blocked_by": summary.blocker and summary.blocker._asdict(),
        "request": summary.request or None,
        "runs": recent and [*map(_facts_of_run, recent)],
    }


def _facts_of_run(story: Story) -> dict[str, Any]:
    columns = ("id", "scheduled_for", "count", "outcome", "ending", "manual", "job_id")
    return {
        **{each: getattr(story.run, each) for each in columns},
        "replica": story.replica or None,
        "started_at": story.started_at,
        "finished_at": story.finished_at,
        "why": story.why or None,
        "blocked_by": story.link and story.link._asdict(),
    }


def lines(found: Sequence[Summary], lasts: Mapping[str, Story]) -> Iterator[str]:
    listed = [(each, lasts.get(each.row.name)) for each in found]
    cells = [
        (
            *(each.row.name, each.trigger, each.row.cron and each.row.time_zone),
            *(each.state, each.starts_at, last and last.run.ending),
        )
        for each, last in listed
    ]
    headings = ["name", "when", "zone", "state", "next instant", "last outcome"]
    yield from table(headings, cells, "No schedules.")
    for each, last in listed:
        yield from (f"{each.row.name}: {note}" for note in _notes(each, last) if note)


def _notes(summary: Summary, last: Story | None) -> Iterator[str]:
    yield _with_link(summary.explanation, summary.link)
    if last and last.run.ending not in _UNREMARKABLE:
        yield f"Its last outcome: {_why(last)}"
    yield summary.request


def history(recent: Sequence[Story]) -> Iterator[str]:
    cells = [
        (each.run.scheduled_for, each.run.ending, each.run.count, each.replica, _why(each))
        for each in recent
    ]
    if cells:
        yield from ["", f"Recent runs of {recent[0].run.name}:"]
        yield from table(["scheduled for", "outcome", "instants", "replica", "why"], cells)


def _why(story: Story) -> str:
    own = Link("job", story.job.id) if story.job and story.why else None
    return _with_link(f"{'Run by hand. ' * story.run.manual}{story.why}".strip(), story.link or own)


def _with_link(text: str, link: Link | None) -> str:
    return f"{text} ({link.model} {link.id})" if link else text
