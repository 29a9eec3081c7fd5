"""Asks PostgreSQL who holds vacuum back, in ways that are open to a role with no privileges.

Of another role's session, such a role sees the pid, role, database, application name and
transaction ids. It does not see the kind of process, the client's address or any time.
"""

from datetime import datetime, timedelta
from typing import Any

from ...models import Replica, Sample
from .base import Hold, Landmark, SnapshotHolder, rows

_HOLDS = """
WITH sessions AS (
    SELECT *,
        -- A transaction that has written holds back every database, and a reader only its own.
        -- A standby's feedback arrives in a session that has no database.
        CASE WHEN datname = current_database() OR datid IS NULL THEN backend_xmin END AS reads_from
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid()
        -- Autovacuum has no role, and a parallel worker only shares its leader's snapshot.
        AND usesysid IS NOT NULL AND leader_pid IS NULL
        AND backend_type IS DISTINCT FROM 'autovacuum worker'
        AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
)
SELECT CASE WHEN datid IS NULL THEN 'standby' ELSE 'session' END,
    pid, usename::text, datname::text, application_name, host(client_addr), NULL,
    extract(epoch FROM clock_timestamp() - xact_start), backend_xid::text,
    CASE WHEN backend_xid IS NULL OR age(reads_from) > age(backend_xid)
        THEN reads_from ELSE backend_xid END::text
FROM sessions WHERE backend_xid IS NOT NULL OR reads_from IS NOT NULL
UNION ALL
-- A slot's catalog_xmin is left out, since it keeps only the rows of the system's own tables.
SELECT 'slot', pid, usename::text, NULL, application_name, host(client_addr), slot_name::text,
    NULL, NULL, slot.xmin::text
FROM pg_replication_slots slot LEFT JOIN sessions ON pid = active_pid WHERE slot.xmin IS NOT NULL
UNION ALL
SELECT 'prepared', NULL, owner::text, database::text, NULL, NULL, gid,
    extract(epoch FROM clock_timestamp() - prepared), transaction::text, transaction::text
FROM pg_prepared_xacts
"""
# A row's system column `xmin` is the id of the transaction that last wrote it. A sample was last
# written at some time in its minute.
_LANDMARKS = f"""
SELECT sample.* FROM unnest(%s::timestamptz[]) probe, LATERAL (
    SELECT xmin::text, minute + interval '1 minute', 60 FROM {Sample._meta.db_table}
    WHERE minute <= probe ORDER BY minute DESC LIMIT 1
) sample
UNION ALL (
    SELECT xmin::text, minute + interval '1 minute', 60 FROM {Sample._meta.db_table}
    ORDER BY minute LIMIT 1
)
UNION ALL SELECT xmin::text, beat_at, 0 FROM {Replica._meta.db_table}
"""
#: How long ago the samples that are read were written: from a minute to two days, each a fifth
#: more than the last. So the cost does not grow with the number of samples.
_PROBES = [timedelta(minutes=each) for each in sorted({0, *(int(1.2**n) for n in range(45))})]
_PRESENT = """
SELECT txid_snapshot_xmax(txid_current_snapshot()),
    has_function_privilege('pg_control_checkpoint()', 'EXECUTE')
"""
_CHECKPOINT = """
SELECT split_part(next_xid, ':', 2), extract(epoch FROM clock_timestamp() - checkpoint_time)
FROM pg_control_checkpoint()
"""


def holds(connection: Any) -> list[Hold]:
    found = rows(connection, _HOLDS)
    writers = {own for *_, own, _ in found}
    # Every snapshot reaches back to the oldest transaction that is still writing, so even a query
    # that has just begun looks as old as that. Blame the writer, unless a start is known.
    return [
        Hold(SnapshotHolder(*whose), None if seconds is None else float(seconds), int(oldest))
        for *whose, seconds, own, oldest in found
        if seconds is not None or oldest == own or oldest not in writers
    ]


def landmarks(connection: Any, now: datetime) -> list[Landmark]:
    written = rows(connection, _LANDMARKS, [[now - each for each in _PROBES]])
    found = [
        Landmark(int(xid), max(0, (now - at).total_seconds()), slack) for xid, at, slack in written
    ]
    [(next_xid, may_read_checkpoint)] = rows(connection, _PRESENT)
    found.append(Landmark(next_xid, 0))
    # While no job runs, no sample is written. The last checkpoint then tells a standby that is a
    # few seconds behind from one that is stuck. Its time is in whole seconds.
    for xid, seconds in rows(connection, _CHECKPOINT) if may_read_checkpoint else ():
        found.append(Landmark(int(xid) - 1, max(0, float(seconds) - 1), 1))
    return found
