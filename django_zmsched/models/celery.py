from django.db import models

from .schema import ExactCharField, UnicodeTextField


class TaskState(models.Model):
    """Holds what Celery reports of a task or a group, where a job's row cannot say it."""

    #: A hash of the task's or the group's id, computed like a job's `key_digest`.
    digest = ExactCharField(max_length=40, primary_key=True)
    at = models.DateTimeField()
    #: The newest job that had this task id when the state was written.
    job_id = models.UUIDField(null=True)
    #: Whether this state remains true, whatever becomes of that job.
    stands = models.BooleanField(default=False)
    #: A hash of the id of the chord that needs this state, which is kept until that chord has
    #: ended.
    chord_digest = ExactCharField(max_length=40, null=True)
    text = UnicodeTextField()

    class Meta:
        default_permissions = []
        indexes = [models.Index(name="zmsched_task_state_at", fields=["at"])]

    def __str__(self) -> str:
        return str(self.digest)
