"""Values of generated types come back as they were sent. EXAMPLES=20000 makes a long run."""

import dataclasses
import enum
import os
from collections import Counter, OrderedDict, defaultdict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import count
from typing import Any, Generic, Literal, NamedTuple, TypeVar, Union
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType, TypedDict

from django_zmsched import InvalidPayload, payloads
from django_zmsched.declare import results
from django_zmsched.declare.handlers import Handler

pytestmark = pytest.mark.once
T = TypeVar("T")
Page = TypeAliasType("Page", list[T], type_params=(T,))
Level = enum.IntEnum("Level", "LOW HIGH")
Word = enum.StrEnum("Word", "A B")
Mixed = enum.Enum("Mixed", {"ONE": 1, "A": "a", "PAIR": (1, 2), "NONE": None})
Bare = NamedTuple("Bare", [("x", int)])  # noqa: UP014
NUMBERS = count()


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Sku(str):
    pass


class Kind(NamedTuple):
    hint: Any
    values: st.SearchStrategy
    hashable: bool = False


# Few values, so that those of different types are often stored alike.
INTS, TEXTS = st.integers(0, 2), st.sampled_from(["a", "1", "", "é", "2027-01-01", "$zmsched"])
ZONES = st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin")])
SCALARS = [
    Kind(int, INTS, True),
    Kind(str, TEXTS, True),
    Kind(bool, st.booleans(), True),
    Kind(float, st.sampled_from([1.0, -0.0, 0.1]), True),
    Kind(type(None), st.none(), True),
    Kind(Decimal, st.sampled_from([Decimal(1), Decimal("1.10")]), True),
    Kind(UUID, st.just(UUID(int=1)), True),
    Kind(date, st.just(date(2027, 1, 1)), True),
    Kind(datetime, ZONES.map(lambda zone: datetime(2027, 1, 1, tzinfo=zone)), True),
    Kind(timedelta, INTS.map(timedelta), True),
    *(Kind(each, st.sampled_from(each), True) for each in (Level, Word, Mixed)),
    Kind(Literal[Level.LOW, "a"], st.sampled_from([Level.LOW, "a"]), True),
    Kind(Any, INTS | TEXTS | st.lists(st.just(Decimal(1)), max_size=1)),
]
#: No annotation brings these back, so they are the ones to refuse.
LOST = st.sampled_from([Level.LOW, Word.A, Bare(1), Counter("a"), Sku("a"), {1}, {1: 1}])


def double(value):
    return value * 2 if type(value) in (int, str, list) else value


def make_dataclass(draw, name, fields):
    style = draw(st.sampled_from(["plain", "frozen", "no eq", "post init", "own init", "slots"]))

    def post_init(self):
        self.a = double(self.a)

    def init(self, **given):
        vars(self).update({name: double(each) for name, each in given.items()})

    kind = dataclasses.make_dataclass(
        name,
        [(n, k.hint, dataclasses.field(compare=draw(st.booleans()))) for n, k in fields.items()],
        namespace={"post init": {"__post_init__": post_init}, "own init": {"__init__": init}}.get(
            style
        ),
        init=style != "own init",
        eq=style != "no eq",
        frozen=style == "frozen",
        slots=style == "slots",
    )
    values = st.builds(lambda given: kind(**given), all_of(fields))
    return Kind(kind, values, style == "frozen" and all(k.hashable for k in fields.values()))


def make_model(draw, name, fields):
    validator = pydantic.field_validator("a")(lambda value: double(value))
    try:
        kind = pydantic.create_model(
            name,
            __config__=pydantic.ConfigDict(extra="allow"),
            __validators__={"double": validator} if draw(st.booleans()) else {},
            **{name: (each.hint, None) for name, each in fields.items()},
        )
    except pydantic.PydanticUserError:
        return make_dataclass(draw, name, fields)

    def build(given):
        try:
            return kind(**given)
        except (pydantic.ValidationError, TypeError):
            return kind()

    some = {name: each.values for name, each in fields.items()} | {"extra": SCALARS[5].values}
    return Kind(kind, st.fixed_dictionaries({}, optional=some).map(build))


def all_of(fields):
    return st.fixed_dictionaries({name: each.values for name, each in fields.items()})


@st.composite
def kinds(draw, depth=3):
    forms = "scalar list set tuple pair dict union union alias box named typed data data model"
    form = draw(st.sampled_from(forms.split())) if depth else "scalar"
    if form == "scalar":
        return draw(st.sampled_from([*SCALARS, Kind(Any, LOST)]))
    a, b = draw(kinds(depth - 1)), draw(kinds(draw(st.integers(0, depth - 1))))
    name, fields = f"Made{next(NUMBERS)}", {"a": a, "b": b}
    key = b if b.hashable else draw(st.sampled_from(SCALARS[:-1]))
    match form:
        case "list" | "alias":
            return Kind((list if form == "list" else Page)[a.hint], st.lists(a.values, max_size=2))
        case "set":
            whole = draw(st.sampled_from([set, frozenset]))
            values = st.lists(key.values, max_size=3).map(whole)
            return Kind(whole[key.hint], values, whole is frozenset)
        case "tuple":
            return Kind(tuple[a.hint, ...], st.lists(a.values, max_size=2).map(tuple), a.hashable)
        case "pair":
            values = st.tuples(a.values, b.values)
            return Kind(tuple[a.hint, b.hint], values, a.hashable and b.hashable)
        case "dict":
            whole = draw(st.sampled_from([dict, dict, OrderedDict, defaultdict]))
            entries = st.lists(st.tuples(key.values, a.values), max_size=2)
            make = (lambda each: defaultdict(list, each)) if whole is defaultdict else whole
            return Kind(whole[key.hint, a.hint], entries.map(make))
        case "union":
            hint = Union[a.hint, b.hint]  # noqa: UP007
            return Kind(hint, a.values | b.values, a.hashable and b.hashable)
        case "box":
            return Kind(Box[a.hint], a.values.map(Box))
        case "named":
            kind = NamedTuple(name, [("a", a.hint), ("b", b.hint)])  # noqa: UP014
            values = st.tuples(a.values, b.values).map(kind._make)
            return Kind(kind, values, a.hashable and b.hashable)
        case "typed":
            return Kind(TypedDict(name, {"a": a.hint, "b": b.hint}), all_of(fields))
    return (make_dataclass if form == "data" else make_model)(draw, name, fields)


CASES = kinds().flatmap(lambda kind: st.tuples(st.just(kind.hint), kind.values))


def picture(value):
    """Describe all that a handler can see of a value, in a form that compares by `==`."""
    if isinstance(value, pydantic.BaseModel):
        seen = picture(dict(vars(value))), picture(value.model_extra), value.model_fields_set
    elif dataclasses.is_dataclass(value):
        seen = [picture(getattr(value, each.name)) for each in dataclasses.fields(value)]
    elif isinstance(value, dict):
        seen = sorted(([picture(k), picture(v)] for k, v in value.items()), key=repr)
        seen.append(getattr(value, "default_factory", None))
    elif isinstance(value, set | frozenset):
        seen = sorted(map(picture, value), key=repr)
    elif isinstance(value, list | tuple):
        seen = list(map(picture, value))
    elif isinstance(value, datetime):
        seen = value.isoformat(), getattr(value.tzinfo, "key", None)
    else:
        seen = repr(value)
    return type(value), seen


def handler_of(hint):
    def function(value): ...

    function.__annotations__ = {"value": hint, "return": hint}
    return Handler.of(function)


def test_a_value_comes_back_as_it_was_sent_or_is_refused():
    outcomes = Counter()

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("EXAMPLES", "300")),
        suppress_health_check=list(HealthCheck),
    )
    @given(CASES)
    def check(case):
        hint, value = case
        handler, sent = handler_of(hint), picture(value)
        try:
            text, is_typed = handler.encode("job", {"value": value})
        except InvalidPayload:
            outcomes["refused"] += 1
            return
        outcomes["accepted"] += 1
        # A schedule decodes its payload, and encodes it again for each job.
        for each in (text, handler.encode("job", payloads.decode(text))[0]):
            assert picture(handler.loaded(handler.decode(each), strict=is_typed)["value"]) == sent
        assert picture(results.load(handler, results.dump(handler, value))) == sent
        assert picture(value) == sent

    check()
    assert outcomes["accepted"] > 0.85 * outcomes.total() and outcomes["refused"], outcomes
