"""Stores the sizes that single limit keys have in place of the code's."""

from collections.abc import Collection

from ...common import current
from ...declare import limits, templates
from ...declare.limits import LimitSpec
from ...exceptions import InvalidOption
from ...models import LimitSize
from .. import db, requests


def limit_key(limit: LimitSpec, key: object) -> str:
    """Return the limit key, such as "tenant:7", for the `key` of `Limit.set`."""
    if limit.key is None:
        if key != "":
            raise InvalidOption(f'limit {limit.name!r} has no keys, so give "" as its key')
        return limit.name
    if key == "":
        raise InvalidOption(f"limit {limit.name!r} has a key for each {limit.key.text}; name one")
    return limit.key_of(templates.given_key(key, "key"))


def store(limit: LimitSpec, limit_key: str, running: object, rate: object) -> LimitSpec:
    """Give a key a size of its own, in the caller's transaction, and return its limit."""
    if running is None and rate is None:
        raise InvalidOption(f"limit {limit.name!r}: give the key running or rate, or unset it")
    resized = limit.resized(running, rate)
    own_rate = None if rate is None else str(resized.rate)
    _write(limit_key, None if running is None else resized.running, own_rate)
    return resized


@db.transactional
def _write(key: str, running: int | None, rate: str | None) -> None:
    size = {"running": running, "rate": rate, "set_at": db.now(), "set_by": current.actor.get()}
    db.upsert(row := LimitSize(key=key, **size), [*size])
    requests.admission([key], row.set_at)


@db.transactional
def remove(key: str) -> bool:
    if removed := db.rows(LimitSize).filter(pk=key).delete()[0]:
        requests.admission([key], db.now())
    return bool(removed)


def of(keys: Collection[str]) -> dict[str, LimitSize]:
    own = [key for key in keys if not limits.is_internal(key)]
    return db.rows(LimitSize).in_bulk(own) if own else {}


def apply(limit: LimitSpec, size: LimitSize | None) -> LimitSpec:
    # A deploy may have made the limit ordered since the size was stored.
    return limit.resized(None if limit.ordered else size.running, size.rate) if size else limit
