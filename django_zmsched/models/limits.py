from django.db import models
from django.utils.translation import gettext_lazy as _

from .schema import ExactCharField, StampField


class LimitKey(models.Model):
    """A group of jobs that share a limit, such as one tenant's."""

    # This row is locked while waiting jobs of the group are let through.

    key = ExactCharField(_("key"), max_length=200, primary_key=True)
    #: The limit that was last applied, so that a deploy which changes it is noticed.
    policy = models.CharField(_("limit"), max_length=200, default="")
    shape = models.CharField(max_length=16, default="")
    #: Under a rate limit, this list holds two kinds of item: the ids of jobs that were let through
    #: and may not have started yet, and recent start times that have not been moved to `starts`
    #: yet.
    admitted = models.JSONField(default=list)
    #: The Unix times of the job starts that count against the rate limit. A time here may be later
    #: than the job's real start, but is never earlier.
    starts = models.JSONField(default=list)
    idle_at = models.DateTimeField()
    #: Under an ordered limit, the workflow that began last. No other job may start until it ends.
    holder_id = models.UUIDField(null=True)

    class Meta:
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return str(self.key)


class AdmissionRequest(models.Model):
    """Asks housekeeping to see whether a limit lets more of the jobs with this `limit_key` run."""

    # Rows are only inserted and deleted, so the callers that make requests share no lock.

    limit_key = ExactCharField(max_length=200)
    limit_name = ExactCharField(max_length=100)
    at = models.DateTimeField()
    stamp = StampField()

    class Meta:
        db_table = "django_zmsched_nudge"
        default_permissions = []
        indexes = [
            models.Index(fields=["at"], name="zmsched_nudge_due"),
            models.Index(fields=["limit_key"], name="zmsched_nudge_key"),
            models.Index(fields=["limit_name", "at", "id"], name="zmsched_nudge_limit"),
        ]

    def __str__(self) -> str:
        return str(self.limit_key)
