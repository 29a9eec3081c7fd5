from django.db import models


class Invoice(models.Model):
    """Nothing here is unique, so a period that was billed twice would show."""

    period = models.DateTimeField()

    def __str__(self) -> str:
        return f"Invoice for {self.period}"
