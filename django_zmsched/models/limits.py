from django.db import models
from django.utils.translation import gettext_lazy as _

from .schema import ExactCharField


class LimitKey(models.Model):
    """The lock under which one key's jobs are let through, and the memory of its rate."""

    key = ExactCharField(_("key"), max_length=200, primary_key=True)
    #: The limit that was last applied, so that a deploy which changes it is noticed.
    policy = models.CharField(_("limit"), max_length=200, default="")
    shape = models.CharField(max_length=16, default="")
    #: Ids of jobs that were let through and may not have started yet, and the newest starts.
    admitted = models.JSONField(default=list)
    #: Unix times, none earlier than the start that it stands for.
    starts = models.JSONField(default=list)
    idle_at = models.DateTimeField()
    #: Under an ordered limit, the last workflow to begin. It is first in line until its end.
    holder_id = models.UUIDField(null=True)

    class Meta:
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return str(self.key)


class AdmissionRequest(models.Model):
    """Asks that a key's held jobs be checked for room. Never updated, so callers share no lock."""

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
