"""The work that every system is given."""

from tests.bench.ledger import ledger
from tests.bench.project.models import Row


def noop(n: int) -> None:
    ledger.note(n)


async def async_noop(n: int) -> None:
    ledger.note(n)


def insert(n: int) -> None:
    ledger.note(n)
    Row.objects.create(n=n)
