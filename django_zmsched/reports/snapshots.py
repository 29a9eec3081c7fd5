"""Says since when a snapshot has held vacuum back, and whose it is."""

from datetime import datetime, timedelta
from typing import Any

from django.utils.translation import gettext as _

from ..store.snapshots import OLD, Snapshot
from ..store.vendors.base import SnapshotHolder
from . import words


def describe(snapshot: Snapshot, now: datetime) -> str:
    if snapshot.precision == "exact":
        text = _("A snapshot has held vacuum back for %(age)s, since %(since)s.")
    elif snapshot.precision == "estimate":
        text = _("A snapshot has held vacuum back for about %(age)s, since an estimated %(since)s.")
    elif snapshot.seconds >= OLD.total_seconds():
        text = _("A snapshot has held vacuum back for at least %(age)s; since when is not known.")
    else:
        text = _("A snapshot is holding vacuum back; since when is not known.")
    since = now - timedelta(seconds=snapshot.seconds)
    text %= {"age": words.span(snapshot.seconds), "since": words.stamp(since)}
    return f"{text} {_whose(snapshot.holder)} {_('Old rows pile up on disk until it ends.')}"


def facts(snapshot: Snapshot, now: datetime) -> dict[str, Any]:
    known = snapshot.precision != "unknown"
    return {
        "seconds": snapshot.seconds,
        "since": now - timedelta(seconds=snapshot.seconds) if known else None,
        "precision": snapshot.precision,
        **snapshot.holder._asdict(),
    }


def _whose(holder: SnapshotHolder) -> str:
    text = {
        "session": _("It belongs to a session (%s)."),
        "standby": _("It belongs to a standby, through its feedback (%s)."),
        "slot": _("It belongs to a replication slot (%s)."),
        "prepared": _("It belongs to a prepared transaction (%s)."),
    }[holder.kind]
    details = [
        (_('gid "%s"') if holder.kind == "prepared" else _('name "%s"'), holder.name),
        (_("pid %s"), holder.pid),
        (_('role "%s"'), holder.role),
        (_('database "%s"'), holder.database),
        (_('application "%s"'), holder.application),
        (_("client %s"), holder.client),
    ]
    return text % ", ".join(label % value for label, value in details if value)
