"""A job's checkpoints and its inbox. They have no foreign keys, which would slow every delete."""

from typing import Any

from django.db import models, router

from .. import payloads
from .schema import ExactCharField, PartialIndex, UnicodeTextField


class Step(models.Model):
    """The checkpoint of one step or wait. A wait's row is written when the wait begins."""

    job_id = models.UUIDField()
    name = ExactCharField(max_length=200)
    #: Counts the job's calls of this name, from 1.
    use = models.IntegerField()
    #: It is `step`, `sleep`, `call`, `gather`, `receive`, or `any` for `receive_any`. An asyncio
    #: task's step is `begun` until it ends, since release 1.1 takes any `step` for finished.
    kind = ExactCharField(max_length=10)
    #: The asyncio task that made the call, or "" for the handler's own. Release 1.1 records none.
    branch = ExactCharField(max_length=16, null=True)
    #: The order in which the calls got their answers.
    turn = models.IntegerField(null=True)
    started_at = models.DateTimeField()
    #: The end of a sleep or of a timeout.
    until = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    result_json = UnicodeTextField(null=True)
    #: The error that the call ended with, if any: one that `throws` lists, or a timeout.
    error_type = UnicodeTextField(null=True)
    error_text = UnicodeTextField(null=True)
    #: Set if that error ended the job, so that a replay makes the call again.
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
        """The call's result. For children this is a query, and one that is not done gives None."""
        if self.kind not in ("call", "gather") or self.finished_at is None:
            return payloads.decode(self.result_json or "null")
        results = [child.value for child in self.children]
        return results if self.kind == "gather" else results[0]


class InboxItem(models.Model):
    """An event that was sent to a job, the place where a child's end will arrive, or a note.

    Its state says which:
    - An event is `sent`, and then `received`.
    - A child is `awaited`, and then as it has ended.
    - `joined` says that the caller in `name` has asked for this job too.
    - `check` asks housekeeping whether this job is in a deadlock.
    - `member` lists a job under the batch in `job_id`.
    - `batch` asks housekeeping to look at that batch, which otherwise awaits a member as a child.
    """

    job_id = models.UUIDField()
    #: The name of the event, or of the call that waits for the child.
    name = ExactCharField(max_length=200)
    state = ExactCharField(max_length=10)
    value_json = UnicodeTextField(null=True)
    #: From this time on, housekeeping has to check whether the item has ended the job's wait.
    notice_at = models.DateTimeField(null=True)

    sent_at = models.DateTimeField(null=True)
    key_digest = ExactCharField(max_length=40, null=True)

    use = models.IntegerField(null=True)
    child_id = models.UUIDField(null=True)
    #: Whether the call made the child, and did not find it under its key.
    owned = models.BooleanField(null=True)
    #: Sorts a batch's members in the order given. It is the id that each got, or would have if new.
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
        ]

    def __str__(self) -> str:
        return str(self.name)

    @property
    def value(self) -> Any:
        return payloads.decode(self.value_json or "null")
