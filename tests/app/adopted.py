"""An adopted Celery app, for replicas that name this module in MODULES."""

import os
import signal
import time

from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded
from django.db import connection

from django_zmsched.contrib.celery import adopt

from . import tasks

app = Celery("adopted", broker="redis+socket:///nonexistent/broker.sock")
app.config_from_object("django.conf:settings", namespace="CELERY")
adopt(app)
set_up = []
signals.worker_process_init.connect(lambda **said: set_up.append(os.getpid()), weak=False)


@app.task(name="gentle", soft_time_limit=0.2, time_limit=30)
def gentle():
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        return set_up == [os.getpid()]


@app.task(name="stubborn")
def stubborn():
    while True:
        try:
            time.sleep(60)
        except Exception:
            tasks.note("caught")


@app.task(name="errback")
def errback(request, exc, traceback):
    tasks.note(type(exc).__name__)


@app.task(name="early", bind=True)
def early(self):
    self.update_state(state="WORKING")
    time.sleep(60)


@app.task(name="late", acks_late=True, bind=True)
def late(self):
    if self.request.delivery_info["redelivered"]:
        return "redelivered"
    self.update_state(state="WORKING")
    return time.sleep(60)


def _held(folder):
    tasks.trace(folder, "started")
    tasks.wait_for_file(folder, "go")


app.task(name="held")(_held), app.task(name="held late", acks_late=True)(_held)


@app.task(name="fatal", acks_late=True, reject_on_worker_lost=True)
def fatal():
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="sleeps")
def sleeps():
    time.sleep(60)


@app.task(name="looks.again", bind=True)
def looks_again(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return connection.schema_name


@app.task(name="looks")
def looks():
    return connection.schema_name
