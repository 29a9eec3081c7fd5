from django.db import models
from django.utils.translation import gettext_lazy as _

from .schema import ExactCharField, UnicodeTextField


class Lease(models.Model):
    key = ExactCharField(_("name"), max_length=255, primary_key=True)
    holder = ExactCharField(_("holder"), max_length=255)
    expires_at = models.DateTimeField(_("expires at"))
    released = models.BooleanField(default=False)

    class Meta:
        verbose_name = _("lease")
        verbose_name_plural = _("leases")
        default_permissions = ["view", "change"]

    def __str__(self) -> str:
        return str(self.key)


class Replica(models.Model):
    """A running worker or scheduler process. A replica that started later has a higher id.

    Its jobs stay its own for as long as it keeps updating this row with heartbeats.
    """

    name = ExactCharField(_("name"), max_length=100)
    started_at = models.DateTimeField(_("started at"))
    beat_at = models.DateTimeField(_("last beat"))
    expires_at = models.DateTimeField(_("expires at"))
    #: What it serves: its schedules' fingerprints, its job names, its queues and its slots.
    serves = models.JSONField(default=dict)
    busy = models.IntegerField(_("busy slots"), default=0)
    #: Its running jobs' progress, by job id. Writing that to a job's own row would make
    #: `mark_done()` fail under REPEATABLE READ, as a concurrent update.
    progress = models.JSONField(default=dict)
    trouble = UnicodeTextField(_("trouble"), default="")

    class Meta:
        verbose_name = _("replica")
        verbose_name_plural = _("replicas")
        default_permissions = []
        constraints = [models.UniqueConstraint(fields=["name"], name="zmsched_replica_name")]

    def __str__(self) -> str:
        return str(self.name)


class Departure(models.Model):
    """The last replica that stopped firing a schedule. It outlives that replica's own row."""

    schedule = ExactCharField(max_length=401, primary_key=True)
    replica = ExactCharField(max_length=100)
    #: When the replica began to shut down or, if it died, its last heartbeat.
    at = models.DateTimeField()
    died = models.BooleanField()

    class Meta:
        default_permissions = []

    def __str__(self) -> str:
        return f"{self.replica} from {self.schedule}"


class Sample(models.Model):
    """What one replica finished in one minute, so that charts never scan the jobs."""

    minute = models.DateTimeField()
    replica = ExactCharField(max_length=100)
    done = models.IntegerField(default=0)
    failed = models.IntegerField(default=0)
    #: A histogram of how long due jobs waited to start. It maps each bucket's upper bound, in
    #: seconds, to the number of jobs in that bucket.
    lags = models.JSONField(default=dict)

    class Meta:
        default_permissions = []
        constraints = [
            models.UniqueConstraint(fields=["minute", "replica"], name="zmsched_sample_minute")
        ]

    def __str__(self) -> str:
        return f"{self.replica} at {self.minute}"


class NameSample(models.Model):
    """Counts one job name's successes and failures on all replicas, for `seconds` from `start`."""

    seconds = models.IntegerField()
    start = models.DateTimeField()
    name = ExactCharField(max_length=200)
    done = models.IntegerField(default=0)
    failed = models.IntegerField(default=0)
    #: A histogram of how long attempts ran. It maps each bucket's upper bound, in seconds, to the
    #: number of attempts in that bucket.
    run_times = models.JSONField(default=dict)
    error_type = ExactCharField(max_length=200, default="")
    error_at = models.DateTimeField(null=True)
    error_job_id = models.UUIDField(null=True)

    class Meta:
        default_permissions = []
        constraints = [
            models.UniqueConstraint(fields=["seconds", "start", "name"], name="zmsched_name_sample")
        ]

    def __str__(self) -> str:
        return f"{self.name} at {self.start}"
