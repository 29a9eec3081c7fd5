from django.db import models
from django.utils.translation import gettext_lazy as _

from ..declare.limits import LimitSpec, name_of
from .schema import ExactCharField, StampField, UnicodeTextField


class LimitKey(models.Model):
    """A group of jobs that share a limit, such as one tenant's."""

    # This row is locked while waiting jobs of the group are let through.

    key = ExactCharField(_("key"), max_length=200, primary_key=True)
    #: The limit that was last applied, so that a deploy which changes it is noticed.
    policy = models.CharField(_("limit"), max_length=200, default="")
    #: The limit that was applied instead, if this key has a `LimitSize`.
    resized = models.CharField(max_length=200, null=True)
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
    #: Set once other lines than the key's own use it. They get its room in the order in which their
    #: jobs were due (`due`) or, once any job has had a fair key, in `turns`.
    sharing = ExactCharField(max_length=5, null=True)
    #: If this row is a line whose jobs need room under other limit keys: those keys.
    needs = models.JSONField(null=True)
    #: Whether a job that is done may give its room straight to the next one in its line. It is NULL
    #: for a key that is neither shared nor resized, where the limit in the code decides.
    passes_on = models.BooleanField(null=True)

    class Meta:
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        default_permissions = ["view", "change"]

    def __str__(self) -> str:
        return str(self.key)

    @property
    def applied(self) -> LimitSpec:
        """The size that the key had when it was last checked."""
        return LimitSpec.from_policy(name_of(self.key), self.resized or self.policy)


class LimitSize(models.Model):
    """What `Limit.set` has stored for one key. A column that is NULL leaves it to the code."""

    # It is apart from `LimitKey`, so that a caller's open transaction holds no job back.
    key = ExactCharField(max_length=200, primary_key=True)
    running = models.IntegerField(null=True)
    rate = models.CharField(max_length=30, null=True)
    set_at = models.DateTimeField()
    set_by = UnicodeTextField()

    class Meta:
        default_permissions = []

    def __str__(self) -> str:
        return str(self.key)


class LimitUser(models.Model):
    """Says that the jobs of another line may be using a limit key, so that they are counted."""

    limit_key = ExactCharField(max_length=200)
    line = ExactCharField(max_length=200)
    at = models.DateTimeField()
    stamp = StampField()

    class Meta:
        default_permissions = []
        indexes = [models.Index(fields=["limit_key", "at"], name="zmsched_limituser_key")]

    def __str__(self) -> str:
        return str(self.limit_key)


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
