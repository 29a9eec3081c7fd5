"""Jobs that fail, crawl and wait, so that the admin has something to show."""

import random
from datetime import timedelta

from django_zmsched import (
    Fixed,
    GiveUp,
    JobContext,
    Limit,
    ScheduleContext,
    cron,
    enqueue_many,
    interval,
    job,
)


@job(name="mail.send", queue="mail")
def send_mail(ctx: JobContext, user_id: int, template: str) -> None:
    ctx.signal.wait(random.uniform(0.02, 0.3))


@job(name="webhooks.deliver", queue="webhooks", attempts=3, backoff=Fixed(10, 120))
def deliver_webhook(order_id: int, status: int) -> None:
    if status == 410:
        raise GiveUp("the endpoint is gone")
    raise ConnectionError(f"the endpoint answered {status}")


@job(name="reports.export", queue="reports")
def export_report(ctx: JobContext, tenant_id: int, pages: int = 45) -> dict[str, int]:
    for page in range(pages):
        ctx.progress(page, pages)
        ctx.signal.wait(1)
        ctx.signal.raise_if_aborted()
    return {"pages": pages}


per_tenant = Limit("crm", key="{tenant_id}", running=2, rate="20/m")


@job(name="crm.push_contact", limit=[per_tenant, Limit("crm-api", running=3)])
def push_contact(ctx: JobContext, tenant_id: int, contact_id: int) -> None:
    if contact_id == 13:
        raise GiveUp("the contact has no address")
    ctx.signal.wait(0.5)


@job(name="imports.load_page", queue="imports", fair_by="{shop}")
def load_page(ctx: JobContext, shop: str, page: int) -> None:
    """One shop has a hundred pages waiting, and still the others get every other turn."""
    print(f"importing page {page} of {shop}")
    ctx.signal.wait(5)


@interval(timedelta(seconds=20), name="imports.small_shops", runs="once-per-cluster")
def import_for_a_small_shop() -> None:
    shop = random.choice(["corner-shop", "bakery", "florist"])
    enqueue_many(load_page.prepare(shop, page) for page in (1, 2))


@interval(timedelta(seconds=6), name="shop.take_orders", runs="once-per-cluster")
def take_orders() -> None:
    buyers = random.sample(range(1000), random.randint(1, 12))
    enqueue_many(send_mail.prepare(user_id, "receipt") for user_id in buyers)


@cron("*/20 * * * * *", name="stock.recount", runs="once-per-cluster")
def recount_stock(ctx: ScheduleContext) -> None:
    """Now and then it takes so long that the next instant is skipped."""
    ctx.signal.wait(random.choice([1, 3, 25]))
