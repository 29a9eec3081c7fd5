"""A stored payload gives the same arguments again, and an edit of it wins over its notes."""

from datetime import date
from decimal import Decimal

import pydantic
import pytest

from django_zmsched import InvalidPayload, enqueue
from django_zmsched.declare import jobspec, registry
from django_zmsched.testing import drain

from .test_roundtrip import NOON, Address, Level, Open, OwnInit, Patch, Scaled, Stamp, changed
from .test_shapes import Colour, Order, Twin, taking

pytestmark = [pytest.mark.django_db, pytest.mark.once]


class Basket(pydantic.BaseModel):
    prices: list[Scaled]
    homes: list[Address] = []


def stored(hint, value):
    """Run a job once. Return it, what it gets from then on, and the payload of that run."""
    typed, got = taking(hint)
    first = typed.enqueue(value)
    drain()
    got.clear()
    return typed, got, first.payload


@pytest.fixture(params=["known", "unknown"])
def again(request, monkeypatch):
    """Enqueue a payload by name, in a process that knows the job or in one that does not."""

    def run(payload):
        with monkeypatch.context() as patch:
            if request.param == "known":
                spec = jobspec.spec_of(registry.outsiders["typed"])
                patch.setitem(registry.project().jobs, "typed", spec)
            enqueue("typed", payload)
        drain()

    return run


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Scaled, Scaled(cents=5)),
        (Patch, Patch(name="Ann")),
        (list[OwnInit], [OwnInit(5)]),
        (Order | Twin, Twin(1, [])),
        (Order | dict, {"id": 1, "lines": []}),
    ],
    ids=str,
)
def test_an_object_takes_its_note_along(hint, value):
    typed, got, payload = stored(hint, value)
    typed.enqueue(**payload)
    drain()
    assert repr(got) == repr([value])
    assert getattr(got[0], "model_fields_set", None) == getattr(value, "model_fields_set", None)


@pytest.mark.parametrize("value", ["red", Colour.RED, [1], {1}], ids=str)
def test_a_whole_payload_keeps_the_member_of_a_union(again, value):
    _, got, payload = stored(Colour | str | list[int] | set[int], value)
    again(payload)
    assert repr(got) == repr([value])


@pytest.mark.parametrize(
    ("value", "edit", "fields"),
    [
        (Scaled(cents=5), {"cents": 7}, {"cents": 7}),
        (Patch(name="Ann"), {"age": 7}, {"name": "Ann", "age": 7}),
        (Open(total=Decimal(1)), {"total": Decimal(2), "n": 1}, {"total": Decimal(2), "n": 1}),
        (Open(at=NOON), {"at": "2027-01-01T11:00:00Z"}, {"at": NOON}),
        (Open(), {"anything": date(2027, 1, 1)}, {"anything": date(2027, 1, 1)}),
        (changed(Stamp(at=0), at=NOON), {"at": 60}, {"at": Stamp(at=60).at}),
    ],
    ids=str,
)
def test_an_edited_field_wins(again, value, edit, fields):
    _, got, payload = stored(type(value), value)
    payload["value"].update(edit)
    again(payload)
    assert {name: getattr(got[0], name) for name in got[0].model_fields_set} == fields


def test_what_is_beside_an_edit_stays_as_it_was(again):
    prices, homes = (
        [Scaled(cents=n) for n in (1, 2, 3)],
        [Address(city="Ulm"), Address(street=None)],
    )
    _, got, payload = stored(Basket, Basket(prices=prices, homes=homes))
    del payload["value"]["prices"][0], payload["value"]["homes"][0]
    payload["value"]["prices"][0]["cents"] = 7
    again(payload)
    assert got[0].model_dump(exclude_unset=True) == {
        "prices": [{"cents": 7}, {"cents": 300}],
        "homes": [{"street": None}],
    }


@pytest.mark.parametrize(("edit", "value"), [(7, 7), (2, Level.HIGH)])
def test_an_edit_may_choose_another_member_of_a_union(again, edit, value):
    _, got, payload = stored(list[Level | int], [Level.LOW, 1])
    payload["value"][0] = edit
    again(payload)
    assert repr(got) == repr([[value, 1]])


@pytest.mark.parametrize("again", ["known"], indirect=True)
def test_an_object_may_take_the_place_of_an_argument(again):
    _, got, payload = stored(Colour | str, "red")
    payload["value"] = Colour.RED
    again(payload)
    assert got == [Colour.RED]


def test_an_object_cannot_be_put_into_a_stored_one():
    typed, _, payload = stored(Patch, Patch(age=3))
    payload["value"]["home"] = Address()
    with pytest.raises(InvalidPayload, match="'value' is part of a stored payload"):
        typed.enqueue(**payload)
