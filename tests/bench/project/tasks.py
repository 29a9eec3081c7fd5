import os
import time

from django_zmsched import GiveUp, job
from tests.bench.ledger import ledger
from tests.bench.project import handlers


@job(name="bench.noop")
def noop(n: int) -> None:
    ledger.note(n)


@job(name="bench.async_noop")
async def async_noop(n: int) -> None:
    ledger.note(n)


@job(name="bench.insert")
def insert(n: int) -> None:
    handlers.insert(n)


@job(name="bench.atomic_insert", atomic=True)
def atomic_insert(n: int) -> None:
    handlers.insert(n)


@job(name="bench.wait")
def wait(n: int) -> None:
    ledger.pids[n] = os.getpid()
    ledger.note(n)
    time.sleep(0.05)


@job(name="bench.give_up")
def give_up() -> None:
    raise GiveUp("The admin needs dead jobs to show.")
