"""PostgreSQL's statements that find ready jobs and claim them.

A "lane" here is the ready jobs of one name in one queue. The index keeps each lane together, in the
order in which its jobs are claimed.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from ....models import PausedQueue
from ...records import Claim, Wanted
from ...vendors import postgres_prepared
from ..sql import JOB
from .fragments import IN_LINE, NOW, first_of_each, pending, still

#: To claim n jobs, where n is at most this, we lock the first n jobs of each job name and take the
#: best n of them all. For so few, that is cheaper than the ordered merge in `_merging`.
FEW = 24
#: The most job names that one statement merges, since the server's parser recurses for each.
_MOST_MERGED = 2048

Statement = tuple[str, Mapping[str, Any]]

_READY = pending("ready")
_PAUSED = f"(SELECT name FROM {PausedQueue._meta.db_table})"
_LANES = f"RECURSIVE {first_of_each('lane', _READY, 'queue, name')}"
_PLACE = "ctid, priority, next_attempt_at, id"
_SIZE = "octet_length(payload_json) + coalesce(octet_length(metadata_json), 0) AS size"
# An enqueue that coalesces into a job locks it with FOR KEY SHARE, so that it cannot start yet.
# Only FOR UPDATE conflicts with that lock, so a weaker one here would claim the job anyway.
_LOCK = "FOR UPDATE SKIP LOCKED"

READY_NAMES = f"WITH {_LANES} SELECT queue, name FROM lane WHERE queue NOT IN {_PAUSED}"

#: Finds the oldest ready job of each queue and name, by comparing the first of each priority.
OLDEST_READY = f"""
WITH {_LANES} SELECT queue, name, (
    WITH RECURSIVE head AS (
        (SELECT priority, next_attempt_at FROM {_READY} AND queue = lane.queue AND name = lane.name
        ORDER BY {IN_LINE} LIMIT 1)
        UNION ALL
        SELECT following.* FROM head, LATERAL (
            SELECT priority, next_attempt_at FROM {_READY}
            AND queue = lane.queue AND name = lane.name AND priority < head.priority
            ORDER BY {IN_LINE} LIMIT 1
        ) following
    )
    SELECT min(next_attempt_at) FROM head
) FROM lane
"""


def _claim(locked: str) -> str:
    """Return SQL that claims jobs. `locked` is a query that must sort and lock those jobs."""
    return f"""
WITH claimed AS (
    UPDATE {JOB} SET
        state = 'running', token = token + 1, claim_id = %(claim_id)s, replica = %(replica)s,
        started_at = CASE WHEN %(to_run)s THEN {NOW} END,
        key_scope = CASE WHEN coalesce_key IS NULL THEN key_scope END
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM (
            SELECT ctid, sum(size) OVER (ORDER BY {IN_LINE} ROWS UNBOUNDED PRECEDING) - size
            FROM ({locked} LIMIT %(most)s) chosen
        ) line (ctid, bytes_ahead) WHERE bytes_ahead < %(most_bytes)s
    ))
    RETURNING priority, next_attempt_at, {", ".join(Claim._fields)}
)
SELECT id::text, {", ".join(Claim._fields[1:])} FROM claimed
ORDER BY priority DESC, next_attempt_at, claimed.id
"""


def _from_each(lanes: str) -> str:
    return _claim(f"""
        SELECT head.* FROM ({lanes}) lane, LATERAL (
            SELECT {_PLACE}, {_SIZE} FROM {_READY} AND queue = lane.queue AND name = lane.name
            ORDER BY {IN_LINE} LIMIT %(most)s {_LOCK}
        ) head
        WHERE lane.queue NOT IN {_PAUSED} ORDER BY {IN_LINE}""")


_FROM_NAMED = _from_each("SELECT %(queue)s::text AS queue, unnest(%(names)s::text[]) AS name")
_FROM_ANY = _from_each(f"""
    WITH {_LANES} SELECT queue, name FROM lane WHERE name = ANY(%(names)s::text[])
    AND coalesce(queue = ANY(%(only)s::text[]), true) AND queue <> ALL(%(but)s::text[])""")


@lru_cache(maxsize=32)
def _merging(lanes: int) -> str:
    """Return SQL that claims one queue's first jobs across several job names.

    `lanes` is the number of names. The statement merges their jobs in order, and so has to lock
    only the rows that it takes.
    """
    merged = " UNION ALL ".join(
        f"(SELECT {_PLACE} FROM {_READY} AND queue = %(queue)s AND name = %(name{n})s "
        f"ORDER BY {IN_LINE})"
        for n in range(lanes)
    )
    return _claim(f"""
        SELECT merged.*, size FROM ({merged} ORDER BY {IN_LINE}) merged, LATERAL (
            SELECT {_SIZE} FROM {JOB} WHERE ctid = merged.ctid AND {still("ready")} {_LOCK}
        ) locked
        WHERE %(queue)s NOT IN {_PAUSED}""")


def from_queue(connection: Any, queue: str, names: Sequence[str], most: int) -> Statement:
    if most <= FEW or not 1 < len(names) <= _MOST_MERGED:
        most = most if len(names) == 1 else min(most, FEW)
        return _FROM_NAMED, {"queue": queue, "names": _texts(names), "most": most}
    # Pad the names to a power of two with NULLs, so that a few prepared statements serve all cases.
    padded = postgres_prepared.is_allowed(connection)
    lanes = 1 << (len(names) - 1).bit_length() if padded else len(names)
    each = {f"name{n}": name for n, name in zip_longest(range(lanes), names)}
    return _merging(lanes), {"queue": queue, "most": most, **each}


def from_any_queue(wanted: Wanted, most: int) -> Statement:
    names, only, but = wanted
    queues = {"only": None if only is None else _texts(only), "but": _texts(but)}
    return _FROM_ANY, {**queues, "names": _texts(names), "most": most}


def _texts(values: Collection[str]) -> str:
    """Format the values as a PostgreSQL array literal. The driver is slower at adapting a list."""
    quoted = (each.replace("\\", "\\\\").replace('"', '\\"') for each in values)
    return "{" + ",".join(f'"{each}"' for each in quoted) + "}"
