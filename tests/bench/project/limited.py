from django_zmsched import JobContext, Limit, job
from tests.bench.ledger import ledger

BUSY = "busy"


@job(name="bench.per_tenant", limit=Limit("tenants", key="{tenant}", running=1))
def per_tenant(ctx: JobContext, tenant: str, n: int) -> None:
    if tenant == BUSY:
        ctx.signal.wait(3600)
    else:
        ledger.note(n)
