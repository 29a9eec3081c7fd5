from django.db import models

from .. import encryption
from .schema import ExactCharField, UnicodeTextField


class TaskState(models.Model):
    """The state of a Celery task or group, for cases that a job's row cannot express."""

    #: A hash of the task's or the group's id, computed like a job's `key_digest`.
    digest = ExactCharField(max_length=40, primary_key=True)
    at = models.DateTimeField()
    #: The newest job that had this task id when the state was written.
    job_id = models.UUIDField(null=True)
    #: If true, this state is reported even if the job in `job_id` later changes its own.
    stands = models.BooleanField(default=False)
    #: A hash of the id of the Celery chord that needs this row. Pruning waits for that chord to
    #: end.
    chord_digest = ExactCharField(max_length=40, null=True)
    text = UnicodeTextField()

    class Meta:
        default_permissions = []
        indexes = [models.Index(name="zmsched_task_state_at", fields=["at"])]

    def __str__(self) -> str:
        return str(self.digest)

    @property
    def plain_text(self) -> str:
        return encryption.decrypt(str(self.text))
