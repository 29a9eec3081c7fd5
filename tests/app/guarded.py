"""Encrypted jobs, and plain ones that meet them."""

from dataclasses import dataclass

from django_zmsched import Fixed, Limit, bulk_job, job

from .tasks import fail, note, record


@dataclass
class Card:
    tenant: int
    number: str


@job(name="alarm")
def alarm(ctx, job_id):
    return ctx.metadata


@job(name="verify", encrypted=True, attempts=2, backoff=Fixed(0), on_failure=alarm)
def verify(ctx, passport, fails=False):
    ctx.progress(1, detail={"seen": passport})
    if fails:
        raise ValueError(f"bad {passport}")
    note("verified")
    return passport


@job(name="charge", encrypted=True, limit=Limit("cards", key="{card.tenant}", ordered=True))
def charge(card: Card) -> Card:
    note("charged", card.number[-1])
    return card


@job(name="onboard", encrypted=True)
def onboard(ctx, passport):
    ctx.on_cancel("forget", record.prepare("forgot", passport))
    scan = ctx.step("scan", lambda: note("scanned") or f"scan of {passport}")
    filed = ctx.call("file", record.prepare(f"file {passport}"))
    return [scan, filed, ctx.receive("answer")]


@bulk_job(name="scores", encrypted=True, atomic=True, group_by="{item.tenant}")
def scores(cards: list[Card]):
    note("call", len(cards))
    return [each.number for each in cards]


def _delegate(ctx, fails):
    return ctx.call("child", verify.prepare("".join(["SEC", "RET"]), fails))


delegates = job(name="delegates")(_delegate)


@job(name="delegates.isolated", isolated=True)
def delegates_isolated(ctx, fails):
    return _delegate(ctx, fails)


@job(name="quotes", attempts=1)
def quotes(ctx, message):
    ctx.call("child", fail.using(attempts=1).prepare(message))
