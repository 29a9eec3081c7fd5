"""Tells an outage from a bad row, and finds the bad rows among many."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from django.db import Error

from ..common import values
from . import db

T = TypeVar("T")


def is_outage(error: BaseException) -> bool:
    """Whether the error says that the database is away or busy, so that waiting will cure it."""
    return isinstance(error, Error) and db.vendor().classify(error) in ("outage", "contention")


@contextmanager
def suppress_unless_outage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise


def is_bad_row(error: BaseException) -> bool:
    """Whether the database refused a row's content, or that content made our own code raise."""
    if isinstance(error, Error):
        return db.vendor().classify(error) == "row"
    return isinstance(error, ValueError | TypeError | LookupError | AttributeError | OverflowError)


def summary(error: BaseException) -> str:
    """Describe an error in one short ASCII line.

    Only its first line is used, since PostgreSQL may quote a whole row in the later ones.
    """
    line = str(error).strip().partition("\n")[0].partition(" with text ")[0]
    return values.ascii_only(f"{type(error).__name__}: {line[:300]}")


def isolate(items: Sequence[T], act: Callable[[Sequence[T]], object]) -> list[tuple[T, Exception]]:
    """Call `act` on `items`. If it raises, split them in halves and repeat on each half.

    Returns each item on which `act` fails even alone, with its error. A database outage is raised
    instead. A failed call of `act` must either change nothing or be safe to repeat.
    """
    if not items:
        return []
    try:
        act(items)
    except Exception as error:
        if is_outage(error):
            raise
        if len(items) == 1:
            return [(items[0], error)]
    else:
        return []
    half = len(items) // 2
    return isolate(items[:half], act) + isolate(items[half:], act)
