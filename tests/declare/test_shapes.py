"""Arguments come back as their annotations say."""

import enum
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple, Optional, TypedDict

import pydantic
import pytest
from django.db import models

from django_zmsched import DatabaseLeaseStore, InvalidPayload, Limit, Scheduler, enqueue, job
from django_zmsched.models import Job, Schedule
from django_zmsched.testing import drain

pytestmark = [pytest.mark.django_db, pytest.mark.once]


class Size(models.IntegerChoices):
    SMALL, LARGE = 1, 2


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Right(enum.Flag):
    READ, WRITE = 1, 2


@dataclass(frozen=True)
class Line:
    price: Decimal
    size: Size
    tags: tuple[str, ...] = ()


@dataclass
class Order:
    id: int
    lines: list[Line]
    earlier: "Order | None" = None
    note: str = field(init=False, default="")


@dataclass
class Refund(Order):
    pass


@dataclass
class Twin:
    id: int
    lines: list[Line]


class Buyer(pydantic.BaseModel, strict=True):
    born: date
    colour: Colour
    nick: str = pydantic.Field(alias="nickName")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Seats(pydantic.BaseModel):
    by_row: dict[int, set[int]] = pydantic.Field(alias="byRow")
    others: list["Seats"] = []


@dataclass
class Price:
    amount: int
    currency: str = "eur"

    def __post_init__(self):
        self.amount, self.currency = self.amount * 100, self.currency.upper()


class Row(TypedDict):
    size: Size
    n: int


class Pair(NamedTuple):
    colour: Colour
    n: int


LINE = Line(Decimal("9.90"), Size.LARGE, ("a",))
NOTED = Order(2, [], Order(1, [LINE]))
NOTED.note = "set later"


def taking(hint, **options):
    got = []

    def handler(value):
        got.append(value)

    handler.__annotations__ = {"value": hint}
    return job(handler, name="typed", **options), got


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Size, Size.LARGE),
        ("Colour", Colour.RED),
        (Right, Right.READ | Right.WRITE),
        (Optional[Size], None),  # noqa: UP045
        (Size, None),
        (Size | str, "other"),
        (Size | str, Size.SMALL),
        (Size | bool, True),
        (dict[Line], {"half": "annotated"}),
        (Colour | Line, LINE),
        (list[Size] | None, [Size.SMALL]),
        (Annotated[Size, "x"], Size.SMALL),
        (Literal[Colour.RED], Colour.RED),
        (set, {1}),
        (set[Size], {Size.SMALL}),
        (set[tuple[int, int]], {(1, 2)}),
        (frozenset[Line], frozenset({LINE})),
        (Sequence[Colour], [Colour.BLUE]),
        (tuple[Size, str], (Size.SMALL, "a")),
        (dict[Size, set[date]], {Size.SMALL: {date(2027, 1, 1)}}),
        (Order, NOTED),
        (Price, Price(0)),
        (Price, Price(5)),
        (Order | Twin, Twin(1, [])),
        (list[Buyer], [Buyer(born=date(2000, 1, 2), colour=Colour.RED, nickName="n")]),
        (Row, {"size": Size.SMALL, "n": 1}),
        (Pair, Pair(Colour.RED, 1)),
    ],
    ids=str,
)
def test_it_comes_back_as_itself(hint, value):
    typed, got = taking(hint)
    sent = typed.enqueue(value)
    drain()
    assert repr(got) == repr([value]) and __name__ not in sent.payload_json


@pytest.mark.parametrize(
    ("hint", "value", "why"),
    [
        (Order, Refund(1, []), "is a Refund, but would come back as Order"),
        (Login, Login(password="hunter2"), "does not give back whole"),
        (int, {1}, "needs to be annotated"),
        ("NotImported", LINE, "needs to be annotated"),
        (Order, Order(1, [Line(Decimal(1), 7)]), r"'value'\['lines'\]\[0\]\['size'\] is no member"),
    ],
    ids=str,
)
def test_what_would_not_come_back_is_refused(hint, value, why):
    with pytest.raises(InvalidPayload, match=why) as raised:
        taking(hint)[0].enqueue(value)
    assert "hunter2" not in str(raised.value)


def test_equal_sets_in_a_model_are_stored_alike():
    """Or `replace` would start a workflow over, and replicas would disagree on a schedule."""
    typed = taking(Seats)[0]
    stored = {
        typed.prepare(Seats(byRow={1: seats}, others=[Seats(byRow={2: seats})])).payload_json
        for seats in ([0, 8], [8, 0])
    }
    assert len(stored) == 1


if sys.version_info >= (3, 12):

    def test_an_alias_may_name_what_only_the_type_checker_imports():
        exec("type Rows = list[NotImported]", names := {})
        assert taking(names["Rows"])[0].enqueue([1]).payload == {"value": [1]}


def test_a_value_that_contains_itself_is_refused():
    order = Order(1, [])
    order.earlier = order
    with pytest.raises(InvalidPayload, match="contains itself"):
        taking(Order)[0].enqueue(order)


def test_a_plain_value_is_converted_if_it_fits_and_else_refused():
    typed, got = taking(Size)
    with pytest.raises(InvalidPayload, match="argument 'value' is no member of Size"):
        typed.enqueue("2")
    enqueue("typed", {"value": 2})
    assert drain() == 1 and got[0] is Size.LARGE


def test_a_stored_value_that_never_fitted_still_runs(clock, caplog):
    """Releases up to 1.1 accepted it, for a job and for a schedule."""
    typed, got = taking(Size)
    typed.enqueue(Size.SMALL), typed.schedule("s", every=60, payload={"value": Size.SMALL})
    Job.objects.update(payload_json='{"value":"2"}', options_json=None)
    Schedule.objects.update(payload_json='{"value":"3"}')
    clock.advance(60), Scheduler([typed], leases=DatabaseLeaseStore()).tick(), drain()
    assert got == ["2", "3"] and "no member of Size" in caplog.text


def test_a_member_that_is_gone_is_an_invalid_payload():
    typed, got = taking(Size, attempts=1)
    typed.enqueue(Size.SMALL)
    Job.objects.update(payload_json='{"value":3}')
    drain()
    assert (got, Job.objects.get().reason) == ([], "invalid-payload")


def test_keys_and_schedules_take_them():
    typed, got = taking(Order, limit=Limit("orders", key="{value.id}", running=1))
    assert typed.enqueue(NOTED).limit_key == "orders:2"
    assert drain() == 1 and got == [NOTED]
    assert '"id":2' in typed.schedule("s", every=60, payload={"value": NOTED}).payload_json
