"""A result is stored and read by the handler's return annotation."""

from collections import Counter, defaultdict
from http import HTTPStatus
from typing import Any

import pytest

from django_zmsched import InvalidPayload, JobFunction, Prepared, payloads
from django_zmsched.declare import results
from django_zmsched.declare.handlers import Handler

from .test_roundtrip import Box, OwnInit, Patch, Point
from .test_shapes import LINE, Colour, Line, Size

pytestmark = pytest.mark.once


def returning(hint):
    def handler(): ...

    handler.__annotations__ = {"return": hint}
    return Handler.of(handler)


@pytest.mark.parametrize(
    ("hint", "value", "plain"),
    [
        (dict[int, str], {7: "abgelehnt ✗"}, {"7": "abgelehnt ✗"}),
        (set[int], {1}, [1]),
        (list[int] | set[int], {1}, [1]),
        (tuple[int, int], (1, 2), [1, 2]),
        ("Colour", Colour.RED, "red"),
        (Size, Size.SMALL, 1),
        (OwnInit, OwnInit(5), {"cents": 500}),
    ],
    ids=str,
)
def test_one_that_needs_its_annotation_is_wrapped(hint, value, plain):
    text = results.dump(handler := returning(hint), value)
    assert text.isascii() and text.startswith('{"$zmsched":["typed",')
    assert repr(results.load(handler, text)) == repr(value)
    assert repr(payloads.decode(text)) == repr(results.load(None, text)) == repr(plain)


def test_a_model_keeps_which_fields_were_set():
    handler = returning(Patch)
    assert results.load(handler, results.dump(handler, Patch(age=3))).model_fields_set == {"age"}


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Any, (1, "é")),
        (Any, {"$zmsched": ["missing", "not really"]}),
        (Any, {"$zmsched": ["typed", 1]}),
        (int, Size.SMALL),
        (Size, 1),
        (Size, ("no", "member")),
        (list[int] | set[int], [3, 3, 1]),
        (set[int], (3, 3, 1)),
        (Patch, {"name": Size.SMALL.label, "rows": [(1, 2)]}),
        (OwnInit, {"cents": Size.SMALL}),
        (dict[int, tuple[int, int]], {"1": (1, 2)}),
        (dict[str, int], Counter("aab")),
        (dict, defaultdict(list, a=[1])),
        (defaultdict, Counter("a")),
        (int, HTTPStatus.OK),
        (Any, [Counter("a"), defaultdict(list), HTTPStatus.OK, Point(1)]),
    ],
    ids=str,
)
def test_a_plain_one_is_stored_and_read_plainly(hint, value):
    text = results.dump(handler := returning(hint), value)
    assert text == payloads.escaped(payloads.encode(value, "it"))
    assert repr(results.load(handler, text)) == repr(payloads.decode(text))
    assert results.why_missing(text) is None


@pytest.mark.parametrize(
    ("hint", "value", "why"),
    [
        (Any, {7: "declined"}, "the result has a key of type int"),
        (list[Size], [LINE], "the result 0 is of type Line"),
    ],
    ids=str,
)
def test_one_that_would_not_come_back_is_refused(hint, value, why):
    with pytest.raises(InvalidPayload, match=why):
        results.dump(returning(hint), value)


@pytest.mark.parametrize(
    ("hint", "value", "equal"),
    [
        (tuple[int, int], Point(1, 2), (1, 2)),
        (dict[int, int], Counter([7]), {7: 1}),
        (Box, Box(HTTPStatus.OK), Box(200)),
    ],
    ids=str,
)
def test_a_subclass_comes_back_as_the_plain_value_that_it_equals(hint, value, equal):
    handler = returning(hint)
    assert repr(results.load(handler, results.dump(handler, value))) == repr(equal)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[OwnInit], [OwnInit(5), {"cents": 5}]),
        (tuple[Colour, set[int]], (Colour.RED, [2, 2])),
        (Line, Line(1, 7)),
    ],
    ids=str,
)
def test_a_plain_part_is_not_converted_either(hint, value):
    handler = returning(hint)
    assert repr(results.load(handler, results.dump(handler, value))) == repr(value)


def test_one_that_no_longer_fits_is_not_read():
    with pytest.raises(InvalidPayload, match="the result is no member of Size"):
        results.load(returning(Size), results.dump(returning(Colour), Colour.RED))


def test_a_missing_result_raises_its_cause():
    text = results.missing(why := 'the "résumé" was lost')
    assert text.isascii() and results.why_missing(text) == why
    for read in (payloads.decode, lambda text: results.load(None, text)):
        with pytest.raises(InvalidPayload, match=f"^{why}$"):
            read(text)
    assert results.load(None, None) is results.why_missing(None) is None


def test_only_an_annotation_says_that_a_handler_returns_nothing():
    assert returning(None).returns_nothing and returning("None").returns_nothing
    assert not returning(int | None).returns_nothing and not Handler.of(lambda: 1).returns_nothing


def test_the_type_of_a_result_may_be_given_or_left_out():
    assert Prepared[int].__origin__ is Prepared
    assert JobFunction[..., Any].__origin__ is JobFunction[..., Any, int].__origin__
