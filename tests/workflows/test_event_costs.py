"""Sending and receiving events reads a few rows for each, however many are waiting."""

from uuid import uuid4

import pytest
from django.db import connection

from django_zmsched.exceptions import InvalidOption
from django_zmsched.models import InboxItem
from django_zmsched.store import db
from django_zmsched.store.records import Awaited
from django_zmsched.store.workflows import inbox
from tests.support.costs import statements
from tests.support.rows import sql
from tests.support.threads import in_thread, uncommitted

SIZES = 50, 400
TABLE = InboxItem._meta.db_table


def rows_read():
    """Return a count that grows with each row of the inbox, or of its indexes, that is read."""
    if connection.vendor == "mysql":
        counters = sql("SHOW SESSION STATUS WHERE Variable_name RLIKE '^Handler_(read|icp_att)'")
        return sum(int(count) for _, count in counters)
    sql("SELECT pg_stat_force_next_flush()")
    [(count,)] = sql(
        "SELECT pg_stat_get_tuples_returned(%s::regclass) + "
        "sum(pg_stat_get_tuples_returned(indexrelid)) FROM pg_index WHERE indrelid = %s::regclass",
        *[TABLE] * 2,
    )
    return int(count)


def analyse():
    sql(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} {TABLE}")


@pytest.fixture
def no_autovacuum(transactional_db):
    """What autovacuum reads would be counted as ours."""
    if connection.vendor == "postgresql":
        sql(f"ALTER TABLE {TABLE} SET (autovacuum_enabled = false)")
    yield
    if connection.vendor == "postgresql":
        sql(f"ALTER TABLE {TABLE} RESET (autovacuum_enabled)")


def send(id, name="a", key=None):
    inbox.put(id, name, "1", key)


def receive(id, name):
    """Ask what the writer, housekeeping and a run ask about one event."""
    assert not inbox.is_over(id, [Awaited("any", "neither", 1, ["0 never", "z never"])])
    assert inbox.is_over(id, [Awaited("receive", name, 1, [name])])
    inbox.mark_received(inbox.first(id, [name]))


def rows_an_event(many, names, backlog, analysed):
    """Send `backlog` events and receive them, until `many` have passed."""
    id, before = uuid4(), rows_read()
    for start in range(0, many, backlog):
        batch = [f"name {n % names}" for n in range(start, start + backlog)]
        for name in batch:
            send(id, name)
        if analysed and start == 0:
            spent = rows_read()
            analyse()
            before += rows_read() - spent
        for name in batch:
            receive(id, name)
            assert backlog > 1 or not inbox.is_over(id, [Awaited("receive", name, 1, [name])])
    return (rows_read() - before) / many


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("analysed", [False, True])
@pytest.mark.parametrize("names", [1, 10_000])
@pytest.mark.parametrize("interleaved", [False, True])
def test_an_event_costs_the_same_among_few_and_many(no_autovacuum, interleaved, names, analysed):
    if connection.vendor == "postgresql" and connection.pg_version < 150000:
        pytest.skip("only PostgreSQL 15 and later can flush their statistics on demand")
    # A planner rightly reads the whole of a table that it knows to be a few pages long.
    others = (InboxItem(job_id=uuid4(), name="a", state="done") for _ in range(1000 * analysed))
    InboxItem.objects.bulk_create(others)
    few, many = (rows_an_event(n, names, 1 if interleaved else n, analysed) for n in SIZES)
    assert many < 20 and many < few + 3


def test_many_names_are_looked_up_together(db):
    id, names = uuid4(), [f"name {n}" for n in range(100)]
    for name in reversed(names):
        send(id, name)
    assert inbox.first(str(id), names).name == names[-1]
    assert {statements(lambda n=n: inbox.first(str(id), names[:n])) for n in (2, 100)} == {2}
    assert inbox.is_over(id, [Awaited("receive", "", 1, [f"a {n}"]) for n in range(999)]) is False
    assert inbox.is_over(id, [Awaited("any", "", 1, [*(f"a {n}" for n in range(999)), "name 1"])])


def test_a_send_takes_as_many_statements_behind_a_backlog(db, clock):
    id = uuid4()
    assert {statements(lambda: send(id)) for _ in range(100)} == {2}


@pytest.fixture
def small_cap(monkeypatch):
    monkeypatch.setattr(inbox, "MOST_EVENTS", 25)
    monkeypatch.setattr(inbox, "_MOST_UNCOUNTED", 10)


def fill(id):
    """Send events until one is refused, and return how many are waiting."""
    with pytest.raises(InvalidOption, match="takes no more"):
        for n in range(100):
            send(id, f"name {n % 3}")
    return inbox.unreceived(id).count()


def test_the_cap_is_exact_and_a_received_event_makes_room(db, small_cap):
    send(id := uuid4(), key="k")
    assert fill(id) == 25
    send(id, key="k")
    for _ in range(12):
        inbox.mark_received(inbox.unreceived(id).latest("id"))
    send(id, key="k")
    assert inbox.unreceived(id).count() == 13 and fill(id) == 25 and fill(uuid4()) == 25


@pytest.mark.django_db
def test_the_events_of_release_1_1_count_towards_the_cap(small_cap):
    send(id := uuid4())
    old = {"job_id": id, "name": "a", "state": "sent", "value_json": "1", "sent_at": db.now()}
    InboxItem.objects.bulk_create(InboxItem(**old) for _ in range(22))
    assert fill(id) == 25


@pytest.mark.only("postgresql", "mysql")
def test_senders_do_not_wait_for_each_other_and_the_next_count_finds_them_all(
    transactional_db, small_cap
):
    send(id := uuid4())
    with uncommitted(lambda: [send(id) for _ in range(5)]):
        in_thread(lambda: [send(id) for _ in range(5)]).result(30)
    assert fill(id) == 25
