"""What is stored about a queue, apart from its jobs."""

from django.db import models

from .schema import ExactCharField, StampField


class Arrival(models.Model):
    """Stands for the stamps of many ready jobs that one statement inserted, on PostgreSQL.

    A stamp on each would add to the server's log, and every replica would have to read them all.
    """

    queue = ExactCharField(max_length=100)
    name = ExactCharField(max_length=200)
    priority = models.IntegerField()
    at = models.DateTimeField()
    first_id = models.UUIDField()
    stamp = StampField()

    class Meta:
        default_permissions = []

    def __str__(self) -> str:
        return f"{self.name} at {self.at}"


class PausedQueue(models.Model):
    name = ExactCharField(max_length=100, primary_key=True)
    paused_at = models.DateTimeField()

    class Meta:
        default_permissions = []

    def __str__(self) -> str:
        return str(self.name)
