from datetime import timedelta
from typing import TypedDict

from django_zmsched import JobContext, job

from .models import Reminder
from .renewals import charge, extend, lapse, make_offer


class Answer(TypedDict):
    card: str


@job(name="marketplace.remind", atomic=True)
def remind(ctx: JobContext, contract_id: int, seller: str) -> None:
    Reminder.objects.create(contract_id=contract_id, seller=seller, due_at=ctx.due_at)


@job(name="marketplace.renew")
def renew(ctx: JobContext, contract_id: int) -> str:
    offer = ctx.step("offer", lambda: make_offer(contract_id), atomic=True)
    ctx.sleep("notice", until=offer["notice_at"])
    ctx.call("remind", remind.prepare(contract_id, offer["seller"]))
    try:
        answer: Answer = ctx.receive("answer", timeout=timedelta(days=14))
    except TimeoutError:
        ctx.step("lapse", lambda: lapse(offer["id"]), atomic=True)
        return "lapsed"
    ctx.step("charge", lambda: charge(answer["card"], key=ctx.idempotency_key))
    ctx.step("extend", lambda: extend(offer["id"]), atomic=True)
    return "renewed"
