"""The limits that a replica's code declares, as admission needs to look them up."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...declare import limits
from ...declare.limits import DEBOUNCE, LimitSpec


class Catalog:
    def __init__(self, limits_of: Mapping[str, Sequence[LimitSpec]]) -> None:
        """`limits_of` maps the name of each job in the code to its limits."""
        self.limits_of = limits_of
        #: By name: every limit, and a limit with no size for each name of a track.
        self.by_name = {DEBOUNCE.name: DEBOUNCE}
        #: By the name of a limit or a track: the jobs that may wait in its lines.
        self.members: dict[str, set[str]] = defaultdict(set, {DEBOUNCE.name: set(limits_of)})
        # A job in an ordered line may need room under other limits, which a deploy can change too.
        partners = defaultdict(list)
        for job, own in sorted(limits_of.items()):
            self.by_name |= {limit.name: limit for limit in own}
            track = limits.track_name(tuple(own))
            if len(own) == 1 or (own and own[0].ordered):
                self.members[own[0].name].add(job)
            if own and not own[0].ordered:
                self.by_name[track] = LimitSpec(track)
                self.members[track].add(job)
            elif len(own) > 1:
                partners[own[0].name].append((job, track))
            if own:
                partners[DEBOUNCE.name].append((job, track))
        #: By name: a hash of the limit's `key` option, and one of the jobs that wait in its lines.
        #: `redeploys` compares these with the stored ones, to notice that a deploy changed either.
        self.shapes = {
            name: _hash(name if limits.is_track(name) else limit.key and limit.key.text)
            + _hash([*sorted(self.members[name] if limit != DEBOUNCE else ()), *partners[name]])
            for name, limit in self.by_name.items()
        }

    def still_has(self, job: str, limit_key: str) -> bool:
        """Whether a job is still under a key that it was stored with. One that we lack may be."""
        own, name = self.limits_of.get(job), limits.name_of(limit_key)
        return own is None or any(limit.name == name for limit in (*own, DEBOUNCE))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
