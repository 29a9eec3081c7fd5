"""Translates the options of a Celery task into those of a job."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from fractions import Fraction
from typing import Any

from celery import Celery

from ... import conf
from ...common import values
from ...declare.limits import MAX_RATE
from ...enqueueing.limits import Limit
from . import internals

UNLOCK = "celery.chord_unlock"


def of_task(app: Celery, name: str, task: Any) -> dict[str, Any]:
    """Return a task's job options. All are spelled out, so that JOB_DEFAULTS cannot change them."""
    options = {"name": name, "attempts": 1, "retry_on": (), "atomic": False, "timeout": None}
    options |= {"queue": "default", "priority": 0, "rerun": False, "dedupe_for": 0, "keep": None}
    if task is None:  # The task is not adopted. Its job only sends it to the broker on schedule.
        return options
    options |= {
        "queue": our_queue(app, routed(app, task, {}) or app.conf.task_default_queue),
        "priority": our_priority(app, task.priority),
        "rerun": bool(task.acks_late),
        "throws": tuple(task.throws or ()),
        "limit": limit_of(app, task),
    }
    if name == UNLOCK:  # This task sends a chord's callback, which a crash must not lose or repeat.
        return options | {"atomic": True, "rerun": True, "attempts": 10, "isolated": False}
    return options | of_time_limits(*time_limits(app, task))


def time_limits(app: Celery, task: Any, given: Any = None) -> tuple[float | None, float | None]:
    """Return a task's hard and soft time limits, in seconds."""
    hard, soft = given or (None, None)
    if task is None:
        return hard, soft
    if task.name == UNLOCK:
        return None, None
    return (
        hard or task.time_limit or app.conf.task_time_limit,
        soft or task.soft_time_limit or app.conf.task_soft_time_limit,
    )


def of_time_limits(hard: float | None, soft: float | None) -> dict[str, Any]:
    """Convert Celery's time limits to job options. Only the hard limit becomes a timeout."""
    if hard:
        return {"isolated": True, "timeout": float(hard), "kill_after": 0}
    return {"isolated": True} if soft else {}


def routed(
    app: Celery, task: Any, options: Mapping[str, Any], args: Any = (), kwargs: Any = None
) -> str | None:
    given = {
        each: options.get(each) or getattr(task, each, None)
        for each in ("queue", "exchange", "routing_key")
    }
    with suppress(Exception):  # A custom router may fail without the real arguments.
        route = app.amqp.router.route(given, task.name, args, kwargs or {}, task)
        return destination(app, route)
    return None


def destination(app: Celery, route: Mapping[str, Any]) -> str:
    """Return the name of the queue to which a broker would deliver a message with this route.

    The route's exchange and routing key may lead to a different queue from the one that it names.
    """
    given = route.get("queue") or app.conf.task_default_queue
    usual, routing_key = str(getattr(given, "name", given)), route.get("routing_key")
    exchange = route.get("exchange") or getattr(given, "exchange", None)
    # Celery ignores a routing key given without an exchange, if the queue's exchange is direct.
    ignores_key = not route.get("exchange") and getattr(exchange, "type", "direct") == "direct"
    if not routing_key or ignores_key:
        return usual
    exchange = getattr(exchange, "name", exchange)
    bound = [
        str(queue.name)
        for queue in app.amqp.queues.values()
        for binding in queue.bindings or [queue]
        if getattr(binding.exchange, "name", None) == exchange and _binds(binding, routing_key)
    ]
    return usual if usual in bound or not bound else bound[0]


def _binds(binding: Any, key: str) -> bool:
    if binding.exchange.type != "topic":
        return bool(binding.exchange.type == "fanout" or binding.routing_key == key)
    wild = {"*": r"\.[^.]*", "#": r"(\..*)?"}
    words = (wild.get(each) or re.escape(f".{each}") for each in binding.routing_key.split("."))
    return re.fullmatch("".join(words), f".{key}") is not None


def queue_of(app: Celery, name: str, task: Any, queue: str) -> str:
    """Choose the job's queue. Our ROUTES setting wins, unless the caller chose another queue."""
    ours = conf.route(name)
    if ours and queue == (routed(app, task, {}) or app.conf.task_default_queue):
        return ours
    return our_queue(app, queue)


def our_queue(app: Celery, queue: str) -> str:
    return "default" if queue == app.conf.task_default_queue else queue


def our_priority(app: Celery, priority: int | None) -> int:
    """Convert Celery's priority to ours, where higher goes first. On Redis, lower goes first."""
    if not priority:
        return 0
    return -int(priority) if is_on_redis(app) else int(priority)


def is_on_redis(app: Celery) -> bool:
    broker = str(app.conf.broker_write_url).partition("://")[0]
    return any(each in broker for each in ("redis", "sentinel", "valkey"))


def limit_of(app: Celery, task: Any) -> Limit | None:
    per_second = task and internals.per_second(task.rate_limit)
    if not per_second or app.conf.worker_disable_rate_limits:
        return None
    unit = str(task.rate_limit).partition("/")[2] or "s"
    starts = Fraction(per_second * {"s": 1, "m": 60, "h": 3600}[unit]).limit_denominator(1000)
    every = f"{min(starts.numerator or 1, MAX_RATE)}/{starts.denominator}{unit}"
    return Limit(shortened(task.name.replace(":", "."), 100), rate=every)


def expiry(expires: Any) -> datetime | timedelta:
    instant = internals.instant(expires) if isinstance(expires, str | datetime) else expires
    return values.expiry(instant, "expires")


def shortened(name: str, longest: int) -> str:
    if len(name) <= longest:
        return name
    return f"{name[: longest - 13]}#{hashlib.sha256(name.encode()).hexdigest()[:12]}"
