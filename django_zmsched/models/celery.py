from django.db import models

from .schema import ExactCharField, UnicodeTextField


class TaskState(models.Model):
    """What Celery says of a task or a group, where that is more than a job's row can say."""

    #: Of the id. These digests are those of jobs' keys.
    digest = ExactCharField(max_length=40, primary_key=True)
    at = models.DateTimeField()
    #: The newest job with that id when this was written.
    job_id = models.UUIDField(null=True)
    #: Whether it holds whatever becomes of that job.
    stands = models.BooleanField(default=False)
    #: Of the chord that needs it. It is kept until the job that waits for that chord has ended.
    chord_digest = ExactCharField(max_length=40, null=True)
    text = UnicodeTextField()

    class Meta:
        default_permissions = []
        indexes = [models.Index(name="zmsched_task_state_at", fields=["at"])]

    def __str__(self) -> str:
        return str(self.digest)
