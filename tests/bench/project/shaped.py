"""Jobs for the loads that are shaped like production."""

from django_zmsched import Limit, job
from tests.bench.ledger import ledger
from tests.bench.project import handlers

HOUR = 3600

for n in range(handlers.NAMES):
    globals()[f"named_{n}"] = job(name=f"bench.named_{n}")(handlers.noop)
fail = job(name="bench.fail", backoff=lambda attempt: HOUR)(handlers.fail)
die = job(name="bench.die", attempts=1)(handlers.fail)
async_wait = job(name="bench.async_wait")(handlers.async_wait)


@job(name="bench.two_at_a_time", limit=Limit("pairs", key="{key}", running=2))
def two_at_a_time(key: int, n: int) -> None:
    ledger.note(n)


@job(name="bench.one_at_a_time", limit=Limit("single", running=1))
def one_at_a_time(n: int) -> None:
    ledger.note(n)


@job(name="bench.hop")
def hop(n: int) -> None:
    ledger.note(n)
    if n:
        hop.enqueue(n - 1)
