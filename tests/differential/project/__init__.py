"""A Celery project, which runs either on Celery's own worker or adopted, and writes a trace."""

from .celery import app as celery_app

__all__ = ["celery_app"]
