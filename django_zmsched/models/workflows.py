"""A workflow's steps, and what is sent to it. Foreign keys are left out: they slow deletes."""

from typing import Any

from django.db import models, router

from .. import encryption, payloads
from .schema import DecryptingTextField, ExactCharField, PartialIndex, StampField, UnicodeTextField


class Step(models.Model):
    """The checkpoint of one step or wait. A wait's row is written when the wait begins."""

    job_id = models.UUIDField()
    name = ExactCharField(max_length=200)
    #: Tells apart a job's steps of the same name: 1 for the first, 2 for the second, and so on.
    use = models.IntegerField()
    #: `step`, `sleep`, `call`, `gather`, `receive`, `any` for `receive_any`, or `cleanup` for
    #: `on_cancel`. A step whose row is written before it has finished has the kind `begun` until
    #: then, because a replica on our release 1.1 takes every `step` row to be finished.
    kind = ExactCharField(max_length=10)
    #: The asyncio task that ran this step: "" for the handler itself, NULL if release 1.1 wrote it.
    branch = ExactCharField(max_length=16, null=True)
    #: The order in which the job's steps and waits finished, so that a later run can repeat it.
    turn = models.IntegerField(null=True)
    started_at = models.DateTimeField()
    #: The end of a sleep or of a timeout, or when a clean-up was enqueued.
    until = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    result_json = UnicodeTextField(null=True)
    #: The error that the step or wait ended with, if any: one that `throws` lists, or a timeout.
    error_type = UnicodeTextField(null=True)
    error_text = DecryptingTextField(null=True)
    #: Set if the error in `error_type` made the job fail. Replaying the job then runs this step
    #: again, instead of raising the stored error.
    fatal = models.BooleanField(null=True)

    class Meta:
        default_permissions = []
        constraints = [
            models.UniqueConstraint(fields=["job_id", "name", "use"], name="zmsched_step_call")
        ]

    def __str__(self) -> str:
        return str(self.name) if self.use == 1 else f"{self.name} #{self.use}"

    @property
    def children(self) -> models.QuerySet["InboxItem"]:
        inbox = InboxItem.objects.using(router.db_for_write(InboxItem)).exclude(child_id=None)
        return inbox.filter(job_id=self.job_id, name=self.name, use=self.use).order_by("id")

    @property
    def result(self) -> Any:
        """The step's result. Child jobs' results take a query, and are None unless done."""
        if self.kind == "cleanup":
            return None
        if self.kind not in ("call", "gather") or self.finished_at is None:
            return payloads.decode(encryption.decrypt(self.result_json or "null"))
        results = [child.value for child in self.children]
        return results if self.kind == "gather" else results[0]


class InboxItem(models.Model):
    """A row addressed to a job or a batch: an event, a child job's outcome, or bookkeeping.

    Its state says which:
    - An event is `sent`, and then `received`.
    - A child is `awaited`, and then takes the state in which that job finished.
    - `joined` says that the caller in `name` has enqueued this job too, by its key.
    - `check` asks housekeeping whether this job is in a deadlock.
    - `member` lists a job under the batch in `job_id`.
    - `batch` asks housekeeping to see whether the batch in `job_id` can close.
    """

    job_id = models.UUIDField()
    #: The name of the event, or of the `ctx.call` or `ctx.gather` that waits for the child.
    name = ExactCharField(max_length=200)
    state = ExactCharField(max_length=10)
    value_json = UnicodeTextField(null=True)
    #: When a replica should check whether this row ends the wait of the job in `job_id`. It is set
    #: to NULL after that check.
    notice_at = models.DateTimeField(null=True)
    stamp = StampField(unless_null="notice_at")

    sent_at = models.DateTimeField(null=True)
    key_digest = ExactCharField(max_length=40, null=True)
    #: How many events may follow this one before a sender has to count those that are waiting. It
    #: is NULL if release 1.1 sent the event.
    allowance = models.IntegerField(null=True)

    use = models.IntegerField(null=True)
    child_id = models.UUIDField(null=True)
    #: True if the parent's call created this child job. False if the call found an existing job
    #: with the same dedupe key.
    owned = models.BooleanField(null=True)
    #: The members of a batch are sorted by this, to list them in the order in which they were
    #: given. It is a time-ordered UUID that is made when the member is enqueued.
    place = models.UUIDField(null=True)
    error_type = UnicodeTextField(null=True)
    error_text = UnicodeTextField(null=True)

    class Meta:
        default_permissions = []
        indexes = [
            models.Index(fields=["job_id", "state", "name", "id"], name="zmsched_inbox_job"),
            PartialIndex(
                name="zmsched_inbox_child", fields=["child_id"], where={"child_id__isnull": False}
            ),
            PartialIndex(
                name="zmsched_inbox_notice",
                fields=["notice_at"],
                where={"notice_at__isnull": False},
            ),
            PartialIndex(
                name="zmsched_inbox_key",
                fields=["job_id", "key_digest"],
                where={"key_digest__isnull": False},
                unique=True,
            ),
            PartialIndex(
                name="zmsched_inbox_event",
                fields=["job_id", "id"],
                where={"sent_at__isnull": False},
            ),
        ]

    def __str__(self) -> str:
        return str(self.name)

    @property
    def value(self) -> Any:
        return payloads.decode(encryption.decrypt(self.value_json or "null"))
