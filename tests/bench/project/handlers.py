"""The work that every system is given."""

import asyncio
import os

from tests.bench.ledger import ledger
from tests.bench.project.models import Row

#: How many more names the no-op goes by.
NAMES = int(os.environ.get("BENCH_NAMES", "0"))


def noop(n: int) -> None:
    ledger.note(n)


async def async_noop(n: int) -> None:
    ledger.note(n)


def insert(n: int) -> None:
    ledger.note(n)
    Row.objects.create(n=n)


def fail(n: int) -> None:
    ledger.note(n)
    raise ValueError(f"job {n} fails, as all do")


async def async_wait(n: int) -> None:
    ledger.note(n)
    await asyncio.sleep(1)


STEPS = 5


def step(n: int, inserts: bool) -> None:
    if inserts:
        Row.objects.create(n=n)
