from django.db import models


class Contract(models.Model):
    seller = models.CharField(max_length=100)
    renews_at = models.DateTimeField()
    cancelled = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"Contract {self.pk} of {self.seller}"


class Reminder(models.Model):
    contract = models.ForeignKey(Contract, models.CASCADE)
    seller = models.CharField(max_length=100)
    due_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Reminder to {self.seller}"


class Offer(models.Model):
    contract = models.ForeignKey(Contract, models.CASCADE)
    state = models.CharField(max_length=10, default="open")

    def __str__(self) -> str:
        return f"Offer {self.pk}, {self.state}"
