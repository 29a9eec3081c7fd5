"""Describes the cluster's problems for the admin and `zmsched status`, errors before warnings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from django.db.models import Exists, Max, OuterRef
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import Job, Run, Schedule
from ..models.schedules import STORED
from ..store import clock_steps, db
from ..store.jobs.lifecycle import NEVER
from ..store.schedules import rewinding
from ..triggers.bounds import END
from . import jobs, snapshots, words
from .queues import CAP, Census
from .replicas import Cluster
from .rests import Rests
from .schedules import LATE

_MOST = 5


@dataclass(frozen=True)
class Finding:
    #: This is `error` when work has stopped flowing somewhere, and `warning` for a lesser problem.
    #: The headline that says that all is well has the level `done`.
    level: str
    text: str
    #: The finding links to this model's list in the admin, filtered by `query`.
    model: str = ""
    query: dict[str, str] = field(default_factory=dict)


def find(cluster: Cluster, census: Census) -> list[Finding]:
    found = [*_replicas(cluster), *_queues(cluster, census), *_jobs(cluster), *_schedules(cluster)]
    if census.snapshot:
        found.append(Finding("warning", snapshots.describe(census.snapshot, cluster.now)))
    return sorted(found, key=lambda problem: problem.level != "error")


def headline(found: list[Finding], census: Census) -> Finding | None:
    """Return the overview's first line, or None if there is an error to show instead."""
    if any(each.level == "error" for each in found):
        return None
    paused = [each.paused for each in census.queues]
    if not any(paused):
        return Finding("done", _("Work is flowing."))
    if all(paused):
        return Finding("warning", _("No job starts, because every queue is paused."))
    return Finding("warning", _("Only the queues that are not paused are running."))


def _replicas(cluster: Cluster) -> Iterator[Finding]:
    if not cluster.working:
        yield Finding("error", cluster.health()[1])
    for replica in cluster.replicas:
        facts = {"name": replica.name, "trouble": replica.trouble}
        if replica.name not in cluster.live:
            facts["age"] = words.span(cluster.now - replica.beat_at)
            yield Finding("warning", _("Replica %(name)s has been silent for %(age)s.") % facts)
        elif replica.trouble:
            yield Finding("error", _("Replica %(name)s is in trouble: %(trouble)s.") % facts)


def _queues(cluster: Cluster, census: Census) -> Iterator[Finding]:
    for queue in census.queues:
        # Count only jobs that a live replica can run. The others get their own message below.
        oldest = queue.oldest_handled if cluster.working else queue.oldest_due
        waited = cluster.now - (oldest or cluster.now)
        facts = {"queue": queue.name, "age": words.span(waited), "due": queue.counts["due"]}
        due = {"state": "due", "queue": queue.name}
        if queue.paused:
            text = _("Queue %(queue)s is paused, with %(due)s due.")
            yield Finding("warning", text % facts, "job", due)
        elif waited > LATE:
            text = _("Queue %(queue)s is behind: its oldest due job has waited %(age)s.")
            yield Finding("error", text % facts, "job", due)
    # Skip this if no replica is running, since `_replicas` already reports that.
    for (name, queue_name), count in census.unhandled.most_common(_MOST if cluster.working else 0):
        text = _("No live replica handles %(name)s on queue %(queue)s, with %(due)s due.")
        text %= {"name": name, "queue": queue_name, "due": words.count(count)}
        yield Finding("error", text, "job", {"state": "due", "name": name, "queue": queue_name})
    if stale := census.stale_claims:
        text = ngettext(
            "%s job is claimed by a replica that has stopped beating.",
            "%s jobs are claimed by replicas that have stopped beating.",
            stale,
        )
        yield Finding("error", text % words.count(stale), "job", {"state": "running"})


def _jobs(cluster: Cluster) -> Iterator[Finding]:
    published = db.rows(Job).filter(state="published").order_by("next_attempt_at")
    for job in published.only("history_json", "queue")[:1]:
        sent = [each["at"] for each in job.history if each["event"] == "published"]
        if sent and cluster.now - sent[-1] > LATE:
            text = _("A job of queue %(queue)s was published %(age)s ago, and is not picked up.")
            text %= {"queue": job.queue, "age": words.span(cluster.now - sent[-1])}
            yield Finding("error", text, "job", {"state": "published"})
    since = cluster.now - timedelta(days=1)
    recent = [part.filter(finished_at__gt=since) for part in jobs.newest_finished("dead")]
    if died := sum(part[: CAP + 1].count() for part in recent):
        text = ngettext("%s job died in the last day.", "%s jobs died in the last day.", died)
        tally = words.Tally(min(died, CAP), died > CAP)
        yield Finding("warning", text % str(tally), "job", {"state": "dead"})


def _schedules(cluster: Cluster) -> Iterator[Finding]:
    table = db.rows(Schedule)
    for name in table.filter(fire_at=None).exclude(error="").values_list("name", flat=True)[:_MOST]:
        text = _("Schedule %s is broken, and does not fire.") % name
        yield Finding("error", text, "schedule", {"name": name})
    if any("schedules" in replica.serves for replica in cluster.working):
        resting = dict(_resting(cluster))
        yield from list(resting.values())[:_MOST]
        late = table.filter(fire_at__lt=cluster.now - LATE, paused=False).exclude(name__in=resting)
        ours = late.filter(fingerprint__in=STORED) | late.filter(name__in=cluster.declared)
        for row in ours.defer("payload_json").order_by("fire_at")[:_MOST]:
            assert row.fire_at is not None
            text = _("Schedule %(name)s is %(age)s overdue.")
            if row.run_requested and row.next_at > cluster.now:
                text = _("A request to run schedule %(name)s has waited %(age)s.")
            text %= {"name": row.name, "age": words.span(cluster.now - row.fire_at)}
            yield Finding("error", text, "schedule", {"name": row.name})
    elif cluster.working and table.filter(fire_at__lt=END).exists():
        yield Finding("error", _("No live replica runs schedules."), "schedule")
    yield from _clock_gone_back(cluster)
    last_run = db.rows(Run).filter(pk=OuterRef("last_run_id"))
    bad = last_run.filter(outcome__in=["failed", "timed-out", "lost"])
    dead = db.rows(Job).filter(pk=OuterRef("last_job_id"), state="dead")
    failing = table.filter(Exists(bad) | Exists(dead), name__in=cluster.declared)
    for name in failing.values_list("name", flat=True)[:_MOST]:
        text = _("The last run of schedule %s did not succeed.") % name
        yield Finding("warning", text, "schedule", {"name": name})


def _resting(cluster: Cluster) -> Iterator[tuple[str, Finding]]:
    rests = Rests(cluster)
    rows = db.rows(Schedule).filter(name__in=rests.names, paused=False, fire_at__isnull=False)
    for row in rows.defer("payload_json").order_by("name"):
        if rest := rests.of(row):
            text = _("Schedule %s is resting.") % row.name + f" {rest}"
            # A rest with no end in sight stops the schedule until somebody acts.
            hangs = not rest.until and cluster.now - (rest.run.finished_at or cluster.now) > LATE
            level = "error" if hangs or rest.until == NEVER else "warning"
            yield row.name, Finding(level, text, "schedule", {"name": row.name})


def _clock_gone_back(cluster: Cluster) -> Iterator[Finding]:
    now, ahead = cluster.now, rewinding.recorded_ahead(cluster.now)
    if not (latest := ahead.aggregate(at=Max("finished_at"))["at"]):
        return
    text = _("The database's clock has gone back: runs are on record until %s from now.")
    yield Finding("warning", text % words.span(latest - now), "run")
    rows = db.rows(Schedule).filter(name__in=ahead.values("name"), fire_at__gt=now, error="")
    for row in rows.filter(every=None).order_by("-fire_at")[:_MOST]:
        try:
            timing = row.definition.timing(row.name)
        except (ValueError, OverflowError):
            continue  # A broken definition has no instants.
        if row.fire_at and row.fire_at > timing.after(now) + timing.offset + clock_steps.SMALLEST:
            text = _("Schedule %(name)s is silent until %(next)s: its instants ran early.")
            if row.ended:
                text = _("Schedule %(name)s has ended: its last instants ran early.")
            text %= {"name": row.name, "next": words.stamp(row.fire_at)}
            yield Finding("error", text, "schedule", {"name": row.name})
