"""Jobs with fair keys, several limits and debounce keys."""

from django_zmsched import JobContext, Limit, job
from tests.bench.ledger import ledger

TENANT = Limit("tenant", key="{tenant}", running=2)
#: The shared limits: one that is never full, one that always is, and a rate.
SHARED = {
    "roomy": Limit("roomy", running=100_000),
    "full": Limit("full", running=8),
    "rate": Limit("rate", rate="100000/s"),
}


def note(tenant: object, n: int) -> None:
    ledger.note(n)


def wait_if_busy(ctx: JobContext, tenant: object, n: int) -> None:
    ledger.note(n)
    if tenant == "busy":
        ctx.signal.wait(3600)


fair = job(name="bench.fair", fair_by="{tenant}")(note)
own = job(name="bench.own", limit=TENANT)(note)
metered = job(
    name="bench.metered", limit=Limit("metered", key="{tenant}", running=2, rate="100000/s")
)(note)
plain = job(name="bench.plain")(note)
held = job(name="bench.held", limit=[TENANT, SHARED["full"]])(wait_if_busy)
PAGE = Limit("page", key="{n}", running=1)
paged = job(name="bench.paged", fair_by="{tenant}", limit=[PAGE, SHARED["full"]])(note)
for name, limit in SHARED.items():
    globals()[name] = job(name=f"bench.{name}", limit=limit)(note)
    globals()[f"own_and_{name}"] = job(name=f"bench.own_and_{name}", limit=[TENANT, limit])(note)


@job(name="bench.slow_fair", fair_by="{tenant}")
def slow_fair(ctx: JobContext, tenant: object, n: int) -> None:
    ledger.note(n)
    ctx.signal.wait(0.05 * (tenant == "big"))
