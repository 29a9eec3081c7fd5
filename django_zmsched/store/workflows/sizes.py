"""Loads stored results only if they fit in a given number of bytes, as the database measures."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from django.db.models import (
    BigIntegerField,
    Case,
    F,
    Func,
    QuerySet,
    Subquery,
    TextField,
    Value,
    When,
)
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThan

from .. import db

#: What the database sends in place of each result if together they are too large. No JSON is "-".
_WITHHELD = "-"


class TooLarge(Exception):
    """The results would take more bytes than the caller has room for, and were not loaded."""


def load(rows: QuerySet[Any], columns: Sequence[str], large: Sequence[str], room: int) -> list[Any]:
    """Return these columns of the rows, unless those in `large` add up to more than `room` bytes.

    Then it raises `TooLarge`. One statement measures and loads, so nothing can arrive in between.
    """
    # Django's `Sum` would group the subquery by row.
    size = Func(reduce(add, map(_bytes_of, large)), function="SUM")
    total = Subquery(rows.order_by().annotate(total=size).values("total"))
    is_over = When(GreaterThan(total, room), then=Value(_WITHHELD))
    guarded = {each: Case(is_over, default=F(each), output_field=TextField()) for each in large}
    found = list(rows.values_list(*(guarded.get(each, each) for each in columns)))
    if found and all(found[0][columns.index(each)] == _WITHHELD for each in large):
        raise TooLarge
    return found


def _bytes_of(column: str) -> Func:
    size = Func(column, template=db.vendor().bytes_of, output_field=BigIntegerField())
    return Coalesce(size, 0, output_field=BigIntegerField())
