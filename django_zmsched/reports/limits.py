"""Lists limit keys with their sizes, and reads the limit key that an operator has typed."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Min, Q, QuerySet
from django.utils.translation import gettext as _

from ..common import values
from ..declare import limits, registry
from ..declare.limits import Filing, LimitSpec
from ..exceptions import InvalidOption
from ..models import Job, LimitKey, LimitSize
from ..store import db
from ..store.limits import sizes
from .jobs import containing


@dataclass
class KeyReport:
    key: str
    #: The size that holds, and the one in the code. Either is "" if it is not known.
    policy: str = ""
    declared: str = ""
    size: LimitSize | None = None
    running: int = 0
    held: int = 0
    held_since: datetime | None = None

    @property
    def is_declared(self) -> bool:
        return limits.name_of(self.key) in registry.project().limits

    def as_dict(self) -> dict[str, Any]:
        return {e: getattr(self, e) for e in ("key", "policy", "running", "held", "held_since")}


def busiest_keys(most: int = 50) -> list[KeyReport]:
    limited = db.rows(Job).filter(limit_key__isnull=False)
    held, running = Counter[str](), Counter[str]()
    since: dict[str, datetime] = {}
    for key, count, first in _by_key(limited.filter(state="pending", stage="held"), most):
        held[key] += count
        since[key] = min(first, since.get(key, first))
    for state in ("running", "published"):
        for key, count, _first in _by_key(limited.filter(state=state), None):
            running[key] += count
    keys = [*dict.fromkeys(key for counts in (held, running) for key, _n in counts.most_common())]
    found = reports(keys[:most])
    for each in found:
        each.running, each.held = running[each.key], held[each.key]
        each.held_since = since.get(each.key)
    return found


def _by_key(jobs: QuerySet[Job], most: int | None) -> Iterator[tuple[str, int, datetime]]:
    """Yield counts of jobs and their earliest times. A job counts under each of its limit keys."""
    columns = ["limit_key"]
    # Telling the keys of each job apart is slower, and is needed only where some key is shared.
    has_tracks = jobs.filter(limit_key__lt=chr(ord(limits.INTERNAL) + 1)).exists()
    if has_tracks or db.rows(LimitKey).filter(sharing__isnull=False).exists():
        columns, most = [*columns, "limit_keys_json"], None
    counted = jobs.values_list(*columns).annotate(count=Count("*"), first=Min("next_attempt_at"))
    for *filing, count, first in counted.order_by("-count")[:most]:
        keys = Filing(*filing).keys
        yield from ((key, count, first) for key in keys if not limits.is_internal(key))


def reports(keys: Collection[str]) -> list[KeyReport]:
    rows, own_sizes = db.rows(LimitKey).only("policy", "resized").in_bulk(keys), sizes.of(keys)
    found = [KeyReport(key, size=own_sizes.get(key)) for key in keys]
    for each in found:
        if row := rows.get(each.key):
            each.policy, each.declared = row.resized or row.policy, row.policy
        limit = registry.project().limits.get(limits.name_of(each.key))
        if limit and (each.size or (row and row.resized)):  # No replica may have seen it yet.
            each.policy, each.declared = sizes.apply(limit, each.size).policy, limit.policy
        elif each.size and not row:
            each.policy = sizes.apply(LimitSpec(each.key), each.size).policy
    return found


def resized_keys(search: str) -> QuerySet[Any]:
    own = db.rows(LimitSize).filter(containing("key", search) if search else Q())
    return own.order_by("key").values_list("key", flat=True)


def read_key(name: str, key: str = "") -> tuple[LimitSpec, str]:
    """Return the limit and the limit key for a name and a key, or for both as in "tenant:7"."""
    if not key.strip():
        name, _colon, key = name.partition(":")
    known, name = registry.project().limits, values.name(name, "the limit")
    alike = [each for each in known if each.casefold() == name.casefold()]
    if name not in known and len(alike) != 1:
        raise InvalidOption(f"no limit is named {name!r}{values.suggestion(name, known)}")
    limit = known.get(name) or known[alike[0]]
    return limit, sizes.limit_key(limit, key.strip())


def resize(limit: LimitSpec, key: str, running: object, rate: object) -> str:
    """Give the key a size, and say what has happened."""
    facts = {"key": key, "size": sizes.store(limit, key, running, rate).policy, "was": limit.policy}
    # No sentence begins with the key, since the admin would give it a capital letter.
    text: str = _("The key %(key)s now has %(size)s, in place of the code's %(was)s.") % facts
    if limit.key and not db.rows(LimitKey).filter(pk=key).exists():
        text += " " + _("No job has had this key in the last hour. Keys are exact in letter case.")
    return text


def reset(key: str) -> tuple[bool, str]:
    """Take the key's own size away, and return whether it had one, with a sentence to say so."""
    if sizes.remove(key):
        return True, _("The key %s is back to the size in the code.") % key
    return False, _("The key %s has no size of its own.") % key
