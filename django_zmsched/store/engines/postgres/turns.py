"""PostgreSQL's statements that find the fair keys with claimable jobs, and their first jobs."""

from .claims import LOCK, SIZE
from .fragments import pending

_NAMES = "lane AS (SELECT unnest(%(names)s::text[]) AS name)"
_OF_NAME = f"{pending('turn')} AND queue = %(queue)s AND name = lane.name"
_AT_LEVEL = f"{_OF_NAME} AND priority = %(priority)s"
#: The columns of an `Entrant`.
ENTRANT = f"fair_key, next_attempt_at, id::text AS hex, {SIZE}"

TOP_LEVEL = f"""WITH {_NAMES} SELECT max((
    SELECT priority FROM {_OF_NAME} AND priority < %(below)s::bigint ORDER BY priority DESC LIMIT 1
)) FROM lane"""


def _keys(start: str, goes_on: str) -> str:
    """Return a query for a name's fair keys, which takes one index lookup for each."""
    first = f"SELECT fair_key FROM {_AT_LEVEL} AND {{}} ORDER BY fair_key LIMIT 1"
    return f"""(WITH RECURSIVE ring AS (
        ({first.format(start)}) UNION ALL
        SELECT following.* FROM ring, LATERAL (
            {first.format(f"fair_key > ring.fair_key AND {goes_on}")}
        ) following
    ) SELECT fair_key FROM ring)"""


_BEFORE = "fair_key <= %(after)s"
FAIR_KEYS = f"""WITH {_NAMES} SELECT fair_key, name FROM lane, LATERAL (
    {_keys("fair_key > %(after)s", "true")} UNION ALL {_keys(_BEFORE, _BEFORE)} LIMIT %(most)s
) ring"""

#: By whether to leave out the jobs that are locked.
FIRST_IN_TURN = {
    free: f"""WITH lane AS (
        SELECT * FROM unnest(%(keys)s::text[], %(names)s::text[]) given (key, name)
    ) SELECT head.* FROM lane, LATERAL (
        SELECT {ENTRANT} FROM {_AT_LEVEL} AND fair_key = lane.key
        ORDER BY next_attempt_at, id LIMIT %(each)s {LOCK * free}
    ) head"""
    for free in (False, True)
}
