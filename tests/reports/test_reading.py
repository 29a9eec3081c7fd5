"""What an operator types is read as it was meant, or refused with the cause."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from django_zmsched import InvalidOption, InvalidPayload, bulk_job, job, payloads
from django_zmsched.declare import registry
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.reports import reading, words

MEANT = datetime(2027, 6, 21, 12, 45, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _in_berlin(settings):
    settings.TIME_ZONE = "Europe/Berlin"


@pytest.mark.parametrize(
    "typed",
    [
        *("2027-06-21 14.45+02:00", "2027-06-21T14.45.00 +2", "2027-06-21 14h45 CEST"),
        *("20270621T124500Z", "2027-06-21 1245 gmt", "2027-W25-1T12:45Z", "2027-6-21 18:15+5:30"),
        *("21.06.2027 14:45 europe/berlin", "6/21/2027 8:45 am America/New_York"),
        *("21 June 2027, 2:45 p.m. UTC+2", "Jun 21, 2027 12:45pm Z", "2027-06-21 12:45:00,000Z"),
        "\N{NO-BREAK SPACE}2027-06-21 07:45 \N{MINUS SIGN}0500\n",
    ],
)
def test_an_instant_in_any_spelling(typed):
    assert reading.read_instant(typed) == MEANT


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("2027-07-01 09:00", "for Europe/Berlin write 2027-07-01 09:00+02:00"),
        ("2027-01-01 09:00", "for Europe/Berlin write 2027-01-01 09:00+01:00"),
        ("2027-07-01 09:00 CET", "for Europe/Berlin on that day CEST"),
        ("2027-07-01 09:00 Europe/Berln", "did you mean 'Europe/Berlin'"),
        ("2027-10-31 02:30 Europe/Berlin", "02:30+02:00 or 2027-10-31 02:30+01:00"),
        ("2027-03-28 02:30 Europe/Berlin", "falls in a clock change"),
        ("01/06/2027 09:00Z", "may be 2027-01-06 or 2027-06-01"),
        ("2027-06-01+02:00", "has no time of day"),
        ("2027-06-01-05:00", "has no time of day"),
        *[(f"2027-06-01 09:00{zone}", "time zone") for zone in ("+5.30", "+530", "+25", "+02:60")],
        ("2027-06-01 09:00-17:00", "time zone"),
        *[(f"2027-06-01 {clock}Z", "write it like") for clock in ("14.5", "14,45", "14:45.30")],
        *[(f"2027-06-01 {clock}Z", "write it like") for clock in ("24:00", "9:60", "13:00 pm ")],
        *[(f"{day} 09:00Z", "write it like") for day in ("2027-02-30", "27-06-01", "2027-13-01")],
        ("1" * 10**6, "write it like"),
    ],
    ids=lambda each: each[:30],
)
def test_an_instant_that_is_in_doubt(typed, complaint):
    with pytest.raises(ValueError) as refusal:
        reading.read_instant(typed)
    assert complaint in str(refusal.value) and len(str(refusal.value)) < 300


def test_whatever_python_or_our_pages_print_is_read_back(settings):
    dice = random.Random(1)
    for zone in ("Europe/Berlin", "Asia/Kathmandu", "America/Sao_Paulo", "Australia/Lord_Howe"):
        settings.TIME_ZONE = zone
        for _ in range(200):
            instant = datetime.fromtimestamp(dice.randrange(10**9, 3 * 10**9), ZoneInfo(zone))
            for typed in (instant.isoformat(), str(instant), words.stamp(instant)):
                assert reading.read_instant(typed).timestamp() == instant.timestamp(), typed
            duration = timedelta(microseconds=dice.randrange(10 ** dice.randrange(1, 14)))
            for typed in (str(duration), words.exact(duration)):
                assert reading.read_duration(typed) == duration, typed
            for typed in (str(-duration), f"-{words.exact(duration)}"):
                assert reading.read_duration(typed) == -duration, typed


@pytest.mark.parametrize(
    "typed",
    [
        *("5400", "90m", " 90 MIN ", "1h30m", "1.5h", "1,5 h", "1 hour and 30 minutes"),
        *("1 h, 30 min", "1:30:00", "0 01:30:00", "PT1H30M", "pt90m", "5400000ms"),
    ],
)
def test_a_duration_in_any_spelling(typed):
    assert reading.read_duration(typed) == timedelta(minutes=90)


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("1:30", "write 1 h 30 min or 1 min 30 s"),
        *[(each, "like 5m") for each in ("1 30", "1 30:00", "1h30", "1 month", "P1M", "--5m", "h")],
        *[(each, "like 5m") for each in ("1,500", "1,500s", "1.2.3s", "1:75:00", "nan", "P")],
        ("999999999999w", "too long"),
    ],
)
def test_a_duration_that_is_in_doubt(typed, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        reading.read_duration(typed)


class Plan(Enum):
    FREE, PAID = "f", "p"


class Level(IntEnum):
    LOW, HIGH = 1, 2


@dataclass
class Line:
    amount: Decimal
    due: date = None


class Answer(TypedDict):
    card: str
    until: NotRequired[datetime]


class Pair(NamedTuple):
    id: int
    at: time


class Order(pydantic.BaseModel):
    id: int
    at: datetime | None = None


class Terms(pydantic.BaseModel):
    price: Decimal = pydantic.Field(alias="Price", gt=0)
    grace: timedelta = timedelta()
    orders: pydantic.RootModel[list[Order]] | None = None


def handler_taking(hint):
    def function(value): ...

    function.__annotations__["value"] = hint
    return spec_of(job(name="typed")(function)).handler


def received(hint, typed):
    """Return what a handler gets for this text, by way of the job's row."""
    handler = handler_taking(hint)
    stored, is_typed = handler.encode(
        "typed", reading.read_payload(f'{{"value": {typed}}}', handler)
    )
    return handler.loaded(payloads.decode(stored), strict=is_typed)["value"]


@pytest.mark.parametrize(
    ("hint", "typed", "meant"),
    [
        (datetime, '"2027-06-21T12:45:00Z"', MEANT),
        (datetime | None, '" 2027-06-21 12.45 utc"', MEANT),
        (datetime | None, "null", None),
        (datetime | str, '"2027-06-21T12:45:00Z"', "2027-06-21T12:45:00Z"),
        (date | datetime, '"2027-06-21T12:45:00Z"', MEANT),
        (date, '{"$zmsched": ["date", "2027-06-21"]}', MEANT.date()),
        (list[date], '["2027-06-21"]', [MEANT.date()]),
        (timedelta, '"5m"', timedelta(minutes=5)),
        (timedelta, "1.5", timedelta(seconds=1.5)),
        (Decimal, "19.10", Decimal("19.10")),
        (Decimal, "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
        (UUID, f'"{"A" * 32}"', UUID("a" * 32)),
        *[(int, each, 7) for each in ("7", '" 7"', "7.0")],
        *[(float, "1.5", 1.5), (float, '"1.5"', 1.5), (str, "7", "7"), (bool, '"False"', False)],
        *[(Plan, each, Plan.PAID) for each in ('"p"', '"P"', '"paid"')],
        *[(Level, each, Level.HIGH) for each in ("2", '"2"', '"High"')],
        (Literal["a", "b"], '"B "', "b"),
        (Line, '{"amount": 1.50, "due": null}', Line(Decimal("1.50"))),
        (set[UUID], f'["{"a" * 32}"]', {UUID("a" * 32)}),
        (dict[int, Line], '{"7": {"amount": "2"}}', {7: Line(Decimal(2))}),
        (Answer, '{"card": "c", "until": "2027-06-21 12:45Z"}', {"card": "c", "until": MEANT}),
        (Pair, '["1", "14.45"]', Pair(1, time(14, 45))),
        (tuple[int, ...], '[1, "2"]', (1, 2)),
        (Order, '{"id": 1}', Order(id=1)),
        (Order, '{"id": 1, "at": "2027-06-21 12.45Z"}', Order(id=1, at=MEANT)),
        (Terms, '{"Price": 19.10, "grace": "5m"}', Terms(Price=Decimal("19.10"), grace=300)),
        (pydantic.AwareDatetime, '"2027-06-21T12:45Z"', MEANT),
        (dict[datetime, Decimal], '{"2027-06-21T12:45Z": 1}', {MEANT: Decimal(1)}),
        (dict[Decimal, Line], '{"1.5": {"amount": 2}}', {Decimal("1.5"): Line(Decimal(2))}),
        (Any, '{"a": [1.10, "2027-06-21"]}', {"a": [1.1, "2027-06-21"]}),
    ],
)
def test_json_is_read_by_the_annotation(hint, typed, meant):
    assert repr(received(hint, typed)) == repr(meant)


@pytest.mark.parametrize(
    ("hint", "typed", "complaint"),
    [
        *[(int, each, "'value' must be int, not") for each in ('"abc"', "1.5", "true", "null")],
        *[(int, each, "must be int") for each in ('"1.000"', '"1,000"', '"1e999999999"', "[1]")],
        *[(str, "1.10", "must be str"), (bool, '"no"', "must be bool"), (bool, "1", "not 1")],
        *[(Decimal, each, "must be Decimal") for each in ('"NaN"', '"19,99"', "false")],
        (datetime, '"2027-07-01T00:00:00"', "write 2027-07-01 00:00+02:00"),
        (datetime | None, "1800000000", "must be datetime, not 1800000000"),
        (date, '"2027-06-21T12:45Z"', "write it like 2027-03-01"),
        (timedelta, '"1:30"', "is ambiguous"),
        (int | UUID, '"x"', "must be int | UUID"),
        *[(Plan, '"gold"', 'must be "f" | "p"'), (Level, "true", "must be 1 | 2, not true")],
        (Literal[1], "true", "must be 1"),
        (list[str], '"abc"', "must be list[str]"),
        (list[Line], '[{"amount": "x"}]', "'value'[0]['amount'] must be Decimal"),
        (Line, '{"amuont": 1}', "did you mean 'amount'"),
        *[(Line, "{}", "['amount'] is missing"), (Answer, "{}", "['card'] is missing")],
        (tuple[int, int], "[1]", "must be tuple[int, int]"),
        (dict[int, str], '{"x": "y"}', "has a key that is not"),
        (Counter[str], "[]", "must be Counter[str]"),
        (Order, '{"id": "1.000"}', "'value'['id'] must be int"),
        (Order, '{"id": 1, "at": "2027"}', "'value'['at'] must be datetime"),
        (Order, '{"id": 1, "att": null}', "did you mean 'at'"),
        (Terms, '{"Price": 0}', "['Price'] does not fit Terms: Input should be greater than 0"),
        (Terms, '{"Price": 1, "grace": "01:30"}', "is ambiguous"),
        (Terms, '{"Price": 1, "orders": [{"id": true}]}', "['orders'][0]['id'] must be int"),
        *[(Pair, each, "must be [id: int, at: time]") for each in ("[1]", '[1, "9:00", 3]')],
        (dict[float, int], '{"x": 1}', "has a key that must be float"),
        (dict[Decimal, int], '{"1": 1, "1.0": 2}', "two keys that mean the same"),
        (Literal["none"], "null", 'must be "none", not null'),
        (Any, "[" * 400 + "]" * 400, "nested"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_json_that_does_not_fit_is_refused_with_the_place(hint, typed, complaint):
    with pytest.raises(InvalidPayload) as refusal:
        received(hint, typed)
    assert complaint in str(refusal.value)


def test_defaults_keywords_and_a_bulk_jobs_item():
    def function(ctx, plan: Plan, lines: list[Line], *, count: int = None, **more: date): ...  # noqa: RUF013

    handler = spec_of(job(name="many")(function)).handler
    typed = '{"plan": "f", "lines": [], "count": null, "from": "2027-06-21"}'
    assert reading.read_payload(typed, handler)["from"] == MEANT.date()
    assert reading.describe_parameters(handler) == (
        'plan: "f" | "p", lines: list[{amount: Decimal, due: date}], count: int (optional), '
        "any others"
    )

    def together(days: list[date]): ...

    of_items = spec_of(bulk_job(name="items")(together)).handler
    assert reading.read_payload('{"item": "2027-06-21"}', of_items) == {"item": MEANT.date()}
    assert reading.describe_parameters(of_items) == "item: date"


EXTEND = "extend"


async def negotiate(ctx):
    answer: Answer = await ctx.areceive("answer", 60)
    until: datetime = ctx.receive(EXTEND)
    choice: tuple[str, Decimal] = ctx.receive_any("raise", "lower")
    day: date
    day = ctx.receive(name="day")
    return day, answer, until, choice, ctx.receive("other")


def test_an_event_is_read_by_the_annotation_of_the_variable_that_receives_it(monkeypatch):
    monkeypatch.setitem(registry.project().jobs, "deal", spec_of(job(name="deal")(negotiate)))
    at = '"2027-06-21T12:45:00Z"'
    assert reading.read_event(f'{{"card": 7, "until": {at}}}', "deal", "answer")["until"] == MEANT
    assert reading.read_event(at, "deal", " extend") == MEANT
    assert repr(reading.read_event("1.10", "deal", "lower")) == "Decimal('1.10')"
    assert (
        reading.read_event(at, "deal", "other") == reading.read_event(at, "gone", "x") == at[1:-1]
    )
    assert reading.read_event('"2027-06-21"', "deal", "day") == MEANT.date()
    assert reading.describe_event("deal", "answer") == "{card: str, until: datetime}"
    with pytest.raises(InvalidPayload, match="the value 'card' is missing"):
        reading.read_event("{}", "deal", "answer")
