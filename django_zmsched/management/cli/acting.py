from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Q

from ...common import values
from ...declare import registry
from ...enqueueing import api
from ...exceptions import InvalidOption, InvalidPayload
from ...models import Job, Lease
from ...reports import jobs, limits, reading, timeline, words, workflows
from ...reports.consequences import Account, Forecast
from ...reports.replicas import Cluster
from ...reports.rests import Rests
from ...reports.schedules import Summary, rows
from ...store import db, pruning
from ...store.jobs import operations
from ...store.schedules import cursors, runs
from ...store.workflows import inbox
from .output import Answer, counted_rows, table, with_progress
from .showing import facts_of, filter_of, misspelt

Change = Callable[[Q], operations.Changed]


def _changed(count: int, text: str, *, ok: bool = True) -> Answer:
    return Answer({"changed": int(count), "text": text}, [text], ok)


def enqueue(options: Namespace) -> Answer:
    # Refuse a job name that is not declared in the code. The Python API accepts such a name, but on
    # the command line it is probably a typo.
    spec = registry.project().job_named(options.name)
    try:
        payload = reading.read_payload(options.payload, spec.handler)
    except InvalidPayload as error:
        takes = reading.describe_parameters(spec.handler) or "no arguments"
        raise InvalidPayload(f"{error} ({spec.name} takes {takes})") from None
    given = {key: getattr(options, key) for key in ("due_at", "dedupe_key", "queue", "priority")}
    job = api.enqueue(spec.name, payload, **given)
    text = f"Enqueued {job}." if job.created else f"{job} already has this key, and is {job.state}."
    return Answer({**facts_of(job), "created": job.created}, [text])


def send(options: Namespace) -> Answer:
    named = jobs.Filter(name=options.name or "")
    if not (job := _one_job(options.target, named.which(db.now()))):
        return _changed(0, f"Nothing matches {options.target!r}.", ok=False)
    if job.finished:
        return _changed(0, f"Nothing was sent: {job} is {job.state}.", ok=False)
    event, key = values.name(options.event, "the event's name"), options.dedupe_key
    value = reading.read_event(options.value, job.name, event)
    if key and inbox.has(job.id, event, values.key(key, "--dedupe-key")):
        return _changed(0, f"Nothing was added: {job} has had {event!r} with that key.")
    if not api.send(Q(pk=job.pk), event, value, key, on_request=True):
        return _changed(0, f"Nothing was sent: {job} has just finished.", ok=False)
    return _changed(1, f"Sent {event!r} to {job}. {workflows.kept_for_later(job, event)}".strip())


def cancel(options: Namespace) -> Answer:
    return _act(options, operations.cancel, "Cancelled")


def move(options: Namespace) -> Answer:
    change = partial(operations.move, due_at=options.due_at, leaves_expiring=True)
    return _act(options, change, "Moved", options.due_at)


def replay(options: Namespace) -> Answer:
    return _act(options, operations.replay, "Replayed")


def run(options: Namespace) -> Answer:
    named = options.target and not options.all and not filter_of(options).given
    if row := named and rows().filter(name=options.target.strip()).first():
        summary = Summary(row, Cluster.read())
        if summary.runnable and cursors.request_run(row.name):
            return _changed(1, summary.answer_to_request())
        return _changed(0, f"Schedule {row} cannot run. {summary.explanation}", ok=False)
    return _act(options, operations.hurry, "Brought forward")


def _act(options: Namespace, change: Change, verb: str, due_at: datetime | None = None) -> Answer:
    if bool(options.target) == options.all:
        raise InvalidOption("give either a job's id or key, or --all with any filters")
    if options.all:
        return _act_on_all(options, change, verb, due_at)
    if not (job := _one_job(options.target, filter_of(options).which(db.now()))):
        hint = _nearest_schedule(options.target) if options.subcommand == "run" else ""
        return _changed(0, f"Nothing matches {options.target!r}{hint or '.'}", ok=False)
    warnings, account = Forecast(options.subcommand, [Q(pk=job.pk)], due_at).warnings, Account()
    if not account.add(change(Q(pk=job.pk))):
        unchanged = f"{job} is unchanged. {timeline.explain(job, Cluster.read())}"
        return _changed(0, account.left_unmoved or unchanged, ok=False)
    said = [f"{verb} {job}."]
    if account.relatives:
        said.append(f"{words.count(account.changed)} jobs were changed.")
    return _changed(account.changed, " ".join([*said, *account.details, *warnings]))


def _act_on_all(options: Namespace, change: Change, verb: str, due_at: datetime | None) -> Answer:
    chosen, account = filter_of(options), Account()
    # A bare --all would change even jobs due months from now, and cannot be undone.
    if not chosen.given and options.subcommand != "replay":
        raise InvalidOption("--all needs a filter; for every waiting job, say --state pending")
    which = chosen.which(db.now()) & operations.APPLIES[options.subcommand]
    total = db.rows(Job).filter(which).count()
    for warning in Forecast(options.subcommand, [which], due_at).effects:
        options.stderr.write(warning)
    counts = map(account.add, operations.in_batches(change, which))
    count = sum(with_progress(counts, total, options.stderr))
    said = [f"{verb} {words.count(count)} job{'s' * (count != 1)}.", *account.details]
    text = " ".join([*said, account.left_unmoved]).strip() + ("" if total else misspelt(chosen))
    return _changed(count, text, ok=not account.expiring)


def _one_job(target: str, which: Q) -> Job | None:
    matching = db.rows(Job).filter(jobs.identified(target), which).defer("payload_json")
    # Prefer the job that holds this dedupe key now, since older jobs may still show the same key.
    found = list(matching.filter(key_scope__isnull=False)[:5]) or list(matching[:5])
    if len(found) > 1:
        listed = ", ".join(map(str, found))
        raise InvalidOption(f"several jobs have this key ({listed}); give an id, or add --name")
    return found[0] if found else None


def pause_or_resume(options: Namespace) -> Answer:
    pause = options.subcommand == "pause"
    if options.queue is not None:
        name = values.queue(options.queue, "--queue")
        changed = (operations.pause_queue if pause else operations.resume_queue)(name)
        what = f"Queue {name}"
        if note := misspelt(jobs.Filter(queue=name)):
            options.stderr.write(note.strip())
    elif rows().filter(name=(name := options.schedule.strip())).exists():
        changed, what = cursors.set_paused(name, pause), f"Schedule {name}"
    else:
        return _changed(0, f"No schedule is named {name!r}{_nearest_schedule(name)}", ok=False)
    state = "paused" if pause else "resumed" if changed else "running"
    return _changed(changed, f"{what} {'is' if changed else 'was already'} {state}.")


def _nearest_schedule(name: str) -> str:
    return values.suggestion(name, rows().values_list("name", flat=True)[:1000])


def set_limit(options: Namespace) -> Answer:
    limit, key = limits.read_key(options.limit, options.key)
    return _changed(1, limits.resize(limit, key, options.running, options.rate))


def unset_limit(options: Namespace) -> Answer:
    # A size may have outlived its limit, so first take the key as `limits` lists it.
    changed, text = limits.reset(":".join(filter(None, [options.limit, options.key])))
    if not changed:
        changed, text = limits.reset(limits.read_key(options.limit, options.key)[1])
    return _changed(changed, text)


def release(options: Namespace) -> Answer:
    lease = db.rows(Lease).filter(key=options.name.strip()).first()
    if lease:
        run = runs.holding([lease])[lease.key]
        sequel = Rests(Cluster.read()).after_release(lease) if run else ""
        if runs.force_release(lease.key, lease.holder, run):
            return _changed(1, f"Released {lease} from {lease.holder}. {sequel}".strip())
    return _changed(0, f"Nobody holds a lease named {options.name!r}.", ok=False)


def prune(options: Namespace) -> Answer:
    count = sum(with_progress(pruning.prune(), None, options.stderr))
    return _changed(count, f"Pruned {counted_rows(count)}.")


def import_beat(options: Namespace) -> Answer:
    try:
        from ...contrib.celery import beat_rows
    except ModuleNotFoundError as error:
        raise ImproperlyConfigured(error) from None

    moves = list(beat_rows.move_all(dry_run=options.dry_run))
    count = sum(each.has_moved for each in moves)
    text = f"{'Would move' if options.dry_run else 'Moved'} {count:,} of {len(moves):,} rows."
    if stuck := sum(each.outcome == "stuck" for each in moves):
        text += f" {stuck:,} cannot move, and fire only for as long as beat runs."
    data = {"changed": count * (not options.dry_run), "text": text}
    lines = [*table(["row", "outcome", ""], moves), text]
    return Answer({**data, "rows": [each._asdict() for each in moves]}, lines)
