"""Says which schedules rest, because each replica that could fire them has lost their lease."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import Exists, OuterRef, Q
from django.utils.translation import gettext as _

from .. import conf
from ..models import Lease, Replica, Run, Schedule
from ..models.schedules import IN_CODE
from ..store import db
from ..store.jobs.lifecycle import NEVER
from ..store.schedules import attendance
from . import words
from .replicas import Cluster

_CUT_SHORT = Q(outcome="lost") | Q(outcome="timed-out", cause_json__isnull=False)
#: The last run that was cut short, by the names of its schedule and its replica.
_Losses = dict[tuple[str, str], Run]


def _pause_of(replica: Replica) -> timedelta | None:
    seconds = replica.serves.get("resume_after", conf.settings().resume_after)
    return None if seconds is None else timedelta(seconds=seconds)


@dataclass(frozen=True)
class Rest:
    """One replica's rest from one schedule."""

    replica: Replica
    #: The run in which the replica lost the lease.
    run: Run
    #: It is None while the run's handler has yet to stop, and NEVER if only a restart ends it.
    until: datetime | None

    def __str__(self) -> str:
        facts = {"replica": self.replica.name}
        if (pause := _pause_of(self.replica)) is None:
            text = _("%(replica)s has lost the lease, and rests until it is restarted.")
        elif self.until is None:
            facts["pause"] = words.exact(pause)
            text = _(
                "%(replica)s has lost the lease. It rests until its aborted handler has stopped, "
                "and then for %(pause)s."
            )
        else:
            facts["until"] = words.stamp(self.until)
            text = _("%(replica)s has lost the lease, and waits out RESUME_AFTER until %(until)s.")
        return f"{text % facts} {_('No other replica can fire the schedule meanwhile.')}"


@dataclass
class Rests:
    """The rests of the live replicas. They are read for all schedules at once, on first use."""

    cluster: Cluster

    @cached_property
    def names(self) -> list[str]:
        """Return the schedules whose last run was cut short. No other can be resting."""
        last = db.rows(Run).filter(_CUT_SHORT, pk=OuterRef("last_run_id"))
        coded = db.rows(Schedule).filter(Exists(last), IN_CODE)
        return list(coded.values_list("name", flat=True))

    @cached_property
    def _losses(self) -> _Losses:
        return self._last_losses(self.names)

    def _last_losses(self, names: list[str]) -> _Losses:
        found = db.rows(Run).filter(_CUT_SHORT, name__in=names, replica__in=self.cluster.live)
        return {(run.name, run.replica): run for run in found.defer("error").order_by("started_at")}

    def firing(self, row: Schedule) -> list[Replica]:
        return [each for each in self.cluster.working if attendance.fires(each, row)]

    def of(self, row: Schedule) -> Rest | None:
        """Return the rest that ends first, if every replica that fires the schedule rests."""
        if row.job_name:
            return None
        each = [self._of(row, replica, self._losses) for replica in self.firing(row)]
        if not each or not all(each):
            return None
        return min(filter(None, each), key=lambda rest: rest.until or NEVER)

    def _of(self, row: Schedule, replica: Replica, losses: _Losses) -> Rest | None:
        run = losses.get((row.name, replica.name))
        if run is None or run.finished_at is None:
            return None
        until: datetime | None = run.loss.until if run.loss else run.finished_at
        if "resume_after" not in replica.serves:  # Release 1.1 does not record its rests.
            pause = _pause_of(replica)
            until = NEVER if pause is None else run.finished_at + pause
        return Rest(replica, run, until) if until is None or until > self.cluster.now else None

    def after_release(self, lease: Lease) -> str:
        """Say what becomes of a schedule when its lease is taken from the run that holds it."""
        row = db.rows(Schedule).filter(name=lease.key).defer("payload_json").first()
        holder = self.cluster.live.get(lease.holder)
        if row is None or holder is None:
            return ""
        facts = {"holder": holder.name}
        if (pause := _pause_of(holder)) is None:
            text = _("%(holder)s then leaves the schedule alone until it is restarted.")
        else:
            facts["pause"] = words.exact(pause)
            text = _("Once its handler has stopped, %(holder)s rests for %(pause)s.")
        others = [each for each in self.firing(row) if each != holder]
        losses = self._last_losses([row.name])
        if any(not self._of(row, each, losses) for each in others):
            return f"{text % facts} {_('Another replica may start the next instant.')}"
        silent = _("No other replica can fire the schedule, so it is silent until then.")
        return f"{text % facts} {silent}"
