"""Lays out schedules and their runs for `zmsched schedules` and `zmsched next`."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ... import clock
from ...common import values
from ...declare import schedulespec
from ...declare.definition import Definition
from ...exceptions import InvalidSchedule
from ...models.jobs import FAILED
from ...reports import crons, reading, words
from ...reports.runs import Link, Story
from ...reports.schedules import Summary, cautions, describe, upcoming
from ...triggers import cron, dialect
from .output import Answer, table

#: A last run that stands so needs no note below the table.
_UNREMARKABLE = ("done", "running", "pending", "published", "enqueued", "paused")


def next_instants(options: Namespace) -> Answer:
    is_rule = re.search(r"FREQ|RRULE|=.*;", options.expression.upper())
    if not is_rule:
        dialect.parse_new(options.expression)
    elif not options.starts_at:
        raise InvalidSchedule("a rule needs --starts-at, which is its DTSTART")
    zone = cron.zone(options.time_zone)
    given = {"rrule" if is_rule else "cron": options.expression, "time_zone": zone}
    for bound in ("starts_at", "ends_at"):
        if typed := getattr(options, bound):
            given[bound] = reading.read_bound(typed, zone)
    read, now = values.read_all(given, schedulespec.DEFINING), clock.current().now()
    timing = Definition(**read | schedulespec.read_bounds(read)).timing("")
    instants = upcoming(timing, timing.after(options.after or now), options.count)
    cells = [(f"{at:%a}", at.isoformat(" "), words.relative(at, now)) for at in instants]
    lines = [describe(timing) or crons.describe_needs(), *cautions(timing)]
    lines += table([], cells) if cells else []
    if len(instants) < options.count:
        lines.append("After that, it has ended." if instants else "It has no instant left.")
    return Answer(instants, filter(None, lines))


def facts_of(
    summary: Summary, last: Story | None, recent: Sequence[Story] | None
) -> dict[str, Any]:
    row = summary.row
    outcome, ending = (last.run.outcome, last.run.ending) if last else (None, None)
    defined = ("every", "rrule", "time_zone", "tolerance", "catch_up", "jitter", "expires")
    return {
        "name": row.name,
        "state": summary.state,
        "paused": row.paused,
        "stored": row.stored,
        "cron": row.cron or None,
        **{each: getattr(row, each) for each in defined},
        "bounds": {"starts_at": row.starts_at, "ends_at": row.ends_at},
        "overlap": summary.overlap,
        "queue": row.own_queue,
        "priority": row.own_priority,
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
            *(each.row.name, each.trigger, "" if each.row.every else each.row.time_zone),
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
