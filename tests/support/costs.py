"""Counting statements, as a loop sends them."""

from contextlib import contextmanager

from django.test.utils import CaptureQueriesContext

from django_zmsched.store import connections, db
from tests.support.threads import in_thread


@contextmanager
def queries():
    statements = []
    with CaptureQueriesContext(db.connection()) as captured:
        yield statements
    statements += [each["sql"] for each in captured if "SAVEPOINT" not in each["sql"]]


def in_a_loop(function):
    return in_thread(lambda: connections.install("loop", 60) and function()).result(60)


def statements(function):
    with queries() as sent:
        function()
    return len(sent)


def rows_read(function):
    """Count the rows and index entries, live or dead, that PostgreSQL reads for this thread."""

    def so_far():
        db.execute("SELECT pg_stat_force_next_flush()")
        with db.connection().cursor() as cursor:
            cursor.execute(
                "SELECT (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes) "
                "+ (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)"
            )
            return int(cursor.fetchone()[0])

    before = so_far()
    function()
    return so_far() - before
