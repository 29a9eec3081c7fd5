from datetime import timedelta

from django.db import transaction
from django.utils.timezone import now

from django_zmsched import batch, enqueue_many
from testproject.marketplace.models import Contract
from testproject.marketplace.tasks import renew

from . import tasks


@transaction.atomic
def seed() -> None:
    for order_id, status in enumerate([410, 503, 502], start=1041):
        delivery = tasks.deliver_webhook.using(
            dedupe_key=f"order:{order_id}", correlation_id=f"checkout-{order_id}"
        )
        delivery.enqueue(order_id, status)
    # One sleeps for 14 months, one waits for its answer, and one has had it.
    for seller, days in [("acme", 455), ("globex", 25), ("initech", 20)]:
        contract = Contract.objects.get_or_create(
            seller=seller, defaults={"renews_at": now() + timedelta(days)}
        )[0]
        renew.using(dedupe_key=f"renewal:{seller}").enqueue(contract.pk)
    renew.send("renewal:initech", "answer", {"card": "4242"}, dedupe_key="first")
    for user_id, days in [(42, 425), (43, 180), (44, 30)]:
        reminder = tasks.send_mail.using(dedupe_key=f"renewal:{user_id}", delay=timedelta(days))
        reminder.enqueue(user_id, "renewal")
    tasks.export_report.using(coalesce_key="tenant:7").enqueue(tenant_id=7)
    tasks.export_report.schedule(
        "tenant-42", cron="0 9 * * MON", time_zone="Asia/Tokyo", payload={"tenant_id": 42}
    )
    enqueue_many(
        tasks.load_page.using(dedupe_key=f"megastore:{page}").prepare("megastore", page)
        for page in range(1, 101)
    )
    enqueue_many(tasks.load_page.prepare("bakery", page) for page in (1, 2))
    tasks.per_tenant.set("7", rate="40/m")

    batch(
        (tasks.push_contact.prepare(7 if n % 4 else 42, n) for n in range(120)),
        then=tasks.send_mail.prepare(1, "sync-complete"),
        on_failure=tasks.send_mail.prepare(1, "sync-failed"),
    )
