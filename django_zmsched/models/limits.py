from django.db import models
from django.utils.translation import gettext_lazy as _

from .schema import ExactCharField


class LimitKey(models.Model):
    """One key of a limit, with its recent starts. Its jobs are let through under its lock."""

    key = ExactCharField(_("key"), max_length=200, primary_key=True)
    #: The limit that was last applied, so that a deploy which changes it is noticed.
    policy = models.CharField(_("limit"), max_length=200, default="")
    shape = models.CharField(max_length=16, default="")
    #: The ids of admitted jobs that may not have started, and the times of the newest starts.
    admitted = models.JSONField(default=list)
    #: The Unix times of the starts in the rate's window. Each may be late, and none is early.
    starts = models.JSONField(default=list)
    idle_at = models.DateTimeField()
    #: Under an ordered limit, the last workflow to begin. It stays first in line until it ends.
    holder_id = models.UUIDField(null=True)

    class Meta:
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return str(self.key)


class AdmissionRequest(models.Model):
    """Asks that a key be checked for room. Rows are never updated, so callers share no lock."""

    limit_key = ExactCharField(max_length=200)
    limit_name = ExactCharField(max_length=100)
    at = models.DateTimeField()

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
