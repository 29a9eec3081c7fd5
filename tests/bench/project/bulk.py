from django_zmsched import bulk_job
from tests.bench.ledger import ledger
from tests.bench.project.models import Row


@bulk_job(name="bench.record", size=500, atomic=True)
def record(items: list[int]) -> None:
    for n in items:
        ledger.note(n)
    Row.objects.bulk_create(Row(n=n) for n in items)
