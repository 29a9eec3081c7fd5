"""A schedule whose first run lasts until it is aborted. Only its own tests name this module."""

from django_zmsched import cron
from django_zmsched.models import Run


@cron("* * * * * *", name="linger", runs="once-per-cluster")
def linger(ctx):
    if not Run.objects.filter(outcome="lost").exists():
        ctx.signal.wait(120)
