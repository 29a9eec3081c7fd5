"""Jobs in processes of their own, and the same in threads."""

from django_zmsched import job
from tests.bench.ledger import ledger
from tests.bench.project import handlers


def _compute(n: int) -> None:
    ledger.note(n)
    sum(each * each for each in range(500_000))


isolated_noop = job(name="bench.isolated_noop", isolated=True)(handlers.noop)
compute = job(name="bench.compute")(_compute)
isolated_compute = job(name="bench.isolated_compute", isolated=True)(_compute)
