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


@db.retried
def put(key: str, text: str | None) -> None:
    """Keep the text under a key of the caller's, in place of any that is there."""
    db.upsert(Memo(key=key, at=db.now(), text=text), ["at", "text"])


def lock(key: str) -> bool:
    """Keep other callers with this key waiting until we commit. Returns whether we had to wait."""
    memo = db.rows(Memo).filter(pk=key)
    if db.lock_available(memo).values_list("pk"):
        return False
    is_taken = memo.exists()
    put(key, None)
    return is_taken


@db.retried
def drop(key: str) -> None:
    db.rows(Memo).filter(pk=key).delete()


def read(key: str) -> str | None:
    return db.rows(Memo).filter(pk=key).values_list("text", flat=True).first()
