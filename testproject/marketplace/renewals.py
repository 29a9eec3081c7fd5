"""The effects of a renewal. Each is one step of the workflow in `tasks`."""

from datetime import timedelta
from typing import Any

from django.db.models import F

from .models import Contract, Offer

NOTICE, TERM = timedelta(days=30), timedelta(days=365)


def make_offer(contract_id: int) -> dict[str, Any]:
    contract = Contract.objects.get(pk=contract_id)
    offer = Offer.objects.create(contract=contract)
    return {"id": offer.pk, "seller": contract.seller, "notice_at": contract.renews_at - NOTICE}


def charge(card: str, key: str) -> str:
    """Stands in for a bank, which takes the same key for the same payment."""
    return f"receipt {key[:8]} for card {card}"


def extend(offer_id: int) -> None:
    Offer.objects.filter(pk=offer_id).update(state="accepted")
    Contract.objects.filter(offer=offer_id).update(renews_at=F("renews_at") + TERM)


def lapse(offer_id: int) -> None:
    Offer.objects.filter(pk=offer_id).update(state="lapsed")
    Contract.objects.filter(offer=offer_id).update(cancelled=True)
