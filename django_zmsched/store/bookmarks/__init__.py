"""Keeps scans cheap while an old snapshot stops PostgreSQL from removing dead rows.

Each job that passes leaves dead entries in the indexes of waiting rows. While a snapshot that could
still see them is open, a scan from the head of such an index has to read them all. So a replica
then remembers in which short spans of each index the live entries lie, and reads only those.

Rows also arrive behind those spans, as when a job is handed back or its transaction commits late.
So every write that makes a row wait stamps it with the id of its transaction. A look reads the rows
of the transactions that have ended since the last look, and adds spans for them. After a look,
every row that was waiting at that moment is in a span.
"""
