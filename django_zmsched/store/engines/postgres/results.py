import json
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter

from ....declare.limits import TRACKS, LimitSpec, is_track, name_of, track_name
from ....models import LimitKey
from ... import db
from ...transitions import Transition
from ...vendors.postgres_calls import array, fetch
from ..sql import JOB, set_done, tell_bookmarks
from .fragments import NOW, REQUEST_ADMISSION
from .stages import IN_USE_STATES, let_through

_SET_DONE = set_done(
    attempts="attempts + 1",
    now=NOW,
    result="success.result",
    progress="success.progress",
    detail="success.detail",
    dedupe_seconds="coalesce(success.seconds, 0)",
)
# The LATERAL subquery below filters by id alone, or the planner might use an index on `state`.
_DONE = f"""done AS (UPDATE {JOB} job SET {_SET_DONE}, {tell_bookmarks(NOW)},
    kept_until = {NOW} + success.kept * interval '1 second'
FROM ROWS FROM (
    unnest(%(ids)s::uuid[]), unnest(%(tokens)s::int[]), unnest(%(claim_ids)s::bigint[]),
    json_array_elements_text(%(results)s::json), json_array_elements_text(%(progresses)s::json),
    json_array_elements_text(%(details)s::json), unnest(%(seconds)s::bigint[]),
    unnest(%(checkpoints)s::int[]), unnest(%(running)s::int[]), unnest(%(kept)s::float8[])
) WITH ORDINALITY AS success (
    id, token, claim_id, result, progress, detail, seconds, checkpoints, running, kept, place
), LATERAL (
    SELECT ctid, token, claim_id, state, checkpoints FROM {JOB} WHERE id = success.id
    LIMIT 1 FOR UPDATE SKIP LOCKED
) held
WHERE job.ctid = held.ctid AND held.state = 'running'
    AND held.token = success.token AND held.claim_id = success.claim_id
    AND coalesce(held.checkpoints, 0) = coalesce(success.checkpoints, 0)
RETURNING success.place, success.running, job.limit_key)"""
_MISSED = """
SELECT place FROM generate_series(1, %(count)s) place WHERE place NOT IN (SELECT place FROM done)
"""
COMPLETE = f"WITH {_DONE} {_MISSED}"


@cache
def _complete_and_pass_on(*, ordered: bool, by_spans: bool) -> str:
    """Return SQL that makes jobs done, and makes as many jobs ready under the same limit keys.

    That needs no lock on the `LimitKey` row, since the number of jobs that count against the limit
    never grows. If a finished job is not replaced, as when the limit was lowered, the statement
    adds an `AdmissionRequest`, which has housekeeping check that limit key.
    """
    own = f"SELECT FROM {JOB} WHERE limit_key = freed.limit_key"
    in_use = " + ".join(f"(SELECT count(*) FROM ({own} AND {e}) in_use)" for e in IN_USE_STATES)
    by_code = f"greatest(0, jobs + least(0, running - ({in_use})))"
    if by_spans:
        # That count would read dead entries. But a key has our policy only while it is within it.
        policy = "'ordered'" if ordered else "'running=' || running"
        by_code = f"CASE WHEN own.policy = {policy} THEN jobs ELSE 0 END"
    keys = LimitKey._meta.db_table
    rooms = f"""
        SELECT limit_key, CASE
            WHEN own.passes_on IS NULL THEN {by_code}
            WHEN own.passes_on AND NOT EXISTS (
                SELECT FROM jsonb_array_elements_text(own.needs) need
                WHERE (SELECT passes_on FROM {keys} WHERE key = need LIMIT 1) IS NOT TRUE
            ) THEN jobs ELSE 0
        END AS wanted
        FROM freed LEFT JOIN LATERAL (
            SELECT policy, needs, passes_on FROM {keys} WHERE key = limit_key LIMIT 1
        ) own ON true WHERE running > 0"""
    return f"""
WITH {_DONE}, freed AS (
    SELECT limit_key, count(*) AS jobs, min(running) AS running FROM done
    WHERE limit_key IS NOT NULL GROUP BY limit_key
), admitted AS ({let_through(rooms, ordered=ordered, by_spans=by_spans)}
), requested AS ({REQUEST_ADMISSION} FROM (
    SELECT limit_key FROM done WHERE limit_key IS NOT NULL
    EXCEPT ALL SELECT limit_key FROM admitted
) unused RETURNING 0 AS place)
(SELECT place FROM requested LIMIT 1) UNION ALL {_MISSED}"""


_CLAIMED = ("id", "token", "claim_id", "dedupe_key", "checkpoints", "limit_key")
_WRITTEN = attrgetter("claim", "result_json", "progress_json", "detail_json")
_KEEP = attrgetter("spec.keep")
_TRACK = LimitSpec(TRACKS, running=1)


def limit_to_pass_on(done: Transition) -> LimitSpec | None:
    """Return the job's limit if a waiting job may take its place as soon as it is done."""
    # That is never so under a rate limit, which counts starts over time and not running jobs.
    own, line = done.spec.limits, done.claim.limit_key
    if not (own and line) or any(limit.rate for limit in own):
        return None
    if is_track(line):  # Its keys' `LimitKey` rows say whether it may.
        return _TRACK if name_of(line) == track_name(own) else None
    # Under an ordered limit among several, the next job may need room under other keys.
    return own[0] if own[0].name == name_of(line) and not done.claim.limit_keys_json else None


def complete(
    done: Sequence[Transition], spans: Mapping[str, str], *, ordered: bool, passes_on: bool
) -> tuple[list[Transition], bool]:
    """Make jobs done in one statement.

    Returns the items of `done` that it skipped, and whether it added an `AdmissionRequest`, which
    asks housekeeping to check a limit. `spans` has the parameters for bookmarks, if any are used.
    """
    claims, results, progresses, details = zip(*map(_WRITTEN, done), strict=True)
    columns = {name: [*map(attrgetter(name), claims)] for name in _CLAIMED}
    has_keys, limits = any(columns["dedupe_key"]), map(limit_to_pass_on, done if passes_on else ())
    kept = [] if {*map(_KEEP, done)} == {None} else [each.kept_seconds for each in done]
    params = {
        **spans,
        "kept": array(["NULL" if each is None else each for each in kept]),
        "now": db.injected_now(),
        "count": len(done),
        "ids": array(columns["id"]),
        "tokens": array(columns["token"]),
        "claim_ids": array(columns["claim_id"]),
        # The server pads short arrays with NULLs, so a column that no job uses is sent empty.
        "seconds": array([each.dedupe_seconds for each in done] if has_keys else []),
        "checkpoints": array(
            [each or 0 for each in columns["checkpoints"]] if any(columns["checkpoints"]) else []
        ),
        "results": json.dumps(results if any(results) else []),
        "progresses": json.dumps(progresses if any(progresses) else []),
        "details": json.dumps(details if any(details) else []),
        "running": array([1 if ordered else each.running if each else 0 for each in limits]),
    }
    sql = COMPLETE
    if any(columns["limit_key"]):
        sql = _complete_and_pass_on(ordered=ordered, by_spans=bool(spans))
    places = [place for (place,) in fetch(db.connection(), sql, params, often=True)]
    return [done[place - 1] for place in places if place], 0 in places
