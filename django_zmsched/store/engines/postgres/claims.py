"""PostgreSQL's statements that find ready jobs and claim them.

A "lane" here is the ready jobs of one name in one queue. The index keeps each lane together, in the
order in which its jobs are claimed.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from ....models import PausedQueue
from ....models.jobs import CLAIMABLE
from ....models.schema import TRANSACTION_ID
from ... import db
from ...records import Claim, Place, Wanted
from ...vendors import postgres_prepared
from ...vendors.postgres_calls import texts
from ..sql import JOB
from .fragments import IN_LINE, NOW, first_of_each, pending, still

#: To claim n jobs, where n is at most this, we lock the first n jobs of each job name and take the
#: best n of them all. For so few, that is cheaper than the ordered merge in `_merging`.
FEW = 24
#: The most job names that one statement merges, since the server's parser recurses for each.
MOST_MERGED = 2048

Statement = tuple[str, Mapping[str, Any]]

_READY = pending("ready")
PAUSED = f"(SELECT name FROM {PausedQueue._meta.db_table})"
_LANES = f"RECURSIVE {first_of_each('lane', _READY, 'queue, name')}"
PLACE = "ctid, priority, next_attempt_at, id"
SIZE = "octet_length(payload_json) + coalesce(octet_length(metadata_json), 0) AS size"
# An enqueue that coalesces into a job locks it with FOR KEY SHARE, so that it cannot start yet.
# Only FOR UPDATE conflicts with that lock, so a weaker one here would claim the job anyway.
LOCK = "FOR UPDATE SKIP LOCKED"

_IN_QUEUE = f"{_READY} AND queue = %(queue)s"
_IN_TURN = pending("turn")
_FAIR_LANES = first_of_each("fair", _IN_TURN, "queue, name")
#: Each row is a queue, a name, and whether that name's jobs have fair keys.
READY_NAMES = f"""WITH {_LANES}, {_FAIR_LANES} SELECT * FROM (
    SELECT queue, name, false FROM lane UNION ALL SELECT queue, name, true FROM fair
) every WHERE queue NOT IN {PAUSED}"""
FAIR_NAMES = f"WITH RECURSIVE {_FAIR_LANES} SELECT queue, name FROM fair"
READY_NAMES_IN_QUEUE = f"""WITH RECURSIVE {first_of_each("lane", _IN_QUEUE, "name")},
{first_of_each("fair", f"{_IN_TURN} AND queue = %(queue)s", "name")}
SELECT %(queue)s::text, * FROM (
    SELECT name, false FROM lane UNION ALL SELECT name, true FROM fair
) every WHERE %(queue)s NOT IN {PAUSED}"""
#: The columns of a `Place`.
CHOICE = f"-priority AS rank, next_attempt_at, id::text AS hex, {SIZE}, " + ", ".join(
    Place._fields[4:]
)
#: By whether to leave out the jobs that are locked.
FIRST_READY = {
    free: f"""WITH lane AS (SELECT unnest(%(names)s::text[]) AS name)
    SELECT head.* FROM lane, LATERAL (
        SELECT {CHOICE} FROM {_IN_QUEUE} AND name = lane.name
        ORDER BY {IN_LINE} LIMIT %(most)s {LOCK * free}
    ) head"""
    for free in (False, True)
}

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


def claiming(locked: str) -> str:
    """Return SQL that claims jobs. `locked` is a query that must sort and lock those jobs."""
    return f"""
WITH claimed AS (
    UPDATE {JOB} SET
        state = 'running', token = token + 1, claim_id = %(claim_id)s, replica = %(replica)s,
        started_at = CASE WHEN %(to_run)s THEN {NOW} END,
        key_scope = CASE WHEN coalesce_key IS NULL AND debounce_key IS NULL THEN key_scope END,
        stamp = CASE WHEN limit_key IS NOT NULL THEN {TRANSACTION_ID} END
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
    return claiming(f"""
        SELECT head.* FROM ({lanes}) lane, LATERAL (
            SELECT {PLACE}, {SIZE} FROM {_READY} AND queue = lane.queue AND name = lane.name
            ORDER BY {IN_LINE} LIMIT %(most)s {LOCK}
        ) head
        WHERE lane.queue NOT IN {PAUSED} ORDER BY {IN_LINE}""")


_FROM_NAMED = _from_each("SELECT %(queue)s::text AS queue, unnest(%(names)s::text[]) AS name")
_FROM_ANY = _from_each(f"""
    WITH {_LANES} SELECT queue, name FROM lane WHERE name = ANY(%(names)s::text[])
    AND coalesce(queue = ANY(%(only)s::text[]), true) AND queue <> ALL(%(but)s::text[])""")

CHOSEN = claiming(f"""
    SELECT head.* FROM unnest(%(ids)s::uuid[]) wanted (job), LATERAL (
        SELECT {PLACE}, 0 AS size FROM {JOB} WHERE id = wanted.job AND {still(*CLAIMABLE)} {LOCK}
    ) head""")


@lru_cache(maxsize=32)
def _merging(lanes: int) -> str:
    """Return SQL that claims one queue's first jobs across several job names.

    `lanes` is the number of names. The statement merges their jobs in order, and so has to lock
    only the rows that it takes.
    """
    merged = " UNION ALL ".join(
        f"(SELECT {PLACE} FROM {_READY} AND queue = %(queue)s AND name = %(name{n})s "
        f"ORDER BY {IN_LINE})"
        for n in range(lanes)
    )
    return claiming_merged(f"{merged} ORDER BY {IN_LINE}")


def claiming_merged(merged: str) -> str:
    """Return SQL that claims the first jobs of a sorted query, and locks none of the others."""
    return claiming(f"""
        SELECT merged.*, size FROM ({merged}) merged, LATERAL (
            SELECT {SIZE} FROM {JOB} WHERE ctid = merged.ctid AND {still("ready")} {LOCK}
        ) locked
        WHERE %(queue)s NOT IN {PAUSED}""")


def padded(connection: Any, count: int) -> int:
    """Round the parts of a merge up to a power of two, so that a few prepared statements do."""
    return 1 << (count - 1).bit_length() if postgres_prepared.is_allowed(connection) else count


def from_queue(connection: Any, queue: str, names: Sequence[str], most: int) -> Statement:
    if most <= FEW or not 1 < len(names) <= MOST_MERGED:
        most = most if len(names) == 1 else min(most, FEW)
        return _FROM_NAMED, {"queue": queue, "names": texts(names), "most": most}
    lanes = padded(connection, len(names))
    each = {f"name{n}": name for n, name in zip_longest(range(lanes), names)}
    return _merging(lanes), {"queue": queue, "most": most, **each}


def from_any_queue(wanted: Wanted, most: int) -> Statement:
    names, only, but = wanted
    queues = {"only": None if only is None else texts(only), "but": texts(but)}
    return _FROM_ANY, {**queues, "names": texts(names), "most": most}


def may_be_cut_short(claimed: Sequence[Claim]) -> bool:
    """Whether a claim may have stopped at its limit in bytes, and so left jobs behind."""
    # We know only the characters, so assume the worst: 4 bytes for each.
    size = 4 * sum(len(each.payload_json) + len(each.metadata_json or "") for each in claimed)
    return size >= db.BATCH_BYTES
