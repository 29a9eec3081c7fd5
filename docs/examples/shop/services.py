"""Stand-ins for the shop's real work, which both versions share."""

import logging
from contextvars import ContextVar

logger = logging.getLogger("shop")

tenant = ContextVar("tenant", default="nobody")
REGIONS = ["north", "south"]
_greeted = set()


def mail(kind, order_id):
    if kind == "receipt" and order_id not in _greeted:
        _greeted.add(order_id)
        raise ConnectionError("the mail server refuses every first try")
    logger.warning("%s: %s for order %s", tenant.get(), kind, order_id)


def count_sales(region, day):
    return len(region)


def report(total):
    logger.warning("%s: %s sales", tenant.get(), total)
