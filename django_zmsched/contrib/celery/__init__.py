"""Runs Celery tasks as jobs, and jobs on Celery workers. Safe to import before Django's set-up."""

from ...common import extras

with extras.required("celery", "django_zmsched.contrib.celery"):
    from .adoption import adopt
    from .relay import CeleryTransport, register

__all__ = ["CeleryTransport", "adopt", "register"]
