from django_zmsched import JobContext, job
from tests.bench.ledger import ledger
from tests.bench.project import handlers, tasks


@job(name="bench.flow")
def flow(ctx: JobContext, n: int, inserts: bool) -> None:
    ledger.note(n)
    for _ in range(handlers.STEPS):
        ctx.step("step", lambda: handlers.step(n, inserts), atomic=inserts)


@job(name="bench.parent")
def parent(ctx: JobContext, count: int) -> int:
    return len(ctx.gather("all", map(tasks.noop.prepare, range(count))))


@job(name="bench.sleeper")
def sleeper(ctx: JobContext) -> None:
    ctx.sleep("a year", 365 * 86400)


@job(name="bench.loop")
def loop(ctx: JobContext, count: int) -> None:
    for n in range(count):
        ctx.step("step", lambda n=n: ledger.note(n))
        ctx.sleep("pause", 0.001)
