"""Finds who keeps the database from removing the rows that finished jobs leave, and since when."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, NamedTuple

from django.db import Error

from ..common.logs import logger
from . import db
from .vendors.base import Hold, Landmark, SnapshotHolder

#: A younger snapshot is ordinary work, and is not reported.
OLD = timedelta(minutes=1)

#: How well a snapshot's start is known. If it is `unknown`, the snapshot is at least as old as its
#: `seconds` say, and may be any amount older.
Precision = Literal["exact", "estimate", "unknown"]


class Snapshot(NamedTuple):
    holder: SnapshotHolder
    seconds: float
    precision: Precision

    def labels(self) -> dict[str, str]:
        """Return whose it is, as the labels of a metric. What is not known is empty."""
        whose = {key: str(value or "") for key, value in self.holder._asdict().items()}
        return whose | {"precision": self.precision}


def oldest() -> Snapshot | None:
    """Return the snapshot that has held vacuum back the longest, if it is old or may be.

    It returns None if the database does not let this user list its sessions.
    """
    vendor, connection, least = db.vendor(), db.connection(), OLD.total_seconds()
    if not vendor.lists_snapshots:
        return None
    try:
        with db.savepoint_if_needed():
            holds = vendor.snapshot_holds(connection)
            holds = [each for each in holds if each.seconds is None or each.seconds >= least]
            landmarks = vendor.landmarks(connection, db.now()) if holds else []
    except Error as error:
        if vendor.classify(error) != "other":
            raise
        logger.debug("The database's snapshots could not be listed: %s", type(error).__name__)
        return None
    found = [_dated(hold, landmarks) for hold in holds]
    old = [each for each in found if each.seconds >= least or each.precision == "unknown"]
    return max(old, key=lambda each: each.seconds, default=None)


def _dated(hold: Hold, landmarks: Sequence[Landmark]) -> Snapshot:
    """Work out a hold's age, from its transaction's start or from the writes on either side of it.

    Say that transaction 1,000 wrote a row ten minutes ago, and transaction 2,000 one six minutes
    ago. A hold on everything since transaction 1,500 is then about eight minutes old.
    """
    if hold.xid is None:
        return Snapshot(hold.holder, hold.seconds or 0, "exact")
    placed = [(_distance(hold.xid, each.xid), each) for each in landmarks]
    before = [(each.seconds, -ahead) for ahead, each in placed if ahead < 0]
    after = [(each.seconds, ahead) for ahead, each in placed if ahead >= 0]
    at_most, behind = min(before, default=(None, 0))
    at_least, ahead = max(after, default=(0, 0))
    # The transaction's start is the answer, unless the hold is newer than a later write. That
    # happens under READ COMMITTED, where each statement takes a new snapshot.
    earlier = (each.seconds + each.slack for place, each in placed if place < 0)
    if hold.seconds is not None and hold.seconds <= min(earlier, default=hold.seconds):
        return Snapshot(hold.holder, hold.seconds, "exact")
    if at_most is None:
        return Snapshot(hold.holder, at_least, "unknown")
    between = at_least + max(0, at_most - at_least) * ahead / (ahead + behind)
    return Snapshot(hold.holder, between, "estimate")


def _distance(start: int, end: int) -> int:
    """Count the transactions from one id to another. The ids have 32 bits, and wrap around."""
    return (end - start + 2**31) % 2**32 - 2**31
