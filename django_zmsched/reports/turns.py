"""Explains with which fair keys a due job takes turns, and whose turn it is."""

from itertools import islice

from django.db.models import Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import Job
from ..store import db, lines
from .words import Tally

#: So many other keys are named, and the jobs ahead are counted up to `_COUNTED`.
_NAMED, _COUNTED = 5, 10_000


def explain(job: Job) -> list[str]:
    """Return sentences about a job that waits for a slot. There are none if no key competes."""
    in_queue = lines.in_turn().filter(queue=job.queue)
    names = list(db.distinct(in_queue, "name"))
    level, keys = in_queue.filter(priority=job.priority), set[str]()
    for name in names:
        keys.update(islice(db.distinct(level.filter(name=name), "fair_key"), _NAMED + 2))
    others = [_("“%s”") % key for key in sorted(keys - {job.fair_key})]
    others = others if len(others) <= _NAMED else [*others[:_NAMED], _("others")]
    if not job.fair_key:
        text = _("The jobs without a fair key take turns with %s.")
        return [text % ", ".join(others), *_latest(job)] if others else []
    if lines.ready().filter(queue=job.queue, priority=job.priority).exists():
        others.append(_("the jobs without a key"))
    facts = {"key": job.fair_key, "others": ", ".join(others)}
    if others:
        said = [_("Its fair key, “%(key)s”, takes turns with %(others)s.") % facts]
    else:
        said = [_("Its fair key, “%(key)s”, has every turn, as no other has a job due.") % facts]
    at = job.next_attempt_at
    earlier = Q(next_attempt_at__lt=at) | Q(next_attempt_at=at, id__lt=job.id)
    ahead = level.filter(earlier, name__in=names, fair_key=job.fair_key)[: _COUNTED + 1].count()
    text = ngettext("%s job of its key is ahead.", "%s jobs of its key are ahead.", ahead)
    tally = Tally(min(ahead, _COUNTED), ahead > _COUNTED)
    return [*said, text % (tally,) if ahead else _("It is next for its key."), *_latest(job)]


def _latest(job: Job) -> list[str]:
    running = db.rows(Job).filter(state="running", queue=job.queue, priority=job.priority)
    for key in running.exclude(started_at=None).order_by("-started_at").values_list("fair_key")[:1]:
        if key[0] is None:
            return [_("The latest turn went to a job without a key.")]
        return [_("The latest turn went to “%s”.") % key]
    return []
