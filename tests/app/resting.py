"""An isolated job whose process closes its connections soon. Only its own test names it."""

import os

from django.db import connection

from django_zmsched import job
from django_zmsched.execution.runners.resources import Resources

if seconds := os.environ.get("TEST_IDLE_SECONDS"):
    Resources.IDLE_SECONDS = float(seconds)


@job(name="resting", isolated=True)
def process_and_backend():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return os.getpid(), cursor.fetchone()[0]
