from argparse import Namespace
from typing import Any

from ...common import values
from ...declare import registry
from ...models import Job, Lease
from ...reports import limits, names, problems, queues, runs, snapshots, words
from ...reports.jobs import Filter, containing, standing
from ...reports.leases import holdings
from ...reports.replicas import Cluster
from ...reports.schedules import Summary, rows
from ...store import db
from ...store.jobs.lifecycle import NEVER
from . import timetable
from .output import Answer, table

_JOB_FIELDS = (
    *("id", "name", "queue", "priority", "state", "reason", "attempts", "error_type"),
    *("dedupe_key", "coalesce_key", "debounce_key", "fair_key", "correlation_id", "batch_id"),
    *("enqueued_at", "due_at", "next_attempt_at", "finished_at"),
)
_OF_LIMITS = ["limit key", "limit", "running", "held", "oldest held"]


def facts_of(job: Job) -> dict[str, Any]:
    keys = job.named_limit_keys
    limited = {"limit_key": keys[0] if keys else None, "limit_keys": keys}
    return {field: getattr(job, field) for field in _JOB_FIELDS} | limited


def filter_of(options: Namespace, q: str = "", *, partly: bool = False) -> Filter:
    fields = ("state", "name", "queue", "error", "batch", "parent")
    given = {field: value for field in fields if (value := getattr(options, field)) is not None}
    # An empty filter is refused: an unset shell variable must not widen an action to every job.
    given = {field: values.key(value, f"--{field}") for field, value in given.items()}
    return Filter(q=q, partly=partly, **given)


def misspelt(chosen: Filter) -> str:
    """Return a hint, with a leading space, if the filter's job or queue is not in the code."""
    for what, typed, known in (
        ("job", chosen.name, registry.project().jobs.keys()),
        ("queue", chosen.queue, queues.known()),
    ):
        if typed and typed not in known:
            hint = values.suggestion(typed, known) or "."
            return f" The code here names no {what} {typed!r}{hint}"
    return ""


def health(options: Namespace) -> Answer:
    healthy, text = Cluster.read().health()
    return Answer({"healthy": healthy, "text": text}, [text], healthy)


def status(options: Namespace) -> Answer:
    cluster = Cluster.read()
    census, now = queues.census(cluster), cluster.now
    busiest = [each.as_dict() for each in limits.busiest_keys(10)]
    found = problems.find(cluster, census)
    replicas = [
        {
            "name": each.name,
            "state": cluster.state_of(each),
            "busy": each.busy,
            "slots": each.serves.get("slots"),
            "beat_at": each.beat_at,
        }
        for each in cluster.replicas
    ]
    data = {
        "problems": [{"level": each.level, "text": each.text} for each in found],
        "queues": [
            {
                "name": queue.name,
                "paused": queue.paused,
                "oldest_due_at": queue.oldest_due,
                "counts": {column: tally.number for column, tally in queue.counts.items()},
                "capped": [column for column, tally in queue.counts.items() if tally.capped],
            }
            for queue in census.queues
        ],
        "replicas": replicas,
        "limits": busiest,
        "oldest_snapshot": census.snapshot and snapshots.facts(census.snapshot, now),
    }
    queue_rows = [
        (
            queue.name + " (paused)" * queue.paused,
            *queue.counts.values(),
            queue.oldest_due and words.span(now - queue.oldest_due),
        )
        for queue in census.queues
    ]
    sections = [
        [f"{each.level}: {each.text}" for each in found] or ["Work is flowing."],
        table(["queue", *queues.COLUMNS, "oldest due"], queue_rows),
        table(["replica", "state", "busy", "slots", "last beat"], map(dict.values, replicas)),
        table(_OF_LIMITS, map(dict.values, busiest)),
    ]
    return Answer(data, [line for lines in sections if lines for line in ("", *lines)][1:])


def limit_keys(options: Namespace) -> Answer:
    search = options.search.strip()
    busiest = [e.as_dict() for e in limits.busiest_keys() if search.lower() in e.key.lower()]
    resized = [
        {"key": e.key, "policy": e.policy, "declared": e.declared}
        | {"set_at": e.size.set_at, "set_by": e.size.set_by}
        for some in db.slices([*limits.resized_keys(search)])
        for e in limits.reports(some)
        if e.size
    ]
    cells = [[*(each | {"set_by": words.by(each["set_by"])}).values()] for each in resized]
    lines = [
        *table(_OF_LIMITS, map(dict.values, busiest), "No job is running or held under a limit."),
        "",
        *table(["own size", "limit", "in the code", "set", ""], cells, "No key has its own size."),
    ]
    return Answer({"busiest": busiest, "resized": resized}, lines)


def schedules(options: Namespace) -> Answer:
    search = options.search.strip()
    matching = rows().filter(containing("name", search))
    found, lasts = Summary.of_each(matching, Cluster.read()), runs.last(matching)
    # A search that singles out one schedule also shows its recent runs.
    named = [each for each in found if each.row.name == search] or found
    single = named[0] if search and len(named) == 1 else None
    recent = runs.stories(single.runs) if single else []
    data = [
        timetable.facts_of(each, lasts.get(each.row.name), recent if each is single else None)
        for each in found
    ]
    return Answer(data, [*timetable.lines(found, lasts), *timetable.history(recent)])


def job_names(options: Namespace) -> Answer:
    found = names.find(Cluster.read(), options.search, options.order)
    data = [
        {
            "name": each.name,
            "queues": sorted(each.queues),
            "handled": each.handled,
            **{
                label: {key: getattr(period, key) for key in ("done", "failed", "median", "p95")}
                for label, period in (("hour", each.hour), ("day", each.day))
            },
            "last_error": each.error_type or None,
            "last_error_at": each.error_at,
        }
        for each in found
    ]
    cells = [
        (
            *(
                each.name,
                ",".join(sorted(each.queues)),
                "yes" if each.handled else "no" if each.unhandled else "nothing waits",
            ),
            *(each.hour.done, each.hour.failed, each.day.done, each.day.failed),
            *(seconds and words.span(seconds) for seconds in (each.day.median, each.day.p95)),
            each.error_type,
        )
        for each in found
    ]
    counts = ["done/h", "failed/h", "done/d", "failed/d"]
    headings = ["name", "queue", "handled", *counts, "median", "p95", "last error"]
    return Answer(data, table(headings, cells, "No job has such a name."))


def leases(options: Namespace) -> Answer:
    data, cells = [], []
    for each in holdings(list(db.rows(Lease).order_by("key")), db.now()):
        lease, state, run = each.lease, each.state, each.held_for or None
        facts = {"name": lease.key, "holder": lease.holder, "state": state}
        data.append({**facts, "expires_at": lease.expires_at, "run_id": run})
        cells.append((*facts.values(), words.span(each.left) * (state == "held"), run))
    return Answer(data, table(["name", "holder", "state", "time left", "run"], cells, "No leases."))


def jobs(options: Namespace) -> Answer:
    now, chosen = db.now(), filter_of(options, options.target or "", partly=True)
    found, tally = chosen.page(now, 0, options.count)
    cells = [
        (
            *(job.id, job.name, job.queue, standing(job, now), job.attempts),
            job.finished_at or (job.next_attempt_at < NEVER and job.next_attempt_at) or None,
            (job.key or "")[:40],
            job.error_type,
        )
        for job in found
    ]
    headings = ["id", "name", "queue", "state", "attempts", "when", "key", "error"]
    lines = table(headings, cells, "No job matches." + misspelt(chosen))
    if tally.capped or tally.number > len(found):
        lines.append(f"{len(found)} of {tally}; --count shows more.")
    return Answer([*map(facts_of, found)], lines)
