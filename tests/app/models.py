import os
import time

from django.db import models


class Effect(models.Model):
    """What a handler did. Nothing is unique, so that an effect which happens twice shows."""

    key = models.CharField(max_length=200, db_index=True)
    detail = models.CharField(max_length=200, default="")
    pid = models.IntegerField(default=os.getpid)
    at = models.FloatField(default=time.time)

    def __str__(self):
        return self.key
