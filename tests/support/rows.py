"""Rows that misbehave."""

from contextlib import contextmanager

from django.db import connection

from django_zmsched.models import Job


def sql(statement, *params):
    with connection.cursor() as cursor:
        cursor.execute(statement, params or None)
        return cursor.fetchall() if cursor.description else None


def corrupt(job, column, literal):
    """Store an SQL literal that Django would never write."""
    sql(f"UPDATE {Job._meta.db_table} SET {column} = {literal} WHERE id = '{job.id.hex}'")


@contextmanager
def refusing(condition, model=Job, event="UPDATE"):
    """A trigger refuses each write whose NEW, or for a DELETE whose OLD, row matches."""
    table = model._meta.db_table
    head = f"CREATE TRIGGER refuse BEFORE {event} ON {table} FOR EACH ROW"
    if connection.vendor == "postgresql":
        body = "BEGIN RAISE EXCEPTION 'refused by a trigger'; END"
        sql(f"CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
        sql(f"{head} WHEN ({condition}) EXECUTE FUNCTION refuse()")
    elif connection.vendor == "mysql":
        signal = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'refused by a trigger'"
        sql(f"{head} IF {condition} THEN {signal}; END IF")
    else:
        sql(f"{head} WHEN {condition} BEGIN SELECT RAISE(ABORT, 'refused by a trigger'); END")
    try:
        yield
    finally:
        sql("DROP TRIGGER refuse" + f" ON {table}" * (connection.vendor == "postgresql"))
