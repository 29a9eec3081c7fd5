"""Explains a job's current state in words, and lists the events in its history."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.utils.text import Truncator
from django.utils.translation import gettext as _

from .. import conf
from ..declare import registry
from ..models import Job
from ..store.jobs import key_dates, lifecycle
from . import held, turns, words, workflows
from .jobs import standing
from .replicas import Cluster


class Entry(NamedTuple):
    at: datetime
    event: str
    text: str
    traceback: str = ""


def explain(job: Job, cluster: Cluster, *, with_message: bool = True) -> str:
    """Explain the job's state. `with_message=False` omits the error text, which may be private."""
    now, error = cluster.now, last_error(job) if with_message else job.error_type
    error = error.removesuffix(".")  # Our sentence has its own full stop.
    facts = {
        "name": job.name,
        "queue": job.queue,
        "replica": job.replica,
        "attempts": job.attempts,
        "error": error,
        "next": words.relative(job.next_attempt_at, now),
        "age": words.span(now - (job.started_at or job.next_attempt_at)),
    }
    if job.finished:
        return _ending(job, error)
    if job.state == "running" and job.replica not in cluster.live:
        text = _("Claimed by %(replica)s, which has stopped beating. A live one will take it back.")
        return text % facts
    last = _last_noted(job)
    match standing(job, now):
        case "claimed" if job.limit_key and not _is_relayed(job):
            text = _("Claimed by %(replica)s. It waits for its process, or to run alone.")
        case "claimed":
            text = _("Claimed, not published: %(replica)s has yet to hand it to the broker.")
        case "published":
            text = _("Published, not picked up. Unless a worker takes it, it is resent %(next)s.")
        case "running" if job.timed_out_token == job.token:
            text = _("Timed out, and its handler still runs on %(replica)s, for %(age)s now.")
        case "running":
            text = _("Running on %(replica)s for %(age)s.")
        case _ if job.crashes >= lifecycle.MAY_HAVE_RUN:
            text = _("Its run was cut short, and it has rerun=False. A replica will mark it dead.")
        case _ if key := key_dates.fingerprint_at(job.next_attempt_at):
            return _("Waiting for a replica that has the encryption key %s.") % key
        case "held" if cluster.handles(job.name, job.queue) or not cluster.working:
            return held.explain(job, cluster)
        case "waiting":
            return workflows.explain_wait(job, now)
        # A run that is cut short, as by a shutdown, is a "setback". The first few in a row cost no
        # attempt, and for those the job's history records the cause as "why".
        case "later" | "retrying" if job.setbacks and (why := last.get("why")):
            facts |= {"why": why, "times": job.setbacks}
            text = _("Its last %(times)s runs came to nothing: %(why)s. The next is %(next)s.")
        case "later" | "retrying" if last.get("event") == "split":
            facts |= {"among": last.get("among")}
            text = _(
                "Its call of %(among)s items raised %(error)s. A smaller one is next, %(next)s."
            )
        case "retrying":
            text = _("Being retried: attempt %(attempts)s raised %(error)s. The next is %(next)s.")
        case "later" if last.get("event") == "not-published":
            text = _("Not published: the broker did not take it. The next try is %(next)s.")
        case "later" if job.debounce_key and job.key_scope:
            text = _("Waiting for its time, which is %(next)s. A further call puts that off.")
        case "later":
            text = _("Waiting for its time, which is %(next)s.")
        case _ if job.queue in cluster.paused_queues:
            text = _("Due for %(age)s and not claimed, because queue %(queue)s is paused.")
        case _ if not cluster.handles(job.name, job.queue):
            text = _(
                "Due for %(age)s and not claimed: no live replica handles %(name)s "
                "on queue %(queue)s."
            )
        case _ if last.get("event") == "no-process":
            facts |= {"why": last.get("why"), "replica": last.get("replica")}
            text = _("Due for %(age)s. %(replica)s could start no process for it: %(why)s.")
        case _ if _may_wait_for_items(job, now):
            text = _(
                "Due for %(age)s. It waits for more items to share its call, or for a free slot."
            )
        case _:
            text = _("Due for %(age)s and not claimed. It is waiting for a free slot.")
            return " ".join([text % facts, *turns.explain(job)])
    return text % facts


def _last_noted(job: Job) -> dict[str, Any]:
    """Return the last entry of the job's history that can bear on its state."""
    return next((each for each in reversed(job.history) if each["event"] != "sent"), {})


def _may_wait_for_items(job: Job, now: datetime) -> bool:
    spec = registry.project().jobs.get(job.name)
    return bool(spec and spec.bulk and (now - job.next_attempt_at).total_seconds() < spec.bulk.wait)


def _is_relayed(job: Job) -> bool:
    queue = conf.settings().queues.get(job.queue)
    return bool(queue and queue.transport)


def last_error(job: Job) -> str:
    """Return the type of the job's last error, with the first line of its message."""
    if job.reason == "damaged" and "\n" not in job.error:
        return f"{job.error_type} ({job.error})"
    line = job.error_message.strip().partition("\n")[0]
    return f"{job.error_type}: {Truncator(line).chars(300)}" if line else job.error_type


def _ending(job: Job, error: str) -> str:
    text = {
        "": _("Done, at attempt %(attempts)s."),
        "attempts-exhausted": _("Dead: attempt %(attempts)s, its last, raised %(error)s."),
        "gave-up": _("Dead: it gave up at attempt %(attempts)s, with %(error)s."),
        "invalid-payload": _("Dead: its stored arguments do not fit the handler."),
        "crashed": _("Dead: its process died under it again and again, even when it ran alone."),
        "damaged": _("Dead: its row could not be read or written, with %(error)s."),
        "deadlocked": _("Dead: %(cycle)s."),
        "requested": _("Cancelled on request."),
        "rejected": _("Rejected, with an error that it expects: %(error)s."),
        "expired": _("Cancelled: it expired before it could start."),
    }.get(job.reason, "%(state)s: %(reason)s")
    if job.state == "dead" and lifecycle.may_have_run(job):
        text = _(
            "Dead: its run was cut short, and it has rerun=False. "
            "Find out whether it had its effect before you replay it."
        )
        text += " " + _("Its last error was %(error)s.") if error else ""
    facts = {"attempts": job.attempts, "state": job.state, "reason": job.reason}
    text %= {**facts, "error": error, "cycle": job.error_message}
    last = _last_noted(job)
    if job.state == "dead" and "step" in last:
        text += " " + _("That was in the step “%s”.") % last["step"]
    if job.reason == "requested" and last.get("event") == "cancelled" and "by" in last:
        text = _("Cancelled on request, %s.") % words.by(last["by"])
    if job.state == "done" and (why := job.why_no_result):
        text += " " + _("It has no result: %s.") % why
    if last.get("event") == "cancel-too-late":
        return text + " " + _("A request to cancel it came too late.")
    if last.get("event") == "cancelled" and last.get("state") == "running":
        return text + " " + _("It was already claimed, so it may have run all the same.")
    return text


def entries(job: Job) -> list[Entry]:
    history = job.history
    moves = (each for each in history if each["event"] in ("moved", "replaced") and "was" in each)
    # Release 1.1 stored no `was_due_at`, and had that date in `was`.
    first_due = next((each.get("was_due_at", each["was"]) for each in moves), job.due_at)
    text = _("Enqueued, to run at %s.") % words.stamp(first_due)
    story = [Entry(job.enqueued_at, "enqueued", text)]
    story += [entry for noted in history for entry in _entries_or_bare(noted)]
    for entry in _present(job):
        story.insert(len(story) - sum(_follows(each, entry) for each in story[1:]), entry)
    return story


def _follows(noted: Entry, entry: Entry) -> bool:
    return noted.at > entry.at or (noted.at == entry.at and noted.event == "cancel-too-late")


def _present(job: Job) -> Iterator[Entry]:
    """Yield entries for the job's current attempt and its end, which its history does not hold."""
    began = workflows.began_at(job)
    # A step's start is its end less its duration, so it can seem to lie just before its run.
    is_resumed = began and not (job.started_at and began > job.started_at - timedelta(seconds=0.1))
    if began and is_resumed:
        yield Entry(max(began, job.enqueued_at), "started", _("Began its first step."))
    if job.started_at and job.state in ("running", "done"):
        lag = job.started_at - job.next_attempt_at
        yield _started(job.started_at, job.replica, lag, is_resumed=bool(is_resumed))
    if job.finished_at and job.state == "done":
        facts = {"run": words.span(job.finished_at - (job.started_at or job.finished_at))}
        text = _("Done in %(run)s.")
        if began and is_resumed:
            facts["all"] = words.span(job.finished_at - began)
            text = _("Done in %(all)s, counted from its first step. Its last run took %(run)s.")
        yield Entry(job.finished_at, "done", text % facts)
    elif job.finished_at and job.reason != "requested":
        yield Entry(job.finished_at, job.state, _ending(job, job.error_type))


def _started(at: datetime, replica: str | None, lag: timedelta, is_resumed: bool = False) -> Entry:
    text = _("Started on %(replica)s, %(lag)s after it was due.")
    if is_resumed:
        text = _("Resumed on %(replica)s, %(lag)s after it was due.")
    return Entry(at, "started", text % {"replica": replica, "lag": words.span(lag)})


def _entries_or_bare(noted: dict[str, Any]) -> list[Entry]:
    try:
        entry, before = _entry(noted), []
        if "by" in noted:
            entry = entry._replace(text=f"{entry.text.removesuffix('.')}, {words.by(noted['by'])}.")
        if run := noted.get("run"):
            before = [_started(run["started_at"], run["replica"], run["lag"])]
            cut_short = _("Its run was told to stop, after %s.")
            cut_short %= words.span(entry.at - before[0].at)
            if progress := run.get("progress"):
                facts = {"done": progress[0], "total": progress[1] or "?"}
                cut_short += " " + _("It had got to %(done)s of %(total)s.") % facts
            doubt = _("The handler may have run on, and had its effect.")
            entry = entry._replace(text=f"{entry.text} {cut_short} {doubt}")
    except (LookupError, TypeError):  # The entry's details are damaged, so show only its event.
        return [Entry(noted["at"], noted["event"], noted["event"])]
    return [*before, entry]


def _entry(noted: dict[str, Any]) -> Entry:
    at, event = noted["at"], noted["event"]
    facts = {k: words.stamp(v) if isinstance(v, datetime) else v for k, v in noted.items()}
    if "attempt" in noted:
        started_at = noted["started_at"] or at
        facts["lag"] = words.span(started_at - noted["due_at"])
        facts["took"] = words.span(at - started_at)
    text = {
        "failed": _("Attempt %(attempt)s failed on %(replica)s after %(took)s; lag %(lag)s."),
        "timed-out": _("Attempt %(attempt)s timed out on %(replica)s after %(took)s; lag %(lag)s."),
        "rejected": _("Attempt %(attempt)s ended on %(replica)s after %(took)s; lag %(lag)s."),
        "snoozed": _("Snoozed until %(until)s."),
        "handed-back": _("Handed back by %(replica)s, without spending an attempt."),
        "split": _("Its call of %(among)s items raised %(why)s. That spends no attempt.")
        if noted.get("why")
        else _("Its call of %(among)s items was rolled back, because one was taken away."),
        "no-process": _("Handed back by %(replica)s, which could start no process: %(why)s."),
        "no-key": _("Put back by %(replica)s, which lacks the encryption key %(key)s."),
        "killed": _("Its process was killed, since it still ran %(after)g s after its abort."),
        "lost": _("Taken back from %(replica)s, which had died or lost touch with the database."),
        "running-alone": _("Run alone in its process, as a suspect in earlier crashes."),
        "published": _("Published to the broker by %(replica)s."),
        "not-published": _("Not published: the transport raised %(error)s."),
        "not-picked-up": _("Taken back, because no worker picked its message up."),
        "moved": _("Moved to %(due_at)s, while it waited with no timeout.")
        if noted.get("was") == lifecycle.NEVER
        else _("Moved from %(was)s to %(due_at)s."),
        "sent": _("The event “%(name)s” was sent."),
        "replaced": _("Replaced, and now due at %(due_at)s."),
        "hurried": _("Told to run now, instead of at %(was)s."),
        "cancelled": _("Cancelled while %(state)s."),
        "cancel-too-late": _("A request to cancel came too late: it was already %(state)s."),
        "replayed": _("Replayed, with its attempts reset."),
        "history-lost": _("The history up to here was damaged, and cannot be shown."),
    }.get(event, "%(event)s") % facts
    if event == "handed-back" and noted.get("why"):
        text += " " + _("The cause: %s.") % noted["why"]
    if noted.get("step"):
        text += " " + _("That was in the step “%s”.") % noted["step"]
    if noted.get("times"):
        text += " " + _("(%s times)") % noted["times"]
    return Entry(at, event, text, noted.get("traceback", ""))
