from django.db import models

from .schema import ExactCharField, UnicodeTextField


class Memo(models.Model):
    """A text that is kept for a day, such as the jobs that a user is asked to confirm."""

    key = ExactCharField(max_length=64, primary_key=True)
    at = models.DateTimeField()
    text = UnicodeTextField(null=True)

    class Meta:
        default_permissions = []

    def __str__(self) -> str:
        return str(self.key)
