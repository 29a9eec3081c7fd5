from datetime import datetime, timedelta

from django_zmsched import ScheduleContext, cron, interval, job

from .models import Invoice


@job(name="billing.run", attempts=8, atomic=True)
def run_billing(period: datetime) -> int:
    invoice = Invoice.objects.create(period=period)
    print(f"billed the period of {period:%H:%M:%S}: invoice {invoice.pk}")
    return invoice.pk


class BillingTasks:
    @cron(
        "*/5 * * * * *",
        name="billing.close_period",
        runs="once-per-cluster",
        time_zone="Europe/Berlin",
        timeout=30,
    )
    def close_period(self, ctx: ScheduleContext) -> None:
        period = ctx.scheduled_for
        run_billing.using(dedupe_key=f"billing:{period.isoformat()}").enqueue(period=period)
        print(f"closed the period of {period:%H:%M:%S}")
        ctx.signal.wait(2)  # Long enough to see the lease held in the admin.

    @interval(timedelta(seconds=8), name="billing.refresh_cache", runs="once-per-replica")
    def refresh_cache(self) -> None:
        print("refreshed this replica's price cache")
