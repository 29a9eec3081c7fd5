"""Defines the schedule decorators. They only record options, so Django need not be set up."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date, tzinfo
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from ..common.values import Duration
from . import djangotasks, origins
from .schedulespec import MARK, Declaration

T = TypeVar("T")


class TimingOptions(TypedDict, total=False):
    time_zone: str | tzinfo | None
    tolerance: Duration
    catch_up: Literal["none", "latest", "all"]
    jitter: Duration
    payload: Mapping[str, Any] | None
    expires: Duration | None
    starts_at: date | None
    ends_at: date | None
    overlap: Literal["skip", "wait", "allow"] | None
    queue: str | None
    priority: int | None


class ScheduleOptions(TimingOptions, total=False):
    runs: Literal["once-per-cluster", "once-per-replica"]
    name: str
    aliases: Sequence[str]
    timeout: Duration | None
    atomic: bool
    enabled: bool


def cron(expression: str, **options: Unpack[ScheduleOptions]) -> Callable[[T], T]:
    """Run a function, a method or a class's `run` at the instants of a cron expression."""
    return _declare("@cron", Declaration("cron", expression, options))


def interval(every: Duration, **options: Unpack[ScheduleOptions]) -> Callable[[T], T]:
    """Run a function, a method or a class's `run` repeatedly, with `every` between runs."""
    return _declare("@interval", Declaration("every", every, options))


def rrule(rule: str, **options: Unpack[ScheduleOptions]) -> Callable[[T], T]:
    """Run a function, a method or a class's `run` by a rule of RFC 5545, from `starts_at` on."""
    return _declare("@rrule", Declaration("rrule", rule, options))


def _declare(decorator: str, declaration: Declaration) -> Callable[[T], T]:
    if callable(declaration.trigger):
        raise TypeError(f"{decorator} needs arguments: when to run, and runs=...")

    def record(target: T) -> T:
        # A django.tasks Task is frozen, so record the schedule on its function instead.
        holder = djangotasks.function_of(target) or target
        name = declaration.options.get("name") or getattr(holder, "__qualname__", holder)
        origin = origins.note("schedule", f"{name} ({declaration.trigger})", holder)
        setattr(holder, MARK, (declaration._replace(origin=origin), *vars(holder).get(MARK, ())))
        return target

    return record
