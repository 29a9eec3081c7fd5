from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ...models import Job
from ...reports import timeline, words, workflows
from ...reports.jobs import identified, progress_of, run_of, searched
from ...reports.replicas import Cluster
from ...store import db
from .output import Answer, table
from .showing import facts_of

MOST_EXPLAINED = 20


def explain(options: Namespace) -> Answer:
    cluster, data, lines = Cluster.read(), [], []
    newest = db.rows(Job).defer("payload_json").order_by("-id")
    # A workflow's id is also its children's correlation id, and they must not crowd it out.
    own = list(newest.filter(identified(options.target))[: MOST_EXPLAINED + 1])
    related = newest.filter(searched(options.target))[: MOST_EXPLAINED + 1]
    found = list(dict.fromkeys([*own, *related]))
    if not found:
        text = f"No job has the id, key or correlation id {options.target!r}."
        why = "They match whole and by case. Otherwise it was never committed, or has been pruned."
        return Answer([], [text, why], ok=False)
    for job in found[:MOST_EXPLAINED]:
        explanation, entries = timeline.explain(job, cluster), timeline.entries(job)
        story = [entry._asdict() for entry in entries]
        flow = workflows.read(job)
        data.append({**facts_of(job), "explanation": explanation, "timeline": story, **_data(flow)})
        details = [f"  {each}" for each in _story(job, entries, flow)]
        lines += ["", str(job), explanation, "", *details]
    if len(found) > MOST_EXPLAINED:
        lines += ["", f"These are the newest {MOST_EXPLAINED}; `zmsched jobs` lists them all."]
    return Answer(data, lines[1:])


def _data(flow: workflows.Flow) -> dict[str, Any]:
    columns = ("name", "use", "kind", "started_at", "until", "finished_at", "error_type")
    return {
        "steps": [{each: getattr(step, each) for each in columns} for step, _ in flow.steps],
        "children": [child.id for child in flow.children],
        "parents": [parent.id for parent in flow.parents],
        "events": [{"name": event.name, "sent_at": event.sent_at} for event in flow.events],
        "cleanups": [
            {"name": each.step.name, "job": each.job_name, "enqueued_at": each.step.until}
            for each, _ in flow.cleanups
        ],
    }


def _tables(flow: workflows.Flow) -> Iterator[str]:
    steps = [(step, step.kind, step.started_at, step.finished_at, how) for step, how in flow.steps]
    for headings, cells, others in (
        (["step", "kind", "began", "finished", "outcome"], steps, flow.earlier_steps),
        (["child", "state"], [(each, each.state) for each in flow.children], flow.other_children),
        (["event not received", "sent"], [(e, e.sent_at) for e in flow.events], flow.other_events),
        (["clean-up", "job", ""], [(e.step.name, e.job_name, how) for e, how in flow.cleanups], 0),
    ):
        if cells:
            yield from ["", *table(headings, cells)]
        if others:
            yield f"Not shown: {words.count(others)}."


def _story(job: Job, entries: list[timeline.Entry], flow: workflows.Flow) -> Iterator[str]:
    progress = progress_of(job)
    facts = {
        "queue": job.queue,
        "key": job.key,
        "fair key": job.fair_key,
        "correlation id": job.correlation_id,
        "limit": ", ".join(job.named_limit_keys),
        "batch": job.batch_id,
        "schedule": (run := run_of(job)) and run.name,
        "parent": ", ".join(map(str, flow.parents)),
        "progress": progress and f"{progress.done} of {progress.total or '?'}",
    }
    yield from table([], [fact for fact in facts.items() if fact[1]])
    yield ""
    yield from table([], [(entry.at, entry.text) for entry in entries])
    yield from _tables(flow)
    if flow.other_children:
        yield f"`zmsched jobs --parent {job.id}` lists the children."
    if job.error:
        yield from ["", *job.error.splitlines()]
