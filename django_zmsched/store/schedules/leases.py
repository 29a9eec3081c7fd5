from datetime import timedelta
from typing import Protocol, runtime_checkable

from django.db.models import Q

from ...models import Lease
from .. import db


@runtime_checkable
class LeaseStore(Protocol):
    def acquire(self, key: str, holder: str, ttl: timedelta) -> bool:
        """Take the lease if it is free, has expired or is already this holder's."""

    def renew(self, key: str, holder: str, ttl: timedelta) -> bool:
        """Extend the lease if it is still this holder's."""

    def release(self, key: str, holder: str) -> None:
        """Free the lease if it is still this holder's."""


class DatabaseLeaseStore:
    """Keeps leases as rows of `Lease`, timed by the database's clock."""

    @db.retried
    def acquire(self, key: str, holder: str, ttl: timedelta) -> bool:
        now = db.now()
        free = db.rows(Lease).filter(
            Q(expires_at__lte=now) | Q(holder=holder) | Q(released=True), key=key
        )
        if free.update(holder=holder, expires_at=now + ttl, released=False):
            return True
        first = Lease(key=key, holder=holder, expires_at=now + ttl)
        db.rows(Lease).bulk_create([first], ignore_conflicts=True)
        return db.rows(Lease).filter(key=key, holder=holder, released=False).exists()

    @db.retried
    def renew(self, key: str, holder: str, ttl: timedelta) -> bool:
        # Renew even an expired lease if nobody took it: on SQLite, a long write may have delayed
        # us.
        ours = db.rows(Lease).filter(key=key, holder=holder, released=False)
        return bool(ours.update(expires_at=db.now() + ttl))

    @db.retried
    def release(self, key: str, holder: str) -> None:
        # The row stays, so that the admin shows who ran the task last.
        ours = db.rows(Lease).filter(key=key, holder=holder, released=False)
        ours.update(expires_at=db.now(), released=True)
