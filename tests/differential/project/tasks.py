import asyncio
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress
from datetime import datetime

import structlog
from celery import exceptions, shared_task
from celery.contrib.abortable import AbortableTask
from celery.result import allow_join_result
from celery_once import QueueOnce
from celery_singleton import Singleton

from tests.support.waiting import until

from . import trace
from .setup import FOLDER

tenant, hoard = [None], []


def task(**options):
    return lambda function: shared_task(function, **{"name": function.__name__, **options})


def reach(gate):
    """Say that the task has come this far, and wait for the scenario to let it go on."""
    trace.note("at", gate)
    until((FOLDER / gate).exists, timeout=120)


def is_first(mark):
    first = not (FOLDER / mark).exists()
    (FOLDER / mark).touch()
    return first


@task()
def echo(*args, **kwargs):
    return [args, kwargs]


@task()
def add(x, y):
    return x + y


@task()
def total(numbers):
    return sum(numbers)


@task()
def held(gate):
    try:
        reach(gate)
    finally:
        trace.note("left", gate)
    return "whole"


@task(acks_late=True)
def held_late(gate):
    return held.run(gate)


@task(throws=(KeyError,))
def expected():
    raise KeyError("expected")


@task()
def errback(request, exc, traceback):
    said = [request.id, trace.shown(exc)]
    trace.note("errback", said, about=f"{request.id} errback")


@task()
def errback_task(task_id):
    trace.note("errback task", task_id)


@task(bind=True, max_retries=2)
def flaky(self, succeeds_at, **how):
    if self.request.retries < succeeds_at:
        raise self.retry(exc=OSError("down"), **{"countdown": 0, **how})
    return self.request.retries


@task(bind=True)
def retries_at(self, naive):
    return self.request.retries or self.retry(eta=datetime.fromisoformat(naive))


@task(autoretry_for=(OSError,), max_retries=1, default_retry_delay=0)
def automatic():
    raise OSError("down")


@task(bind=True)
def routed(self):
    return self.request.retries or self.retry(countdown=0)


@task(bind=True)
def delivery(self):
    return [self.request.delivery_info[each] for each in ("exchange", "routing_key")]


@task(bind=True)
def ignores(self):
    self.update_state(state="SKIPPED", meta={"why": "no need"})
    raise exceptions.Ignore


@task(acks_late=True)
def rejects(mark=None):
    if mark is None or is_first(mark):
        raise exceptions.Reject("no", requeue=mark is not None)


@task(soft_time_limit=0.2)
def gentle(catches):
    with suppress(*[exceptions.SoftTimeLimitExceeded] * catches):
        time.sleep(120)
    return "caught"


@task(time_limit=1)
def stubborn():
    while True:
        with suppress(BaseException):
            time.sleep(120)


@task()
def dies(mark):
    if is_first(mark):
        os.kill(os.getpid(), signal.SIGKILL)


@task(acks_late=True)
def dies_late(mark):
    dies.run(mark)


@task(acks_late=True, reject_on_worker_lost=True)
def dies_and_returns(mark):
    dies.run(mark)


@task()
def exits():
    sys.exit(3)


@task(acks_late=True, reject_on_worker_lost=True)
def exits_and_returns(mark):
    if is_first(mark):
        sys.exit(3)


@task()
def tidies(gate):
    try:
        reach(gate)
    except exceptions.SoftTimeLimitExceeded:
        trace.note("tidied")
    finally:
        trace.note("left tidies")


@task(bind=True)
def pings_its_node(self):
    return [*self.app.control.inspect([self.request.hostname], timeout=30).ping().values()]


@task()
def keeps_to_itself(name, gate):
    tenant[0] = name
    (FOLDER / name).mkdir()
    os.chdir(FOLDER / name)
    reach(gate)
    return [tenant[0], os.path.basename(os.getcwd())]


@task()
def surroundings():
    is_main = threading.current_thread() is threading.main_thread()
    try:
        return [is_main, asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "looped"))]
    except RuntimeError:
        return [is_main, "no loop"]


@task()
def process(then=None):
    trace.note("process", os.getpid())
    if then == "grows":
        hoard.append(os.urandom(2**20) * 300)
    elif then == "fails":
        raise OSError("down")


@task(bind=True)
def waits(self, allowed):
    other = add.apply_async((1, 1), task_id=f"{self.request.id}-other")
    with allow_join_result() if allowed else nullcontext():
        return other.get(60)


@task(base=AbortableTask, bind=True)
def abortable(self, gate, reports_last=False):
    self.update_state(state="PROGRESS", meta={"current": 1, "total": 2})
    reach(gate)
    if reports_last:
        self.update_state(state="PROGRESS", meta={"current": 2, "total": 2})
    return self.is_aborted()


@task(bind=True, track_started=True)
def reports(self, gate):
    reach(f"{gate}-started")
    self.update_state(state="PROGRESS", meta={"current": 1, "total": 2})
    reach(gate)


@task(ignore_result=True)
def forgettable():
    return "secret"


@task()
def unstorable():
    return {1}


@task(bind=True)
def replaced(self, n):
    return self.replace(add.s(n, 100))


@task(base=Singleton)
def singleton(key):
    return key


@task(base=QueueOnce)
def once(key):
    return key


@task(name="alerts.send")
def alert():
    return "sent"


@task()
def request_id():
    return structlog.contextvars.get_contextvars().get("request_id")


@task(bind=True)
def sends_event(self):
    self.send_event("task-progress", done=1)
    return "went on"


@task(bind=True)
def ticks(self, kind, value):
    headers = {k: self.request.get(k) for k in ("tenant", "celery_beat_task")}
    trace.note(f"tick {kind}", [repr(value), headers])


@task()
def lines_up(place):
    trace.note("in line", place)


@task(rate_limit="2/m")
def limited():
    pass
