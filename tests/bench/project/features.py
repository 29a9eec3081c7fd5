"""Jobs that pass through the tables and indexes of limits and workflows."""

from django_zmsched import JobContext, Limit, job
from tests.bench.ledger import ledger


@job(name="bench.paired", limit=Limit("paired", key="{key}", running=2))
def paired(key: int, n: int) -> None:
    ledger.note(n)


@job(name="bench.metered", limit=Limit("metered", rate="100000/s"))
def metered(n: int) -> None:
    ledger.note(n)


@job(name="bench.child")
def child(n: int) -> int:
    return n


@job(name="bench.errand")
def errand(ctx: JobContext, n: int) -> None:
    ctx.step("step", lambda: n)
    ctx.sleep("pause", 0.1)
    # The handler runs again after each wait, and only its last run gets past this call.
    ledger.note(ctx.call("call", child.prepare(n)))
