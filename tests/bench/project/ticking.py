from django_zmsched import ScheduleContext, cron
from tests.bench.ledger import ledger

SECONDS_IN_A_DAY = 86_400


def slot(timestamp: float) -> int:
    return int(timestamp) % SECONDS_IN_A_DAY


@cron("* * * * * *", runs="once-per-cluster")
def tick(ctx: ScheduleContext) -> None:
    ledger.note(slot(ctx.scheduled_for.timestamp()))
