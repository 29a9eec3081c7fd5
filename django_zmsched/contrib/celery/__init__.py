"""Runs Celery's tasks as jobs, and jobs on Celery's workers. It imports before Django is set up."""

from ...common import extras

with extras.required("celery", "django_zmsched.contrib.celery"):
    from .adoption import adopt
    from .relay import CeleryTransport, register

__all__ = ["CeleryTransport", "adopt", "register"]
