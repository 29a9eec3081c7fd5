"""What the admin keeps from one request to the next, whichever process serves that."""

import secrets

from django.db import IntegrityError

from ..models import Memo
from . import db


def keep(text: str) -> str:
    """Returns the key to read it by."""
    db.retried(db.rows(Memo).create)(key=(key := secrets.token_hex(16)), at=db.now(), text=text)
    return key


@db.retried
def reserve(key: str) -> bool:
    """True for the first to ask, who then fills it or drops it."""
    try:
        with db.write():
            db.rows(Memo).create(key=key, at=db.now())
    except IntegrityError:
        return False
    return True


@db.retried
def fill(key: str, text: str) -> None:
    db.rows(Memo).filter(pk=key).update(text=text)


@db.retried
def drop(key: str) -> None:
    db.rows(Memo).filter(pk=key).delete()


def read(key: str) -> str | None:
    return db.rows(Memo).filter(pk=key).values_list("text", flat=True).first()
