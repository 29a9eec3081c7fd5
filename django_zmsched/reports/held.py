"""Explains why a concurrency, rate or ordering limit keeps a job from starting."""

import re
from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..declare.limits import Rate
from ..models import Job, LimitKey
from ..store import db, lines
from ..store.limits import rates
from . import words
from .jobs import standing
from .replicas import Cluster


def explain(job: Job, cluster: Cluster) -> str:
    key = db.rows(LimitKey).filter(pk=job.limit_key).first()
    limit = f"{job.limit_key} ({key.policy})" if key and key.policy else job.limit_key
    causes = list(_causes(job, key, cluster)) if key else []
    if not cluster.working:
        causes.append(_("No replica is running to let it through."))
    if job.queue in cluster.paused_queues:
        causes.append(_("Its queue, %s, is paused.") % job.queue)
    causes = causes or [_("It starts when there is room.")]
    return " ".join([_("Held back by the limit %s.") % limit, *causes])


def _causes(job: Job, key: LimitKey, cluster: Cluster) -> Iterator[str]:
    own = db.rows(Job).filter(limit_key=key.key)
    own = own.only("name", "queue", "state", "stage", "attempts", "started_at", "next_attempt_at")
    in_use = Q(state__in=["running", "published"]) | Q(state="pending", stage="ready")
    active = list(own.filter(in_use).order_by("id"))
    running = re.search(r"running=(\d+)|ordered", key.policy)
    if running and len(active) >= int(running[1] or 1):
        if started := sum(each.state != "pending" for each in active):
            yield ngettext("%s job is running.", "%s jobs are running.", started) % started
        yield from [_keeps_room(each, cluster) for each in active if each.state == "pending"][:1]
    if "ordered" in key.policy:
        claimed = [each for each in active if each.state != "pending"]
        for first in claimed[:1] or own.filter(pk=lines.first_in_order(key.key)):
            if first != job:
                facts = {"ahead": first, "standing": standing(first, cluster.now)}
                yield _("First in order is %(ahead)s, which is %(standing)s.") % facts
    if rate := re.search(r"rate=(\d+)/(\d+)s", key.policy):
        started_at = {each.id.hex: each.started_at for each in active}
        allowed, now = Rate(int(rate[1]), int(rate[2])), cluster.now
        if (window := rates.Window(key, allowed, started_at, now.timestamp())).room <= 0:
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
