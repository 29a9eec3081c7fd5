"""An argument comes back equal and of its type, or the enqueue is refused."""

import enum
import io
import json
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.http import QueryDict
from django.utils import translation
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import SafeString, mark_safe
from freezegun import freeze_time

from django_zmsched import DatabaseLeaseStore, InvalidPayload, Scheduler, enqueue, job, payloads
from django_zmsched.declare import roundtrip
from django_zmsched.models import Job
from django_zmsched.testing import FakeClock, drain

from .test_shapes import LINE, Colour, Order, Size, Twin, taking

pytestmark = [pytest.mark.django_db, pytest.mark.once]
T = TypeVar("T")
NOON = datetime(2027, 1, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Word(enum.StrEnum):
    YES = "yes"


class Address(pydantic.BaseModel):
    street: str | None = None
    city: str | None = None


class Patch(pydantic.BaseModel, extra="forbid"):
    name: str | None = None
    age: int | None = None
    home: Address | None = None
    others: dict[str, list[Address]] = {}


class Sloppy(pydantic.BaseModel):
    name: str = None
    age: int = None
    day: date = pydantic.Field(default_factory=lambda: date.today())  # noqa: DTZ011


class Open(pydantic.BaseModel, extra="allow"):
    anything: Any = None
    weight: float = 0
    at: datetime | None = None


class Scaled(pydantic.BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def scale(cls, euros):
        return euros * 100


class Guarded(pydantic.BaseModel):
    pin: str = pydantic.Field("", exclude=True)
    _token: str = ""
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


class Upload(pydantic.BaseModel):
    _body: io.BytesIO = pydantic.PrivateAttr(default_factory=io.BytesIO)


class Stamp(pydantic.BaseModel):
    """Its validator takes only what its serializer writes."""

    at: Annotated[
        datetime,
        pydantic.PlainSerializer(datetime.timestamp),
        pydantic.BeforeValidator(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
    ]


class Strict(pydantic.BaseModel, strict=True, extra="allow"):
    pair: tuple[int, int]


@pydantic.dataclasses.dataclass
class Validated:
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def scale(cls, euros):
        return euros * 100


@dataclass
class OwnInit:
    cents: int

    def __init__(self, cents):
        self.cents = cents * 100


@dataclass(eq=False, slots=True)
class FromEuros:
    euros: InitVar[int]
    cents: int = field(init=False)

    def __post_init__(self, euros):
        self.cents = euros * 100


@dataclass
class Uncompared:
    hidden: Any = field(compare=False)


@dataclass
class Derived:
    n: int

    def __post_init__(self):
        self.double, self.lock = 2 * self.n, threading.Lock()

    @cached_property
    def square(self):
        return self.n**2


@dataclass
class Ticket:
    class State(enum.IntEnum):
        OPEN = 1

    state: "State"
    earlier: list["State"]
    level: Final[Level] = Level.LOW
    date: "date | None" = None


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class LevelBox(Box[list[Level]]):
    pass


class Point(NamedTuple):
    x: int
    y: int = 0


class Sku(str):
    pass


class Rows(list):
    pass


class Moment(datetime):
    pass


class Day(date):
    pass


class Hour(time):
    pass


class Span(timedelta):
    pass


class Id(UUID):
    pass


class Float64(float):
    pass


def spoken(given=None):
    return translation.get_language()


@dataclass
class Mail:
    language: str = ""
    day: date | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self):
        self.language = self.headers["language"] = spoken()
        self.day = date.today()  # noqa: DTZ011


@dataclass
class Tracked:
    id: UUID

    def __init__(self, id=None):
        self.id = uuid4()


@pydantic.dataclasses.dataclass
class Letter:
    language: Annotated[str, pydantic.AfterValidator(spoken)]


class Notice(pydantic.BaseModel):
    language: Annotated[str, pydantic.AfterValidator(spoken)] = pydantic.Field(alias="lang")


class Receipt(pydantic.BaseModel):
    day: date | None = None
    id: UUID | None = None

    @pydantic.model_validator(mode="after")
    def stamp(self):
        self.day, self.id = date.today(), uuid4()  # noqa: DTZ011
        return self


class Outbox(pydantic.BaseModel):
    notices: list[Notice]
    mail: Mail


@dataclass
class Tagged:
    tags: Sequence[str]

    def __post_init__(self):
        self.tags = tuple(self.tags)


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def arrival(hint, value):
    typed, got = taking(hint)
    typed.enqueue(value)
    assert drain() == 1
    return got[0]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Open, Open(price=Decimal("1.10"), anything=[uuid4()])),
        (Open, Open(at=NOON)),
        (Scaled, Scaled(cents=5)),
        (Validated, Validated(5)),
        (OwnInit, OwnInit(5)),
        (dict[str, OwnInit | None], {"a": OwnInit(5)}),
        (FromEuros, FromEuros(5)),
        (Guarded, Guarded()),
        (Upload, Upload()),
        (Stamp, changed(Stamp(at=0), at=NOON)),
        (Scaled, changed(Scaled(cents=0), cents=Decimal(5))),
        (Tagged, Tagged(["a"])),
        (Moment, Moment(2027, 10, 31, 2, 30, 1, 5, NOON.tzinfo, fold=1)),
        (tuple[Day, Hour, Span], (Day(2027, 1, 2), Hour(1, 2), Span(1, 2, 3))),
        (Id, Id(int=1)),
        (defaultdict[str, Decimal], defaultdict(Decimal, a=Decimal(1))),
        (defaultdict[str, Address], defaultdict(Address)),
        (list[int] | set[int], [3, 3, 1]),
        (list[int] | set[int], {1, 3}),
        (list[int] | tuple[int, ...], (1,)),
        (list[Level | int], [1, Level.LOW, 7]),
        (Colour | str, "red"),
        (Order | dict, {"id": 1, "lines": []}),
        (Literal[1, True, Colour.RED], True),
        (Point, Point(1, 2)),
        (Ticket, Ticket(Ticket.State.OPEN, [Ticket.State.OPEN], date=date(2027, 1, 1))),
        (Box[Level], Box(Level.LOW)),
        (Box[Box[Point]], Box(Box(Point(1)))),
        (LevelBox, LevelBox([Level.HIGH])),
        (tuple, (1, "a")),
        (tuple[int, ...] | None, (1, 2)),
        (list[tuple[int, str]], [(1, "a")]),
        (Set[int], frozenset({1})),
        (dict[int, str], {7: "declined"}),
        (dict[UUID, dict[date, int]], {uuid4(): {date(2027, 1, 1): 1}}),
        (dict[datetime, int], {NOON: 1}),
        (dict[tuple[int, Colour], int], {(1, Colour.RED): 1}),
        (dict[int | str, int], {1: 1, "2": 2}),
        (dict[bool | None, int], {True: 1, None: 2}),
        (Counter[Colour], Counter([Colour.RED])),
        (OrderedDict[str, Level], OrderedDict(a=Level.LOW)),
        (defaultdict[int, list[Level]], defaultdict(list, {1: [Level.LOW]})),
        (dict[str, Size], QueryDict("a=1&a=2")),
    ],
    ids=lambda each: type(each).__name__,
)
def test_it_comes_back_as_itself(hint, value):
    assert repr(arrival(hint, value)) == repr(value)


@pytest.mark.parametrize("value", [Sku("a"), mark_safe("<b>")])
def test_a_subclass_comes_back_only_if_it_was_sent(value):
    assert type(arrival(type(value), value)) is type(value)
    assert type(arrival(type(value), "<script>")) is str


@pytest.mark.skipif(sys.version_info < (3, 12), reason="It needs the type statement.")
def test_a_generic_alias_is_followed():
    exec("type Page[T] = list[T]\ntype Tree[T] = T | list[Tree[T]]", names := {})
    assert arrival(names["Page"][Level], [Level.LOW])[0] is Level.LOW
    assert arrival(names["Tree"][Level], [[Level.LOW]])[0][0] is Level.LOW


@pytest.mark.parametrize(
    "patch",
    [
        Patch(name="Ann"),
        Patch(age=None),
        Patch(home=Address(city="Ulm"), others={"old": [Address(), Address(street=None)]}),
        Sloppy(age=3),
    ],
    ids=repr,
)
def test_a_partial_update_stays_partial(patch):
    got = arrival(list[Box[type(patch)]], [Box(patch)])[0].item
    assert got == patch
    assert got.model_dump(exclude_unset=True) == patch.model_dump(exclude_unset=True)


def test_a_default_from_a_factory_is_not_made_again():
    typed, got = taking(Sloppy)
    with freeze_time("2020-01-01"):
        typed.enqueue(Sloppy(age=3))
    drain()
    assert (got[0].day, got[0].model_fields_set) == (date(2020, 1, 1), {"age"})


def test_a_frozen_clock_changes_nothing():
    with freeze_time("2020-01-01"):
        sent = [datetime.now(UTC), NOON, date.today()]  # noqa: DTZ011
        assert taking(Any)[0].enqueue(sent).payload == {"value": sent}


@pytest.mark.parametrize("hint", [Any, datetime, "datetime", "datetime | Size", Open], ids=str)
def test_what_was_made_under_a_frozen_clock_is_taken_then_and_later(hint):
    def handler(value, day: "date"):
        got.append((value, day))

    got, handler.__annotations__["value"] = [], hint
    with freeze_time("2020-01-01"):
        now, today = datetime.now(UTC), date.today()  # noqa: DTZ011
        sent = Open(at=now, day=today) if hint is Open else now
        (typed := job(handler, name="typed")).enqueue(sent, today)
        drain()
    typed.enqueue(sent, today)
    drain()
    assert got == [(sent, today)] * 2


@pytest.mark.parametrize(
    "make",
    [
        Mail,
        Tracked,
        Receipt,
        lambda: Letter(""),
        lambda: Notice(lang=""),
        lambda: pydantic.RootModel[list[Notice]]([{"lang": ""}]),
        lambda: Outbox(notices=[Notice(lang="")], mail=Mail()),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_stored_fields_win_over_the_workers_surroundings(make):
    with translation.override("de"), freeze_time("2020-01-01"):
        typed, got = taking(type(sent := make()))
        typed.enqueue(sent)
    drain()
    assert got == [sent]


def test_a_row_of_release_1_1_is_left_to_the_constructor():
    typed, got = taking(tuple[Letter, Notice, OwnInit])
    typed.enqueue([])
    stored = [{"language": "de"}, {"lang": "de"}, {"cents": 5}]
    Job.objects.update(payload_json=json.dumps({"value": stored}))
    drain()
    assert got == [(Letter(""), Notice(lang=""), OwnInit(5))]


def test_what_an_object_hides_is_not_lost_in_silence():
    (sent := Upload())._body.write(b"hunter2")
    with pytest.raises(InvalidPayload, match=r"\['_body'\] is in a Upload"):
        taking(Upload)[0].enqueue(sent)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (Open, {"total": Decimal("1.10"), "anything": {"day": date(2027, 1, 1)}, "at": NOON}),
        (Patch, {"home": Address(city="Ulm")}),
        (Strict, {"pair": (1, 2), "total": Decimal(1)}),
    ],
    ids=str,
)
def test_a_dict_becomes_the_model_that_it_would_make(kind, given):
    assert repr(arrival(kind, given)) == repr(kind(**given))


def test_notes_do_not_count_towards_the_size():
    typed, sent = taking(list[Address])[0], [Address(city="x" * 100)] * 8000
    assert len(typed.prepare(sent).payload_json) > payloads.MAX_BYTES
    with pytest.raises(InvalidPayload, match="argument 'value' takes the payload over 1 MiB"):
        typed.prepare([Address(city="é" * 1000)] * 600)


@pytest.mark.parametrize(
    ("hint", "each"), [(list[Address], Address()), (list[Level | int], 1)], ids=str
)
def test_notes_have_a_limit_of_their_own(hint, each, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_BYTES", 2000)
    monkeypatch.setattr(payloads, "MAX_BYTES_WITH_NOTES", 2100)
    with pytest.raises(InvalidPayload, match="argument 'value' has too many parts"):
        taking(hint)[0].prepare([each] * 60)


def test_what_a_constructor_derives_is_derived_again():
    assert (sent := Derived(3)).square == 9
    assert arrival(Derived, sent).double == 6


@pytest.mark.parametrize(
    ("hint", "value", "why"),
    [
        (Any, [Point(1)], r"'value'\[0\] is a Point, but would come back as list"),
        (list, [Level.LOW], "is a Level, but would come back as int; give a plain value, or"),
        (Open, {"level": Level.LOW}, r"\['level'\] is in a Open"),
        (Any, {Word.YES: 1}, "has a key that is a Word"),
        (Any, {"a": Counter()}, r"'value'\['a'\] is a Counter"),
        (defaultdict, defaultdict(lambda: 1), "would lose its default_factory"),
        (Any, Rows(), "is a Rows"),
        (int, Sku("hunter2"), "is a Sku"),
        (Sku, changed(Sku("a"), shop="hunter2"), r"\['shop'\] would be lost"),
        (Box, Box(Level.LOW), r"'value'\['item'\] is a Level"),
        (Box, {"item": Level.LOW}, r"'value'\['item'\] is a Level"),
        (Uncompared, Uncompared(Level.LOW), r"\['hidden'\] is a Level"),
        (Derived, changed(Derived(1), double="hunter2"), r"\['double'\] is a str"),
        (Guarded, Guarded(pin="hunter2"), r"\['pin'\] is in a Guarded"),
        (Guarded, changed(Guarded(), _token="hunter2"), r"\['_token'\] is in a Guarded"),
        (Open, Open(level=Level.LOW), r"\['level'\] is in a Open"),
        (dict[str, Size], {7: Size.SMALL}, "has a key of type int"),
        (dict[int, str], {7: "a", "7": "hunter2"}, "two keys that are spelt alike"),
        (Level | None, Word.YES, "is no member of Level"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_would_change_is_refused(hint, value, why):
    with pytest.raises(InvalidPayload, match=why) as raised:
        taking(hint)[0].enqueue(value)
    assert "hunter2" not in str(raised.value) and not Job.objects.exists()


def test_a_job_that_is_not_known_here_takes_only_plain_values():
    with pytest.raises(InvalidPayload, match=r"'at' is a Point.*give a plain value$"):
        enqueue("elsewhere", {"at": Point(1)})


@pytest.mark.parametrize(
    ("hint", "value", "plain"),
    [
        (Any, (1, (2,)), [1, [2]]),
        (list[Size], (Size.SMALL,), [Size.SMALL]),
        (Any, OrderedDict(a=1), {"a": 1}),
        (Any, [Size.SMALL, SafeString("a")], [1, "a"]),
        (int, Size.SMALL, 1),
        (int | None, Level.LOW, 1),
        (str, Sku("a"), "a"),
        (list, Rows([1]), [1]),
        (tuple[int, int], Point(1), (1, 0)),
        (Sequence[int], Point(1), [1, 0]),
        (dict[str, int], Counter("aa"), {"a": 2}),
        (Mapping[str, list[int]], {Word.YES: Rows([Level.LOW])}, {"yes": [1]}),
        (dict[str, Size], defaultdict(lambda: 1, a=Size.SMALL), {"a": Size.SMALL}),
        (Box[dict], Box(Counter()), Box({})),
        (Box[int], {"item": Level.LOW}, Box(1)),
        (datetime, Moment(2027, 1, 1, 12, tzinfo=NOON.tzinfo), NOON),
        (Any, [Float64(1.5), Day(2027, 1, 1)], [1.5, date(2027, 1, 1)]),
        (dict[int, str], {Size.SMALL: "a"}, {1: "a"}),
        (list[Size], SimpleLazyObject(lambda: [Size.SMALL]), [Size.SMALL]),
        (tuple[int, ...], "text", "text"),
        (Point, [1, 2, 3], [1, 2, 3]),
        (dict[int, str], {"007": "a", "x": "b"}, {"007": "a", "x": "b"}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_some_come_back_plain(hint, value, plain):
    assert repr(arrival(hint, value)) == repr(plain)


@pytest.mark.parametrize(
    ("hint", "plain", "value"),
    [
        (OwnInit, {"cents": 5}, OwnInit(5)),
        (Order | Twin | None, {"id": 1, "lines": []}, Order(1, [])),
        (Patch, {"age": 3}, Patch(age=3)),
        (Point, [1], Point(1)),
        (tuple[Size, ...], [1], (Size.SMALL,)),
        (set[int], [3, 3], {3}),
        (dict[int, Colour], {"7": "red"}, {7: Colour.RED}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_plain_values_are_converted(hint, plain, value):
    typed, got = taking(hint)
    typed.enqueue(plain)
    enqueue("typed", {"value": plain})
    drain()
    assert repr(got) == repr([value, value])


def test_deep_unions_take_little_time():
    order = None
    for id in range(55):
        order = Order(id, [LINE], order)
    assert arrival(Twin | Order, order) == order


def test_a_stored_schedule_gives_its_jobs_what_it_was_given():
    value = Patch(age=3), OwnInit(5), {1}, Twin(1, [LINE])
    typed, got = taking(tuple[Patch, OwnInit, list[int] | set[int], Order | Twin])
    with FakeClock() as clock:
        saved = typed.schedule("s", every=60, payload={"value": value})
        typed.schedule("s", every=60, payload=payloads.decode(saved.payload_json))
        (scheduler := Scheduler([typed], leases=DatabaseLeaseStore())).tick()
        clock.advance(timedelta(seconds=60))
        scheduler.tick()
        drain()
    assert got == [value] and got[0][0].model_fields_set == {"age"}


@pytest.mark.parametrize(
    ("hint", "stored", "value"),
    [
        (list[int] | set[int], [1], {1}),
        (tuple[int, ...] | list[int], [1], [1]),
        (Colour | str, "red", Colour.RED),
        (dict[int, Size], {"x": 1}, {"x": Size.SMALL}),
        (Patch, {"name": "Ann", "age": None}, Patch(name="Ann")),
    ],
    ids=str,
)
def test_a_row_without_notes_is_read_as_release_1_1_read_it(hint, stored, value):
    typed, got = taking(hint)
    typed.enqueue(value)
    Job.objects.update(payload_json=json.dumps({"value": stored}))
    drain()
    assert repr(got) == repr([value])


def test_release_1_1_can_read_past_a_note_unless_it_would_get_other_values():
    """It knows the tag "dict", and overlooks any key beside a tag."""
    stored = json.loads(taking(Address)[0].prepare(Address(city="Ulm")).payload_json)
    assert stored["value"]["$zmsched"] == ["dict", {"street": None, "city": "Ulm"}]
    stored = json.loads(taking(OwnInit)[0].prepare(OwnInit(5)).payload_json)
    assert stored["value"]["$zmsched"] == ["noted", {"cents": 500}]


def test_a_note_cannot_be_given_among_the_arguments():
    with pytest.raises(InvalidPayload, match="does not make a Validated"):
        taking(Validated)[0].enqueue({"$zmsched": ["dict", {"cents": 5}], "note": {"bare": True}})


def test_a_plain_value_that_is_no_member_of_its_union_is_refused():
    with pytest.raises(InvalidPayload, match="argument 'value' does not make a Order"):
        taking(Order | Twin)[0].enqueue("neither")


def test_a_damaged_note_is_an_invalid_payload():
    typed, got = taking(list[Size], attempts=1)
    typed.enqueue([Size.SMALL])
    Job.objects.update(payload_json='{"$zmsched":["dict",{"value":[1]}],"note":{".value":7}}')
    drain()
    assert (got, Job.objects.get().reason) == ([], "invalid-payload")


def test_plain_arguments_are_not_read_back(monkeypatch):
    monkeypatch.setattr(roundtrip, "difference", None)
    monkeypatch.setattr(payloads, "decode", None)
    sent = taking(list[Any])[0].prepare([1, 1.5, None, {"a": (NOON, uuid4())}])
    assert sent.payload_json.startswith('{"value":[1,1.5,null,')
