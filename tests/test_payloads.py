from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_zmsched import InvalidOption, InvalidPayload, enqueue, job, payloads
from django_zmsched.testing import drain
from tests.app.models import Effect

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


@job
def echo(value=None):
    return value


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\x00"))
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    TEXT,
    st.datetimes(timezones=st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin")])),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.uuids(),
)
KEYS = TEXT | st.just(payloads.TAG)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)
)
def test_every_value_comes_back_as_itself(value):
    assert repr(payloads.decode(payloads.encode(value, "value"))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [date.max, time(1, 2), timedelta(-1, 5, 7), Decimal("1.10"), uuid4(), 1e100, 2**70],
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        {"z": "'; DROP TABLE x; -- %s \\ 😀", "a": {payloads.TAG: ["date", "nonsense"]}},
        "x" * (payloads.MAX_BYTES - len('{"value":""}')),
        nested(64),
    ],
    ids=["types", "fold", "text", "largest", "deepest"],
)
def test_through_the_database(db, value):
    sent = echo.enqueue(value)
    drain()
    assert repr(sent.wait(0).result) == repr(value)


# With no database fixture, any SQL would be an error of its own.
@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: float("nan"), "argument 'value' is NaN"),
        (lambda: [1, {"a": Decimal("NaN")}], r"argument 'value'\[1\]\['a'\] is NaN"),
        (lambda: "a\x00", "argument 'value' contains NUL"),
        (lambda: {"\ud800": 1}, "lone surrogate"),
        (lambda: "a\ud800", "lone surrogate"),
        (lambda: {1: 2}, "has a key of type int"),
        (lambda: Effect(), "is a model instance .Effect.; pass its primary key"),
        (lambda: {1}, "is of type set"),
        (lambda: 10**5000, "over 4,000 digits"),
        (lambda: "x" * (payloads.MAX_BYTES - 11), "argument 'value' takes the payload over 1 MiB"),
        (lambda: "é" * (payloads.MAX_BYTES // 2), "argument 'value' takes the payload over 1 MiB"),
        (lambda: "x" * 100_000_000, "over 1 MiB"),
        (lambda: [[0] * 10_000] * 10_000, "over 1 MiB"),
        (lambda: nested(65), "over 64 levels"),
        (lambda: nested(100_000), "over 64 levels"),
        (circular, "contains itself"),
    ],
)
def test_refused_before_any_sql(make, said):
    with pytest.raises(InvalidPayload, match=said):
        echo.enqueue(make())


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: echo.enqueue(valeu=1), "no argument 'valeu'; did you mean 'value'"),
        (lambda: echo.enqueue(1, 2), "2 positional arguments"),
        (lambda: echo.enqueue(1, value=2), "'value' is given twice"),
        (lambda: enqueue("record"), "record: missing argument 'key'"),
        (lambda: enqueue("anything", [1]), "must be a dict"),
        (lambda: enqueue("anything", {"a\x00": 1}), "contains NUL"),
        (lambda: echo.using(metadata={"a": object()}), "metadata 'a' is of type object"),
    ],
)
def test_arguments_that_do_not_fit(call, said):
    with pytest.raises(InvalidPayload, match=said):
        call()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dedup_key": "a"}, "unknown option 'dedup_key'; did you mean 'dedupe_key'"),
        ({"dedupe_key": ""}, "dedupe_key must have 1 to 1,000 characters"),
        ({"coalesce_key": "k" * 1001}, "coalesce_key must have 1 to 1,000"),
        ({"dedupe_key": 42}, "dedupe_key must be a string"),
        ({"dedupe_key": "a\x00"}, "dedupe_key cannot contain NUL"),
        ({"dedupe_key": "a", "coalesce_key": "b"}, "not both"),
        ({"due_at": NOON, "delay": 1}, "not both"),
        ({"due_at": NOON.replace(tzinfo=None)}, "due_at must be an aware datetime"),
        ({"due_at": NOON.date()}, "due_at must be an aware datetime"),
        ({"due_at": datetime.max.replace(tzinfo=UTC)}, "due_at must lie between"),
        ({"due_at": NOON, "expires": NOON}, "could never start"),
        ({"delay": -1}, "delay must be a duration that is not negative"),
        ({"delay": float("inf")}, "at most 100 years"),
        ({"priority": 2**31}, "priority must be a whole number"),
        ({"attempts": True}, "attempts must be a whole number"),
        ({"queue": "a\nb"}, "queue must be printable"),
        ({"replace": True}, "needs the dedupe_key"),
    ],
)
def test_refused_options(options, said):
    with pytest.raises(InvalidOption, match=said):
        echo.using(**options).enqueue()


def test_stored_text_may_have_blanks_around_it_and_nothing_else():
    assert payloads.decode(' {"a": 1}\r\n') == {"a": 1}
    with pytest.raises(InvalidPayload, match="Extra data"):
        payloads.decode('{"a": 1} {"b": 2}')
