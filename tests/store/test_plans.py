"""PostgreSQL's own statements read about as many rows as they change, whatever it knows."""

from dataclasses import replace
from datetime import timedelta

import pytest

from django_zmsched import Limit, batch, enqueue_many
from django_zmsched.declare import limits
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.declare.prepared import Prepared
from django_zmsched.models import Job
from django_zmsched.store import batches, db, engines
from django_zmsched.store.jobs import claims, promotion, results, sweeps
from django_zmsched.store.records import Wanted
from django_zmsched.store.transitions import DONE, Transition
from django_zmsched.store.vendors import postgres_calls, postgres_prepared
from django_zmsched.store.workflows import children
from tests.app.tasks import record
from tests.support.costs import in_a_loop

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.django_db(transaction=True)]
NAMES = [f"name {n}" for n in range(40)]
LIMITS = [
    limits.read(each, "limit") for each in (Limit("two", running=2), Limit("book", ordered=True))
]


def fill(many):
    """So many of each kind that a statement has no use for, and of each that it has."""
    soon = timedelta(microseconds=1)
    kinds = [
        {"name": NAMES[0], "delay": timedelta(hours=1), "priority": 9},
        {"name": NAMES[0], "delay": soon},
        {"name": "unknown", "priority": 9},
        {"name": NAMES[0], "queue": "other"},
        *({"name": each.name, "limit_key": each.name} for each in LIMITS),
    ]
    enqueue_many(Prepared(payload_json="{}", **kind) for kind in kinds for _ in range(many))
    enqueue_many(Prepared(NAMES[n % len(NAMES)], "{}") for n in range(many + 200))
    enqueue_many([Prepared("lone", "{}", queue="lone", delay=soon)])


def done(claimed, limit=None):
    return [
        Transition(each, replace(spec_of(record), limits=(limit,) * bool(limit)), DONE)
        for each in claimed
    ]


def work(note):
    def claim(names, most):
        return claims.claim("replica", "default", names, most)

    note("what is ready", claims.ready_names)
    note("one name", lambda: claim(NAMES[:1], 3))
    taken = note("many names", lambda: claim(NAMES, 100))
    note("done", lambda: results.complete(done(taken)))
    note("by time", lambda: promotion._promote(db.now(), 1))
    note("lines", lambda: promotion._priorities_due(db.now()))
    note("by queue", lambda: promotion._promote(db.now(), 10, ("lone", 0)))
    note("arrivals", lambda: claims.claim_arrivals("replica", Wanted(["lone"], ["lone"], []), 8))
    for limit in LIMITS:
        note(
            "admitted",
            lambda one=limit: engines.current().admit({one.name: 1}, ordered=one.ordered),
        )
        ended = done(claim([limit.name], 1), limit)
        note("passed on", lambda ended=ended: results.complete(ended))


def most_rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([round(own), *map(most_rows_read, plan.get("Plans", []))])


@pytest.mark.parametrize("planned", ["while nearly empty", "blind", "analysed", "unprepared"])
def test_each_statement_reads_only_what_it_needs(monkeypatch, planned):
    fetch, last, read = postgres_calls._fetch, [], {}

    def explain_first(connection, sql, params):
        db.execute("BEGIN")
        [[[found]]] = fetch(connection, f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", params)
        db.execute("ROLLBACK")
        last.append(most_rows_read(found["Plan"]))
        return fetch(connection, sql, params)

    def note(step, function):
        result = function()
        read[step] = max(read.get(step, 0), last.pop())
        return result

    def scene():
        if planned == "while nearly empty":
            db.execute(f"VACUUM ANALYZE {Job._meta.db_table}")
            fill(3), work(lambda step, function: function())
        fill(2000)
        if planned in ("analysed", "unprepared"):
            db.execute(f"ANALYZE {Job._meta.db_table}")
        if planned == "unprepared":
            postgres_prepared.forbid(db.connection())
        monkeypatch.setattr(postgres_calls, "_fetch", explain_first)
        work(note)

    in_a_loop(scene)
    most = {"what is ready": 50, "arrivals": 50, "many names": 100, "done": 100}
    assert {step: rows for step, rows in read.items() if rows > most.get(step, 10)} == {}
    assert len(read) == 10


@pytest.mark.parametrize("analysed", ["before any had finished", "afterwards"])
def test_housekeeping_reads_no_finished_jobs(analysed):
    """It looks after each write of results while the last members of a batch run."""
    read = []

    def explain_first(execute, sql, params, *rest):
        settings, select, query = sql.partition("SELECT")
        explain = f"{settings} EXPLAIN (ANALYZE, FORMAT JSON) {select}{query}"
        with db.connection().connection.cursor() as cursor:
            cursor.execute(explain, params)
            while cursor.description is None:
                cursor.nextset()
            read.append(most_rows_read(cursor.fetchone()[0][0]["Plan"]))
        return execute(sql, params, *rest)

    def scene():
        db.execute(f"TRUNCATE {Job._meta.db_table} CASCADE")
        batch(Prepared("name", "{}") for _ in range(5000))
        db.execute(f"ANALYZE {Job._meta.db_table}")
        results.complete(done(claims.claim("replica", "default", ["name"], 3000)))
        children.deliver(db.now()), claims.claim("replica", "default", ["name"], 2000)
        if analysed == "afterwards":
            db.execute(f"ANALYZE {Job._meta.db_table}")
        with db.connection().execute_wrapper(explain_first):
            assert batches.follow_notices(sweeps.agenda().now) == 0

    in_a_loop(scene)
    assert len(read) == 3 and max(read) == 1


def test_a_session_that_has_lost_its_statements_goes_on_without(transactional_db):
    def scene():
        claims.ready_names(), db.execute("DEALLOCATE ALL")
        return claims.ready_names()

    enqueue_many([Prepared("name", "{}")])
    assert in_a_loop(scene) == {"default": (["name"], [])}
