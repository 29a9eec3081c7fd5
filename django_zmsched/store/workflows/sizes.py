"""Loads stored results only if they fit in a given number of bytes, as the database measures."""

from collections.abc import Sequence
from typing import Any

from django.db.models import TextField
from django.db.models.expressions import RawSQL

from .. import db

#: What the database sends in place of each result if together they are too large. No JSON is "-".
_WITHHELD = "-"


class TooLarge(Exception):
    """The results would take more bytes than the caller has room for, and were not loaded."""


def load(
    model: Any, job_id: str, columns: Sequence[str], large: Sequence[str], room: int, only: str
) -> list[Any]:
    """Return these columns of a job's rows by id, leaving out rows whose column `only` is NULL.

    Raises `TooLarge` if the columns in `large` add up to more than `room` bytes. One statement
    measures and loads, so nothing can arrive in between.
    """
    # This is raw SQL, since compiling it as expressions made workflows a fifth slower.
    size = " + ".join(f"coalesce({db.vendor().bytes_of.format(each)}, 0)" for each in large)
    own = f"FROM {model._meta.db_table} own WHERE job_id = %s AND {only} IS NOT NULL"
    guard = f"CASE WHEN (SELECT sum({size}) {own}) > %s THEN '{_WITHHELD}' ELSE {{}} END"
    params = job_id.replace("-", ""), room
    guarded = {each: RawSQL(guard.format(each), params, TextField()) for each in large}
    rows = db.rows(model).filter(job_id=job_id, **{f"{only}__isnull": False}).order_by("id")
    found = list(rows.values_list(*(guarded.get(each, each) for each in columns)))
    if found and all(found[0][columns.index(each)] == _WITHHELD for each in large):
        raise TooLarge
    return found
