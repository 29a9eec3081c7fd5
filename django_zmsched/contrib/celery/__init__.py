"""Celery's tasks as jobs, and jobs on Celery's workers. It needs no Django set-up to import."""

from ...common import extras

with extras.required("celery", "django_zmsched.contrib.celery"):
    from .adoption import adopt
    from .relay import CeleryTransport, register

__all__ = ["CeleryTransport", "adopt", "register"]
