"""The subcommands that change something."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

from django.core.management import CommandError
from django.db.models import Q

from ... import enqueueing, payloads, registry, values
from ...exceptions import InvalidOption, InvalidPayload
from ...models import Job, Lease, Schedule
from ...reports import jobs, queues, timeline, words
from ...reports.replicas import Cluster
from ...reports.schedules import Summary, rows
from ...store import db, ledger, pruning, runs, schedules
from .output import Answer, with_progress
from .showing import facts_of, filter_of


def _changed(count: int, text: str, *, ok: bool = True) -> Answer:
    return Answer({"changed": int(count), "text": text}, [text], ok)


def enqueue(options: Namespace) -> Answer:
    # The API takes any name, but at a prompt an unknown one is far more likely to be a slip.
    name = registry.project().job_named(options.name).name
    try:
        payload = payloads.decode(options.payload)
    except InvalidPayload:
        raise InvalidPayload("""the payload must be JSON, such as '{"user_id": 7}'""") from None
    given = {key: getattr(options, key) for key in ("due_at", "dedupe_key", "queue", "priority")}
    job = enqueueing.enqueue(name, payload, **given)
    text = f"Enqueued {job}." if job.created else f"{job} already has this key, and is {job.state}."
    return Answer({**facts_of(job), "created": job.created}, [text])


def cancel(options: Namespace) -> Answer:
    return _act(options, ledger.cancel, "Cancelled")


def move(options: Namespace) -> Answer:
    return _act(options, partial(ledger.move, due_at=options.due_at), "Moved")


def replay(options: Namespace) -> Answer:
    return _act(options, ledger.replay, "Replayed")


def run(options: Namespace) -> Answer:
    if row := options.target and rows().filter(name=options.target).first():
        summary = Summary(row, Cluster.read())
        if summary.runnable and schedules.request_run(row.name):
            return _changed(1, f"A replica will run {row} now.")
        return _changed(0, f"Schedule {row} cannot run. {summary.explanation}", ok=False)
    return _act(options, ledger.hurry, "Brought forward")


def _act(options: Namespace, change: Callable[[Q], int], verb: str) -> Answer:
    if bool(options.target) == options.all:
        raise InvalidOption("give either a job's id or key, or --all with any filters")
    which = filter_of(options).which(db.now())
    if options.all:
        which &= ledger.APPLIES[options.subcommand]
        total = db.rows(Job).filter(which).count()
        count = sum(with_progress(ledger.in_batches(change, which), total, options.stderr))
        return _changed(count, f"{verb} {words.count(count)} job{'s' * (count != 1)}.")
    job = _one_job(options.target, which)
    if change(Q(pk=job.pk)):
        return _changed(1, f"{verb} {job}.")
    return _changed(0, f"{job} is unchanged. {timeline.explain(job, Cluster.read())}", ok=False)


def _one_job(target: str, which: Q) -> Job:
    matching = db.rows(Job).filter(jobs.identified(target), which).defer("payload_json")
    # Jobs that have given their key up may still show it; the one that holds it is meant.
    found = list(matching.filter(key_scope__isnull=False)[:5]) or list(matching[:5])
    if not found:
        raise CommandError(f"nothing matches {target!r}")
    if len(found) > 1:
        listed = ", ".join(map(str, found))
        raise InvalidOption(f"several jobs have this key ({listed}); give an id, or add --name")
    return found[0]


def pause_or_resume(options: Namespace) -> Answer:
    pause = options.subcommand == "pause"
    if options.queue is not None:
        name = values.queue(options.queue, "--queue")
        changed = (ledger.pause_queue if pause else ledger.resume_queue)(name)
        what = f"Queue {name}"
        if name not in (known := queues.known()):
            note = f"No job or setting here names the queue {name!r}"
            options.stderr.write(note + values.suggestion(name, known))
    else:
        name, what = _schedule_named(options.schedule), f"Schedule {options.schedule}"
        changed = schedules.set_paused(name, pause)
    state = "paused" if pause else "resumed" if changed else "running"
    return _changed(changed, f"{what} {'is' if changed else 'was already'} {state}.")


def _schedule_named(name: str) -> str:
    names = db.rows(Schedule).values_list("name", flat=True)
    if not names.filter(name=name).exists():
        raise CommandError(f"no schedule is named {name!r}{values.suggestion(name, names[:1000])}")
    return name


def release(options: Namespace) -> Answer:
    lease = db.rows(Lease).filter(key=options.name).first()
    if lease and runs.force_release(lease.key, lease.holder):
        return _changed(1, f"Released {lease} from {lease.holder}.")
    return _changed(0, f"Nobody holds a lease named {options.name!r}.", ok=False)


def prune(options: Namespace) -> Answer:
    count = sum(with_progress(pruning.prune(), None, options.stderr))
    return _changed(count, f"Pruned {words.count(count)} row{'s' * (count != 1)}.")
