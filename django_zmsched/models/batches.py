from django.db import models, router
from django.utils.translation import gettext_lazy as _

from .jobs import Job
from .schema import ExactCharField, PartialIndex, UnicodeTextField
from .workflows import InboxItem


class Batch(models.Model):
    id = models.UUIDField(primary_key=True)
    #: It is `open` until the members have finished, and then `done` or `failed`.
    state = ExactCharField(_("state"), max_length=10, default="open")
    total = models.IntegerField(_("jobs"), default=0)
    #: How many members were existing jobs, found by their dedupe or coalesce keys. If any were,
    #: every member is listed in `InboxItem`.
    joined = models.IntegerField(null=True)
    #: The name of the first member job. This, `dead` and `cancelled` are stored here so that the
    #: batch can still be described after its jobs have been pruned.
    name = ExactCharField(_("name"), max_length=200, null=True)
    dead = models.IntegerField(null=True)
    cancelled = models.IntegerField(null=True)
    created_at = models.DateTimeField(_("created at"))
    finished_at = models.DateTimeField(_("finished at"), null=True)
    then_json = UnicodeTextField(null=True)
    on_failure_json = UnicodeTextField(null=True)
    callback_id = models.UUIDField(_("callback"), null=True)

    class Meta:
        verbose_name = _("batch")
        verbose_name_plural = _("batches")
        default_permissions = ["view", "change"]
        indexes = [
            models.Index(fields=["state", "finished_at"], name="zmsched_batch_state"),
            PartialIndex(name="zmsched_batch_open", fields=["id"], where={"state": "open"}),
        ]

    def __str__(self) -> str:
        return str(self.id)

    @property
    def jobs(self) -> models.QuerySet[Job]:
        """The batch's members, in the order given."""
        jobs = Job.objects.using(router.db_for_write(Job))
        if not self.joined:
            return jobs.filter(batch_id=self.id).order_by("id")
        listed = InboxItem.objects.using(jobs.db).filter(job_id=self.id, state="member")
        place = listed.filter(child_id=models.OuterRef("pk")).values("place")[:1]
        return jobs.filter(pk__in=listed.values("child_id")).order_by(models.Subquery(place))
