"""Explains why a concurrency, rate or ordering limit keeps a job from starting."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..declare import limits
from ..models import Job, LimitKey, LimitUser
from ..models.jobs import CLAIMABLE
from ..store import db, lines
from ..store.limits import rates
from . import words
from .jobs import standing
from .replicas import Cluster

_SHOWN = ("name", "queue", "state", "stage", "attempts", "started_at", "next_attempt_at")


def explain(job: Job, cluster: Cluster) -> str:
    """Name each limit that has no room for the job, and why. If all have room, say so."""
    rows = db.rows(LimitKey).in_bulk(job.limit_keys)
    causes = {key: [*_causes(job, row, cluster)] for key, row in rows.items()}
    debounce = job.blocked_by if limits.is_internal(job.blocked_by or "") else None
    full = [key for key in job.limit_keys if causes.get(key) or key == debounce]
    text = [each for key in full for each in (_heading(key, rows.get(key)), *causes.get(key, ()))]
    if not full:
        text.append(_("Waiting to be let through."))
        named = (_with_size(key, rows.get(key)) for key in job.named_limit_keys)
        text.extend(_("The limit %s is not full.") % each for each in named)
    if any(rows[key].sharing == "turns" for key in full if not limits.is_internal(key)):
        text.append(_("Fair keys take turns for the room."))
    if not cluster.working:
        text.append(_("No replica is running to let it through."))
    if job.queue in cluster.paused_queues:
        text.append(_("Its queue, %s, is paused.") % job.queue)
    return " ".join(text)


def _heading(key: str, row: LimitKey | None) -> str:
    if limits.is_internal(key):
        return _("It waits for an earlier job with its debounce key.")
    return _("Held back by the limit %s.") % _with_size(key, row)


def _with_size(key: str, row: LimitKey | None) -> str:
    policy = row and (row.resized or row.policy)
    return f"{key} ({policy})" if policy else key


def _causes(job: Job, row: LimitKey, cluster: Cluster) -> Iterator[str]:
    limit, jobs = row.applied, db.rows(Job).only(*_SHOWN, "limit_key", "limit_keys_json")
    users = db.rows(LimitUser).filter(limit_key=row.key).values_list("line", flat=True)
    in_use = Q(state__in=["running", "published"]) | Q(state="pending", stage__in=CLAIMABLE)
    active = [
        each
        for some in db.slices([row.key, *users])
        for each in jobs.filter(in_use, limit_key__in=some).order_by("id")
        if row.key in each.limit_keys
    ]
    if limit.at_a_time and len(active) >= limit.at_a_time:
        if started := sum(each.state != "pending" for each in active):
            yield ngettext("%s job is running.", "%s jobs are running.", started) % started
        yield from [_keeps_room(each, cluster) for each in active if each.state == "pending"][:1]
    if limit.ordered:
        claimed = [each for each in active if each.state != "pending"]
        for first in claimed[:1] or jobs.filter(pk=lines.first_in_order(row.key)):
            if first != job:
                facts = {"ahead": first, "standing": standing(first, cluster.now)}
                yield _("First in order is %(ahead)s, which is %(standing)s.") % facts
    if limit.rate:
        started_at, now = {each.id.hex: each.started_at for each in active}, cluster.now
        if (window := rates.Window(row, limit.rate, started_at, now.timestamp())).room <= 0:
            until = now + timedelta(seconds=window.seconds_until_room())
            when = {"at": words.stamp(until), "wait": words.relative(until, now)}
            yield _("The rate is used up until %(at)s, which is %(wait)s.") % when


def _keeps_room(due: Job, cluster: Cluster) -> str:
    if due.queue in cluster.paused_queues:
        text = _("%(job)s keeps the room: it is due, and its queue, %(queue)s, is paused.")
    elif not cluster.handles(due.name, due.queue):
        text = _("%(job)s keeps the room: it is due, and no live replica handles it on %(queue)s.")
    else:
        text = _("%(job)s keeps the room: it is due, and waits for a free slot.")
    return text % {"job": due, "queue": due.queue}
