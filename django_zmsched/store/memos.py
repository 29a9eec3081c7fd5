import secrets

from ..models import Memo
from . import db


def keep(text: str) -> str:
    db.retried(db.rows(Memo).create)(key=(key := secrets.token_hex(16)), at=db.now(), text=text)
    return key


@db.transactional
def reserve(key: str) -> bool:
    """Reserve a key. Returns True for the first caller, who must then `fill` or `drop` it."""
    # Ignore a conflict, since PostgreSQL would log a failed insert. To learn whether the row is
    # ours, insert a random value and then look for it.
    mark, memo = secrets.token_hex(16), db.rows(Memo).filter(pk=key)
    db.rows(Memo).bulk_create([Memo(key=key, at=db.now(), text=mark)], ignore_conflicts=True)
    # Read before updating, so that only the winner sends the UPDATE. On MySQL, two callers that had
    # lost the race would deadlock if both sent it.
    return memo.filter(text=mark).exists() and bool(memo.update(text=None))


@db.retried
def fill(key: str, text: str) -> None:
    db.rows(Memo).filter(pk=key).update(text=text)


@db.transactional
def put(key: str, text: str) -> None:
    """Keep the text under a key of the caller's, in place of any that is there."""
    db.rows(Memo).bulk_create([Memo(key=key, at=(now := db.now()))], ignore_conflicts=True)
    db.rows(Memo).filter(pk=key).update(at=now, text=text)


@db.retried
def drop(key: str) -> None:
    db.rows(Memo).filter(pk=key).delete()


def read(key: str) -> str | None:
    return db.rows(Memo).filter(pk=key).values_list("text", flat=True).first()
