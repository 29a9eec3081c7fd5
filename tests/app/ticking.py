"""Schedules for real processes, which name this module in MODULES."""

from django_zmsched import cron, interval
from django_zmsched.store import db

from .tasks import note


@cron("* * * * * *", name="tick", runs="once-per-cluster")
def tick(ctx):
    note(
        f"tick {ctx.scheduled_for.timestamp():.0f}", (db.now() - ctx.scheduled_for).total_seconds()
    )


@interval(0.2, name="local", runs="once-per-replica")
def local():
    print("local ran")
