"""Makes sure that no job stays held back by a limit that a deploy has changed or removed."""

from datetime import timedelta

from django.db.models import Exists, OuterRef, Q

from ...declare import limits
from ...models import AdmissionRequest, Job, LimitKey
from .. import db, requests
from ..jobs import changes, lifecycle, sweeps
from .catalog import Catalog


def review(catalog: Catalog) -> int:
    """Take waiting jobs out from under limits that a deploy has changed or removed.

    Returns the number of jobs released. Each gets its new limit, if any, when it is next claimed.
    It makes only a few queries for each limit, however many keys the limit has.
    """
    now, known, shapes, ours = db.now(), catalog.by_name, catalog.shapes, catalog.limits_of.keys()
    # The jobs that use a shared key may all be in other lines.
    is_shared = Q(sharing__isnull=False) & ~Q(key__startswith=limits.INTERNAL)
    outdated = db.rows(LimitKey).filter(_has_jobs("key") | is_shared)
    # A track's shape includes its name, and it has no size.
    outdated = outdated.exclude(shape__in=[shapes[name] for name in known if limits.is_track(name)])
    for name, limit in known.items():
        if not limits.is_track(name):
            outdated = outdated.exclude(
                _under(name, "key"), policy=limit.policy, shape=shapes[name]
            )
    found = list(outdated.values_list("key", "shape"))
    requests.admission((key for key, _ in found if limits.name_of(key) in known), now)
    unknown = db.rows(AdmissionRequest).exclude(limit_name__in=known)
    gone = set(unknown.values_list("limit_name", flat=True).distinct())
    if gone:
        # The last job of a line that we do not know may have left room under keys that we do.
        ended = db.rows(LimitKey).filter(key__in=unknown.values("limit_key"))
        needs = (key for keys in ended.values_list("needs", flat=True) for key in keys or ())
        requests.admission((key for key in needs if limits.name_of(key) in known), now)

    released = 0
    for name, was in {(limits.name_of(key), shape) for key, shape in found}:
        if name not in known:
            gone.add(name)
        elif was != shapes[name]:
            same_keys = was[:8] == shapes[name][:8]
            leaving = ours - catalog.members[name] if same_keys else ours
            keys = db.rows(LimitKey).filter(_under(name, "key"), shape=was)
            released += (count := _release(Q(limit_key__in=keys.values("key"), name__in=leaving)))
            if count < db.BATCH:
                keys.update(shape=shapes[name])
    for name in gone:
        released += _release(_under(name, "limit_key") & Q(name__in=ours))
        # A job whose line stays, as an ordered one does, may wait for room under the limit.
        blocked = db.rows(Job).filter(_under(name, "blocked_by"), state="pending", stage="held")
        requests.admission(blocked.filter(name__in=ours).values_list("limit_key", flat=True), now)
    if gone:
        # Keep requests for a limit that this code does not define for at least an hour, since a
        # replica with newer code may define it.
        unknown.filter(~_has_jobs("limit_key"), at__lte=now - timedelta(hours=1)).delete()
    return released


def _under(name: str, column: str) -> Q:
    """Match the limit keys that are `name` or begin with `name:`.

    It compares with a range, since SQLite's LIKE would ignore case and would not use the index.
    """
    return Q(**{column: name}) | Q(**{f"{column}__gte": f"{name}:", f"{column}__lt": f"{name};"})


def _has_jobs(column: str) -> Exists:
    return Exists(db.rows(Job).filter(limit_key=OuterRef(column), state="pending"))


def _release(which: Q) -> int:
    waiting = changes.jobs().filter(which, state="pending", stage__in=["held", "later"])
    return sweeps.sweep(waiting, "freed from its old limit", lifecycle.unlimit)
