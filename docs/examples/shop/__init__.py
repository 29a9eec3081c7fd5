"""One small application, on Celery and on django-zmsched."""
