from contextlib import contextmanager

from django_zmsched import Exponential, batch, cron, job

from . import services


@job(
    name="shop.send_receipt",
    queue="mail",
    retry_on=ConnectionError,
    attempts=5,
    backoff=Exponential(base=2, cap=600),
)
def send_receipt(order_id):
    services.mail("receipt", order_id)


@job(name="shop.send_survey", queue="mail", attempts=1)
def send_survey(order_id):
    services.mail("survey", order_id)


def order_placed(order_id, survey_after=3600):
    send_receipt.enqueue(order_id)
    send_survey.using(delay=survey_after).enqueue(order_id)


@job(name="shop.count_sales")
def count_sales(region, day):
    return services.count_sales(region, day)


@job(name="shop.report")
def report(ctx):
    services.report(sum(member.result for member in ctx.batch.jobs))


@cron("30 2 * * *", time_zone="Europe/Berlin", runs="once-per-cluster")
@job(name="shop.nightly", atomic=True)
def nightly(ctx):
    day = ctx.scheduled_for.date()
    batch((count_sales.prepare(region, day) for region in services.REGIONS), then=report.prepare())


class TenantMiddleware:
    def on_enqueue(self, prepared):
        prepared.metadata["tenant"] = services.tenant.get()

    @contextmanager
    def around(self, ctx):
        # Each run has context variables of its own, so there is nothing to reset.
        services.tenant.set(getattr(ctx, "metadata", {}).get("tenant", "nobody"))
        yield
