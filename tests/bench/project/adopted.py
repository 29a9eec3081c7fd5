"""The no-op task of the Celery adapter, in an app that is adopted."""

from celery import Celery

from django_zmsched.contrib.celery import adopt
from tests.bench.project import handlers

app = Celery(broker="redis+socket:///nonexistent/broker.sock")
app.conf.worker_concurrency = 2
adopt(app)


@app.task(name="early")
def early(n: int) -> None:
    handlers.noop(n)


@app.task(name="late", acks_late=True)
def late(n: int) -> None:
    handlers.noop(n)
