"""Each change to a contract changes its reminder, in the same transaction."""

from datetime import datetime

from django.db import transaction

from .models import Contract
from .tasks import remind


def _key(contract: Contract) -> str:
    return f"renewal:{contract.pk}"


@transaction.atomic
def sign(seller: str, renews_at: datetime) -> Contract:
    contract = Contract.objects.create(seller=seller, renews_at=renews_at)
    remind.using(dedupe_key=_key(contract), due_at=renews_at).enqueue(contract.pk, seller)
    return contract


@transaction.atomic
def postpone(contract: Contract, renews_at: datetime) -> None:
    contract.renews_at = renews_at
    contract.save()
    remind.move(_key(contract), due_at=renews_at)


@transaction.atomic
def hand_over(contract: Contract, seller: str) -> None:
    contract.seller = seller
    contract.save()
    again = remind.using(dedupe_key=_key(contract), due_at=contract.renews_at, replace=True)
    again.enqueue(contract.pk, seller)


@transaction.atomic
def cancel(contract: Contract) -> None:
    contract.cancelled = True
    contract.save()
    remind.cancel(_key(contract))
