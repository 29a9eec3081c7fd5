from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from uuid import UUID

from django.db import models
from django.utils.translation import gettext_lazy as _

from ..declare.definition import Definition
from ..triggers.bounds import END
from .schema import ExactCharField, PartialIndex, StampField, UnicodeTextField

_LOSSES = ("released", "expired", "died", "shut-down", "gone", "lease-lost")
#: A stored schedule has this fingerprint, and not an empty one, if it has a rule, a bound or an
#: option that release 1.1 would ignore. That release then takes it for another version's code, and
#: leaves it alone. It sorts before every hash.
CALENDAR = "-"
STORED = ("", CALENDAR)
#: The rows of the schedules in the code. The first condition is that of their index.
IN_CODE = models.Q(fingerprint__gt="") & models.Q(fingerprint__gt=CALENDAR)


class Schedule(models.Model):
    """The state of a once-per-cluster schedule, with a copy of its current definition."""

    name = ExactCharField(_("name"), max_length=401)
    #: A hash of the definition in the code. A schedule that is only this row has one of `STORED`.
    fingerprint = ExactCharField(max_length=20, default="")
    #: The schedule's former names, so that replicas with older code still find this row.
    aliases = models.JSONField(default=list)

    cron = models.CharField(_("cron expression"), max_length=1000, default="", blank=True)
    every = models.DurationField(_("interval"), null=True, blank=True)
    time_zone = models.CharField(_("time zone"), max_length=100, default="UTC")
    tolerance = models.DurationField(_("tolerance"), default=timedelta(seconds=60))
    catch_up = models.CharField(_("catch up"), max_length=10, default="none")
    jitter = models.DurationField(_("jitter"), default=timedelta())
    enabled = models.BooleanField(_("enabled"), default=True)
    job_name = ExactCharField(_("job"), max_length=200, default="")
    queue = ExactCharField(_("queue"), max_length=100, default="default")
    priority = models.IntegerField(_("priority"), default=0)
    payload_json = UnicodeTextField(default="{}")
    expires = models.DurationField(_("expires"), null=True, blank=True)
    rrule = models.TextField(_("recurrence rule"), null=True, blank=True)
    starts_at = models.DateTimeField(_("starts at"), null=True, blank=True)
    ends_at = models.DateTimeField(_("ends at"), null=True, blank=True)
    dtstart = models.CharField(max_length=19, null=True)
    count_ends_at = models.DateTimeField(null=True)
    overlap = models.CharField(_("overlap"), max_length=10, null=True, blank=True)
    own_queue = ExactCharField(max_length=100, null=True)
    own_priority = models.IntegerField(null=True)

    #: The next instant to fire. Each earlier one was fired, recorded as skipped or put in `owed`.
    #: It is `END` if there is none.
    next_at = models.DateTimeField(_("next instant"))
    #: When the scheduler looks at the row next. It is NULL if the schedule is disabled or broken.
    fire_at = models.DateTimeField(null=True)
    stamp = StampField()
    paused = models.BooleanField(_("paused"), default=False)
    run_requested = models.BooleanField(default=False)
    run_requested_at = models.DateTimeField(null=True)
    #: Unix times of instants that were due but had not run when the schedule was paused or
    #: redefined, or that wait for its last job. They still run, ahead of `next_at`.
    owed = models.JSONField(null=True)
    #: Set if `overlap` went from "wait" to "allow" while instants were waiting in `owed`. They
    #: then all run, whatever `catch_up` says.
    keeps_owed = models.BooleanField(null=True)
    last_run_id = models.UUIDField(null=True)
    last_job_id = models.UUIDField(null=True)
    error = UnicodeTextField(_("error"), default="")

    class Meta:
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        constraints = [models.UniqueConstraint(fields=["name"], name="zmsched_schedule_name")]
        indexes = [
            models.Index(fields=["fire_at"], name="zmsched_schedule_due"),
            PartialIndex(
                fields=["last_job_id"], name="zmsched_schedule_last", where={"every__isnull": False}
            ),
            PartialIndex(
                fields=["fingerprint"], name="zmsched_schedule_coded", where={"fingerprint__gt": ""}
            ),
        ]

    def __str__(self) -> str:
        return str(self.name)

    @property
    def stored(self) -> bool:
        return self.fingerprint in STORED

    @property
    def ended(self) -> bool:
        """Whether no instant is left to run."""
        return self.next_at >= END and not self.owed

    @property
    def owed_instants(self) -> list[datetime]:
        return [datetime.fromtimestamp(each, UTC) for each in self.owed or ()]

    @owed_instants.setter
    def owed_instants(self, instants: Sequence[datetime]) -> None:
        self.owed = [each.timestamp() for each in instants] or None
        self.keeps_owed = self.keeps_owed if instants else None

    @property
    def definition(self) -> Definition:
        return Definition(**{each.name: getattr(self, each.name) for each in fields(Definition)})


@dataclass(frozen=True)
class Cause:
    """Why instants were skipped or late, or why a run was lost. `reports.causes` words each kind.

    For a skipped or late instant, `since` and `until` bound the period that the cause lasted. For a
    lost run, `since` is when its replica was last heard from, and `until` is the end of that
    replica's rest, which is known once the handler has stopped.
    """

    kind: str
    since: datetime | None = None
    until: datetime | None = None
    #: The replica that it is about or, for a release, who asked for it.
    by: str = ""
    #: The run or job that was in the way.
    id: UUID | None = None

    def covers(self, at: datetime) -> bool:
        return (self.since or at) <= at <= (self.until or at)

    def as_json(self) -> dict[str, str]:
        return {name: str(value) for name, value in vars(self).items() if value}


class Run(models.Model):
    """The outcome of one instant of a schedule, or of `count` consecutive skipped instants."""

    class Outcome(models.TextChoices):
        RUNNING = "running", _("running")
        DONE = "done", _("done")
        FAILED = "failed", _("failed")
        TIMED_OUT = "timed-out", _("timed out")
        LOST = "lost", _("lost")
        MISSED = "missed", _("missed")
        STILL_RUNNING = "still-running", _("still running")
        PAUSED = "paused", _("paused")
        ENQUEUED = "enqueued", _("enqueued")

    id = models.UUIDField(primary_key=True)
    name = ExactCharField(_("schedule"), max_length=401)
    scheduled_for = models.DateTimeField(_("scheduled for"))
    outcome = models.CharField(_("outcome"), max_length=16, choices=Outcome)
    count = models.BigIntegerField(_("instants"), default=1)
    #: If `count` is above 1, the last instant covered. `scheduled_for` is the first.
    through = models.DateTimeField(_("through"), null=True)
    #: This is `late` for a run that began late. For a missed instant it gives the rule:
    #: `overtaken` if a newer instant replaced it, `redefined` if the schedule was changed, or NULL
    #: if it was simply too late to run.
    remark = models.CharField(max_length=16, null=True)
    cause_json = models.JSONField(null=True)
    manual = models.BooleanField(_("run by hand"), default=False)
    replica = ExactCharField(_("replica"), max_length=100, default="")
    started_at = models.DateTimeField(_("started at"), null=True)
    #: It is NULL until the run has ended, even if the run is past its timeout.
    finished_at = models.DateTimeField(_("finished at"), null=True)
    job_id = models.UUIDField(_("job"), null=True)
    error = UnicodeTextField(_("error"), default="")

    class Meta:
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        default_permissions = ["view"]
        indexes = [
            models.Index(fields=["name", "scheduled_for"], name="zmsched_run_history"),
            models.Index(fields=["finished_at"], name="zmsched_run_finished"),
        ]

    def __str__(self) -> str:
        return f"{self.name} at {self.scheduled_for}"

    @property
    def cause(self) -> Cause | None:
        if not (stored := self.cause_json):
            return None
        since, until = (
            datetime.fromisoformat(stored[each]) if each in stored else None
            for each in ("since", "until")
        )
        id = UUID(stored["id"]) if "id" in stored else None
        return Cause(stored["kind"], since, until, stored.get("by", ""), id)

    @cause.setter
    def cause(self, cause: Cause | None) -> None:
        self.cause_json = cause and cause.as_json()

    @property
    def loss(self) -> Cause | None:
        """Return the cause, if it says how the run lost its lease and not why it began late."""
        return cause if (cause := self.cause) and cause.kind in _LOSSES else None
