"""Registers our pages on the default admin site. `register` puts them on another site."""

from django.contrib import admin

from ..models import Batch, Job, Lease, LimitKey, Run, Schedule
from .groups import BatchAdmin
from .jobs import JobAdmin
from .leases import LeaseAdmin
from .limits import LimitAdmin
from .runs import RunAdmin
from .schedules import ScheduleAdmin

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Add all of the pages to a site. They link to each other, so they come as a set."""
    pages = {
        Job: JobAdmin,
        Schedule: ScheduleAdmin,
        Run: RunAdmin,
        Lease: LeaseAdmin,
        Batch: BatchAdmin,
        LimitKey: LimitAdmin,
    }
    for model, model_admin in pages.items():
        if not site.is_registered(model):
            site.register(model, model_admin)


register(admin.site)
