"""An enqueued call is the call that was made, and an error means the same however it comes."""

import asyncio
import contextlib
import functools
import json
from collections import defaultdict, namedtuple
from unittest.mock import Mock

import pytest
from django.contrib.auth.models import User
from django.db import transaction
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy

from django_zmsched import (
    Fixed,
    GiveUp,
    InvalidPayload,
    Retry,
    Scheduler,
    Snooze,
    interval,
    job,
    payloads,
)
from django_zmsched.testing import drain
from tests.support.scenes import fresh

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def ran(sent):
    drain()
    return fresh(sent)


def supplies_a_keyword(function):
    return functools.wraps(function)(lambda *a, **k: function(*a, session="s", **k))


def supplies_the_first(function):
    return functools.wraps(function)(lambda *a, **k: function("s", *a, **k))


def reads_the_first(function):
    return functools.wraps(function)(lambda *a, **k: [a[0], function(*a, **k)])


def has_its_own(function):
    return functools.wraps(function)(lambda tenant, *a, loud=0: [tenant, loud, function(*a)])


@pytest.mark.parametrize(
    ("decorated", "args", "kwargs"),
    [
        (supplies_a_keyword(lambda n, session: [n, session]), [1], {}),
        (supplies_the_first(lambda session, n, m=0: [session, n, m]), [1], {"m": 2}),
        (reads_the_first(lambda n, m: [n, m]), [1], {"m": 2}),
        (transaction.atomic(reads_the_first(lambda n: n)), [1], {}),
        (has_its_own(lambda n: n), ["t", 1], {"loud": 1}),
    ],
)
def test_a_decorator_sees_the_call_as_it_was_made(decorated, args, kwargs):
    task = job(name="decorated")(decorated)
    assert ran(task.enqueue(*args, **kwargs)).result == task(*args, **kwargs)


def test_with_a_context_and_under_a_schedule(clock):
    task = job(name="decorated")(supplies_a_keyword(lambda ctx, n, session: [ctx.name, n, session]))
    assert (ran(sent := task.enqueue(1)).result, sent.payload) == (["decorated", 1, "s"], {"n": 1})
    seen = []
    declare = interval(1, runs="once-per-replica")
    scheduler = Scheduler([declare(supplies_a_keyword(lambda session: seen.append(session)))])
    clock.advance(1), scheduler.tick()
    assert seen == ["s"]


@pytest.mark.parametrize(
    ("decorated", "kwargs", "said"),
    [
        (transaction.atomic(lambda n: n), {}, "missing argument 'n'"),
        (supplies_a_keyword(lambda n, session: n), {"m": 1}, "takes no argument 'm'"),
        (has_its_own(lambda n: n), {"tenant": 1, "n": 1}, "decorator refuses the call"),
    ],
)
def test_a_call_that_cannot_work_is_still_refused(decorated, kwargs, said):
    with pytest.raises(InvalidPayload, match=said):
        job(name="decorated")(decorated).enqueue(**kwargs)


def generator():
    yield


@pytest.mark.parametrize(
    "hidden",
    [
        functools.wraps(generator)(lambda: generator()),
        (lambda inner: lambda: inner())(generator),
        contextlib.contextmanager(generator),
    ],
)
def test_a_job_whose_body_never_ran_is_not_done(hidden):
    assert "ran none of its body" in ran(job(name="hidden", attempts=1)(hidden).enqueue()).error


def test_an_object_with_an_async_call_is_awaited():
    class Handler:
        async def __call__(self, n):
            return n

    assert ran(job(name="object")(Handler()).enqueue(1)).result == 1


@pytest.mark.parametrize("value", [QueryDict("id=1&id=2"), MultiValueDict({"id": ["1", "2"]})])
def test_every_value_of_a_key_arrives(value):
    task = job(name="lists")(lambda data: [type(data).__name__, data.getlist("id"), data["id"]])
    assert ran(sent := task.enqueue(value)).result == task(value)
    assert json.loads(sent.payload_json)["data"]["$zmsched"] == ["dict", [["id", "2"]]]


@pytest.mark.parametrize("value", ["text", 7, {"a": [1]}])
def test_a_lazy_object_arrives_as_what_it_stands_for(value):
    echo = job(name="echo")(lambda value: value)
    assert ran(echo.enqueue([SimpleLazyObject(lambda: value)])).result == [value]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (lambda: SimpleLazyObject(User), "pass its primary key"),
        (lambda: gettext_lazy("Yes"), "is a lazy string"),
        (lambda: Mock(spec=str), "is a proxy"),
    ],
)
def test_other_stand_ins_are_refused_with_the_cause(value, said):
    with pytest.raises(InvalidPayload, match=said):
        job(name="echo")(lambda value: value).enqueue(value())


def test_a_container_that_loses_its_type_in_an_event_or_a_step_is_accepted_with_one_warning(caplog):
    class Tally(defaultdict): ...

    point = namedtuple("Point", "x")(1)
    for _ in range(2):
        payloads.encode([point, Tally()], "an event")
    assert [each for each in caplog.messages if "stored as" in each] == [
        "A Point is stored as a plain list, and read back as one",
        "A Tally is stored as a plain dict, and read back as one",
    ]


@pytest.mark.parametrize(
    ("raised", "state", "attempts", "error_type", "delay"),
    [
        ([ConnectionError()], "pending", 1, "ConnectionError", 0),
        ([ExceptionGroup("inner", [TimeoutError()])], "pending", 1, "TimeoutError", 0),
        ([ConnectionError(), KeyError()], "dead", 1, "KeyError", None),
        ([ConnectionError(), GiveUp()], "dead", 1, "GiveUp", None),
        ([Retry(after=60), Snooze(5)], "pending", 1, "Retry", 60),
        ([Snooze(5)], "pending", 0, "", 5),
    ],
)
def test_an_error_in_a_task_group(clock, raised, state, attempts, error_type, delay):
    async def fail(error):
        raise error

    @job(retry_on=OSError, backoff=lambda attempt: 1000)
    async def grouped():
        async with asyncio.TaskGroup() as group:
            for error in raised:
                group.create_task(fail(error))

    sent = ran(grouped.enqueue())
    assert (sent.state, sent.attempts, sent.error_type) == (state, attempts, error_type)
    assert delay is None or (sent.next_attempt_at - clock.now()).total_seconds() == (delay or 1000)


def test_giving_up_in_a_group_holds_under_the_default_retry_on():
    @job
    def grouped():
        raise ExceptionGroup("both", [ValueError(), GiveUp()])

    assert ran(grouped.enqueue()).reason == "gave-up"


@pytest.mark.parametrize(("retry_on", "state"), [(Exception, "pending"), (OSError, "dead")])
def test_an_inner_task_that_was_cancelled_is_an_error_like_any(retry_on, state):
    @job(retry_on=retry_on, backoff=Fixed(60))
    async def awaits():
        inner = asyncio.create_task(asyncio.sleep(60))
        inner.cancel()
        await inner

    assert (ran(sent := awaits.enqueue()).state, sent.error_type) == (state, "CancelledError")
