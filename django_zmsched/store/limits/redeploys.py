"""Makes sure that no job stays held back by a limit that a deploy has changed or removed."""

from datetime import timedelta

from django.db.models import Exists, OuterRef, Q

from ...declare import limits
from ...models import AdmissionRequest, Job, LimitKey
from .. import db, requests
from ..jobs import changes, lifecycle, sweeps
from . import admission


def review(limit_of: admission.Limits) -> int:
    """Release the jobs of changed limits, and return how many. A claim gives each its new limit.

    It makes a few queries for each limit, however many keys that has.
    """
    now, known = db.now(), admission.by_name(limit_of)
    shapes = {name: admission.shape(limit, limit_of) for name, limit in known.items()}
    outdated = db.rows(LimitKey).filter(_has_jobs("key"))
    for name, limit in known.items():
        outdated = outdated.exclude(
            _under(name, "key"), policy=admission.describe(limit), shape=shapes[name]
        )
    found = list(outdated.values_list("key", "shape"))
    requests.admission((key for key, _ in found if limits.name_of(key) in known), now)
    unknown = db.rows(AdmissionRequest).exclude(limit_name__in=known)
    gone = set(unknown.values_list("limit_name", flat=True).distinct())

    released = 0
    for name, was in {(limits.name_of(key), shape) for key, shape in found}:
        if name not in known:
            gone.add(name)
        elif was != shapes[name]:
            same_keys = was[:8] == shapes[name][:8]
            leaving = [job for job, own in limit_of.items() if not same_keys or own != known[name]]
            keys = db.rows(LimitKey).filter(_under(name, "key"), shape=was)
            released += (count := _release(Q(limit_key__in=keys.values("key"), name__in=leaving)))
            if count < db.BATCH:
                keys.update(shape=shapes[name])
    for name in gone:
        released += _release(_under(name, "limit_key") & Q(name__in=limit_of))
    if gone:  # Requests for unknown limits stay for an hour, in case newer code knows them.
        unknown.filter(~_has_jobs("limit_key"), at__lte=now - timedelta(hours=1)).delete()
    return released


def _under(name: str, column: str) -> Q:
    """Match the keys `name` and `name:...`. SQLite's LIKE would ignore case and skip the index."""
    return Q(**{column: name}) | Q(**{f"{column}__gte": f"{name}:", f"{column}__lt": f"{name};"})


def _has_jobs(column: str) -> Exists:
    return Exists(db.rows(Job).filter(limit_key=OuterRef(column), state="pending"))


def _release(which: Q) -> int:
    waiting = changes.jobs().filter(which, state="pending", stage__in=["held", "later"])
    return sweeps.sweep(waiting, "freed from its old limit", lifecycle.unlimit)
