"""One job's story: where it stands and why, and how it got there."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from ..models import Job, LimitKey
from ..store import db
from ..store.jobs import changes
from . import words
from .replicas import Cluster


class Entry(NamedTuple):
    at: datetime
    event: str
    text: str
    traceback: str = ""


def standing(job: Job, now: datetime) -> str:
    """The state, made finer by what a list's row knows."""
    if job.state == "running" and job.started_at is None:
        return "claimed"
    if job.state != "pending":
        return str(job.state)
    if job.stage == "held":
        return "held"
    if job.next_attempt_at <= now:
        return "due"
    return "retrying" if job.attempts else "later"


def explain(job: Job, cluster: Cluster) -> str:
    now = cluster.now
    facts = {
        "name": job.name,
        "queue": job.queue,
        "replica": job.replica,
        "attempts": job.attempts,
        "error": job.error_type,
        "next": words.relative(job.next_attempt_at, now),
        "age": words.span(now - (job.started_at or job.next_attempt_at)),
    }
    if job.finished:
        return _ending(job)
    if job.state == "running" and job.replica not in cluster.live:
        text = _("Claimed by %(replica)s, which has stopped beating. A live one will take it back.")
        return text % facts
    match standing(job, now):
        case "claimed":
            text = _("Claimed, not published: %(replica)s has yet to hand it to the broker.")
        case "published":
            text = _("Published, not picked up. Unless a worker takes it, it is resent %(next)s.")
        case "running":
            text = _("Running on %(replica)s for %(age)s.")
        case "held" if cluster.handles(job.name, job.queue) or not cluster.working:
            policy = db.rows(LimitKey).filter(pk=job.limit_key).values_list("policy", flat=True)
            facts["limit"] = " ".join(
                [str(job.limit_key), *(f"({each})" for each in policy if each)]
            )
            text = _("Held back by the limit %(limit)s. It starts when there is room.")
            if "ordered" in "".join(policy) and (ahead := _first_in_order(job)):
                facts |= {"ahead": ahead, "standing": standing(ahead, now)}
                text += " " + _("First in order is %(ahead)s, which is %(standing)s.")
        case "retrying":
            text = _("Being retried: attempt %(attempts)s raised %(error)s. The next is %(next)s.")
        case "later" if [each["event"] for each in job.history[-1:]] == ["not-published"]:
            text = _("Not published: the broker did not take it. The next try is %(next)s.")
        case "later":
            text = _("Waiting for its time, which is %(next)s.")
        case _ if job.queue in cluster.paused_queues:
            text = _("Due for %(age)s and not claimed, because queue %(queue)s is paused.")
        case _ if not cluster.handles(job.name, job.queue):
            text = _(
                "Due for %(age)s and not claimed: no live replica handles %(name)s "
                "on queue %(queue)s."
            )
        case _:
            text = _("Due for %(age)s and not claimed. It is waiting for a free slot.")
    return text % facts


def _first_in_order(job: Job) -> Job | None:
    """Of the jobs under its key, unless that is the job itself."""
    same_key = changes.jobs().filter(limit_key=job.limit_key)
    first = same_key.filter(state__in=["running", "published"]).first()
    first = first or same_key.filter(state="pending").order_by("due_at", "id").first()
    return None if first == job else first


def _ending(job: Job) -> str:
    text = {
        "": _("Done, at attempt %(attempts)s."),
        "attempts-exhausted": _("Dead: attempt %(attempts)s, its last, raised %(error)s."),
        "gave-up": _("Dead: it gave up at attempt %(attempts)s, with %(error)s."),
        "invalid-payload": _("Dead: its stored arguments do not fit the handler."),
        "crashed": _("Dead: its process died under it again and again, even when it ran alone."),
        "damaged": _("Dead: its row could not be read or written, with %(error)s."),
        "requested": _("Cancelled on request."),
        "expired": _("Cancelled: it expired before it could start."),
    }.get(job.reason, "%(state)s: %(reason)s")
    text %= {key: getattr(job, key) for key in ("attempts", "state", "reason")} | {
        "error": job.error_type
    }
    last = job.history[-1] if job.history else {}
    if last.get("event") == "cancel-too-late":
        return text + " " + _("A request to cancel it came too late.")
    if last.get("event") == "cancelled" and last.get("state") == "running":
        return text + " " + _("It was already claimed, so it may have started.")
    return text


def entries(job: Job) -> list[Entry]:
    history = job.history
    first_due = next(
        (e["was"] for e in history if e["event"] in ("moved", "replaced") and "was" in e),
        job.due_at,
    )
    text = _("Enqueued, to run at %s.") % words.stamp(first_due)
    story = [Entry(job.enqueued_at, "enqueued", text), *map(_entry_or_bare, history)]
    for entry in _present(job):
        story.insert(len(story) - sum(_follows(each, entry) for each in story[1:]), entry)
    return story


def _follows(noted: Entry, entry: Entry) -> bool:
    return noted.at > entry.at or (noted.at == entry.at and noted.event == "cancel-too-late")


def _present(job: Job) -> Iterator[Entry]:
    """The last attempt and the end are in the row itself."""
    if job.started_at and job.state in ("running", "done"):
        text = _("Started on %(replica)s, %(lag)s after it was due.")
        lag = words.span(job.started_at - job.next_attempt_at)
        yield Entry(job.started_at, "started", text % {"replica": job.replica, "lag": lag})
    if job.finished_at and job.state == "done":
        took = words.span(job.finished_at - (job.started_at or job.finished_at))
        yield Entry(job.finished_at, "done", _("Done in %s.") % took)
    elif job.finished_at and job.reason != "requested":
        yield Entry(job.finished_at, job.state, _ending(job))


def _entry_or_bare(noted: dict[str, Any]) -> Entry:
    try:
        return _entry(noted)
    except (KeyError, TypeError):  # Its details are damaged.
        return Entry(noted["at"], noted["event"], noted["event"])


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
        "snoozed": _("Snoozed until %(until)s."),
        "handed-back": _("Handed back by %(replica)s, without spending an attempt."),
        "lost": _("Taken back from %(replica)s, which had died."),
        "running-alone": _("Run alone in its process, as a suspect in earlier crashes."),
        "published": _("Published to the broker by %(replica)s."),
        "not-published": _("Not published: the transport raised %(error)s."),
        "not-picked-up": _("Taken back, because no worker picked its message up."),
        "moved": _("Moved from %(was)s to %(due_at)s."),
        "replaced": _("Replaced, and now due at %(due_at)s."),
        "hurried": _("Told to run now, instead of at %(was)s."),
        "cancelled": _("Cancelled while %(state)s."),
        "cancel-too-late": _("A request to cancel came too late: it was already %(state)s."),
        "replayed": _("Replayed, with its attempts reset."),
        "history-lost": _("The history up to here was damaged, and cannot be shown."),
    }.get(event, "%(event)s") % facts
    if noted.get("times"):
        text += " " + _("(%s times)") % noted["times"]
    return Entry(at, event, text, noted.get("traceback", ""))
