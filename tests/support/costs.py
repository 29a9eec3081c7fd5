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
