"""Reads each description back, as a person would, and compares it with the real instants.

The reader shares nothing with the product, and refuses any phrase that leaves a reader to guess.
"""

import calendar
import random
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from importlib.metadata import version
from itertools import count, islice

import pytest

from django_zmsched import InvalidSchedule
from django_zmsched.reports import crons
from django_zmsched.triggers.cron import Cron
from django_zmsched.triggers.dialect import MACROS

pytest.importorskip("cron_descriptor")

DAY = timedelta(days=1)
WEEKDAYS = [calendar.day_name[(number - 1) % 7].lower() for number in range(7)]
MONTHS = [name.lower() for name in calendar.month_name[1:]]
NTH = ["first", "second", "third", "fourth", "fifth"]


def list_of(item):
    one = rf"(?:{item})(?: through (?:{item}))?"
    return rf"({one}(?:(?:, and |, | and ){one})*)"


NUMBERS, CLOCK = list_of(r"\d+"), r"\d\d:\d\d(?::\d\d)?"


def values(text, read=int):
    found = set()
    for item in re.split(", and |, | and ", text):
        first, _, last = item.partition(" through ")
        found |= {*range(read(first), read(last or first) + 1)}
    return found


def seconds_of(clock):
    return sum(
        int(part) * size for part, size in zip(clock.split(":"), (3600, 60, 1), strict=False)
    )


def whole_hours(text):
    """Reads `03:00 through 04:59`. A bare `03:00` would promise that minute alone."""
    pairs = re.findall(r"(\d\d):00 (?:through|and) (\d\d):59", text)
    assert 2 * len(pairs) == text.count(":"), text
    return {hour for first, last in pairs for hour in range(int(first), int(last) + 1)}


def month_of(name):
    return MONTHS.index(name) + 1


#: Each phrase, with what it says of one or more fields.
PHRASES = {
    r"every second": lambda: {"seconds": range(60)},
    r"every (\d+) seconds": lambda n: {"seconds": range(0, 60, int(n))},
    rf"(?:at )?{NUMBERS} seconds? past the minute": lambda v: {"seconds": values(v)},
    rf"seconds {NUMBERS} past the minute": lambda v: {"seconds": values(v)},
    r"every minute": lambda: {"minutes": range(60)},
    r"every (\d+) minutes": lambda n: {"minutes": range(0, 60, int(n))},
    rf"(?:at )?{NUMBERS} minutes? past the hour": lambda v: {"minutes": values(v)},
    rf"minutes {NUMBERS} past the hour": lambda v: {"minutes": values(v)},
    r"every hour": lambda: {"hours": range(24), "on_the_hour": True},
    r"every (\d+) hours": lambda n: {"hours": range(0, 24, int(n)), "on_the_hour": True},
    rf"between ({CLOCK} and {CLOCK})": lambda v: {"hours": whole_hours(v)},
    rf"(?:at )?(?={CLOCK} through){list_of(CLOCK)}": lambda v: {"hours": whole_hours(v)},
    rf"at (?!.* through \d\d:){list_of(CLOCK)}": lambda v: {"times": values(v, seconds_of)},
    rf"on days? {NUMBERS} of the month": lambda v: {"days": values(v)},
    r"between day (\d+) and (\d+) of the month": lambda a, b: {"days": range(int(a), int(b) + 1)},
    r"on the last day of the month": lambda: {"last_day": True},
    rf"(?:only on )?{list_of('|'.join(WEEKDAYS))}": lambda v: {
        "weekdays": values(v, WEEKDAYS.index)
    },
    rf"on the (\w+) ({'|'.join(WEEKDAYS)}) of the month": lambda nth, day: {
        "weekdays": {WEEKDAYS.index(day)},
        "nth": nth,
    },
    rf"(?:only in )?{list_of('|'.join(MONTHS))}": lambda v: {"months": values(v, month_of)},
}


@dataclass
class Reading:
    """What one sentence says. All of its phrases must hold."""

    seconds: object = None
    minutes: object = None
    hours: object = None
    on_the_hour: bool = False
    times: object = None
    days: object = range(1, 32)
    last_day: bool = False
    weekdays: object = range(7)
    nth: str = ""
    months: object = range(1, 13)

    @classmethod
    def of(cls, sentence):
        said, rest = {}, sentence.lower()
        while rest:
            matches = [(re.match(rf"{each}(?:, |$)", rest), each) for each in PHRASES]
            match, phrase = max((each for each in matches if each[0]), key=lambda m: m[0].end())
            facts = PHRASES[phrase](*match.groups())
            assert not facts.keys() & said.keys(), sentence
            said, rest = said | facts, rest[match.end() :]
        return cls(**said)

    def times_of_day(self):
        if self.times:
            assert not (self.seconds or self.minutes or self.hours)
            return sorted(self.times)
        assert self.seconds or self.minutes or self.on_the_hour, "it does not say how often"
        minutes = self.minutes or (range(60) if self.seconds else [0])
        return sorted(
            hour * 3600 + minute * 60 + second
            for hour in self.hours or range(24)
            for minute in minutes
            for second in self.seconds or [0]
        )

    def has(self, day):
        left = calendar.monthrange(day.year, day.month)[1] - day.day
        nth = {"": True, "last": left < 7, NTH[(day.day - 1) // 7]: True}.get(self.nth)
        fields = (
            (day.day, self.days),
            (day.isoweekday() % 7, self.weekdays),
            (day.month, self.months),
        )
        return nth and not (self.last_day and left) and all(v in among for v, among in fields)


def a_field(dice, low, high, names=(), plain=0.3):
    def value(number):
        named = number - low < len(names) and dice.random() < 0.4
        return names[number - low][:3].upper() if named else str(number)

    def item():
        first, last = sorted(dice.choices(range(low, high + 1), k=2))
        step = dice.choice([1, 2, 3, 5, 6, 7, 12, 15, 45, 90])
        span = f"{value(first)}-{value(last)}"
        whole = f"{low}-{high}"
        return dice.choice(
            [value(first), value(first), str(low), span, f"{span}/{step}", f"*/{step}", whole]
        )

    items = [item() for _ in range(dice.choice([1, 1, 1, 2, 3]))]
    return "*" if dice.random() < plain else ",".join(items)


def an_expression(dice):
    day, weekday = a_field(dice, 1, 31), a_field(dice, 0, 7, WEEKDAYS)
    one = dice.choice(["0", "5", "7", "FRI", "sun"])
    day = dice.choice([day, day, day, "L", f"{day},L"])
    weekday = dice.choice([weekday, weekday, f"+{weekday}", "SAT-SUN", "+5-0"])
    if dice.random() < 0.15:
        day, weekday = "*", dice.choice([f"{one}#{dice.randint(1, 5)}", f"{one}L"])
    minute = dice.choice(["0", "30", a_field(dice, 0, 59), a_field(dice, 0, 59)])
    fields = [minute, a_field(dice, 0, 23), day, a_field(dice, 1, 12, MONTHS, 0.5), weekday]
    return " ".join([a_field(dice, 0, 59, plain=0.1)] * (dice.random() < 0.3) + fields)


def end_of(day):
    return datetime.combine(day, time(23, 59, 59), UTC)


def compare(expression, start):
    trigger, words = Cron(expression, "UTC"), crons.describe(expression)
    if not words:
        assert "#4" in expression and version("cron_descriptor").startswith("2.0.")
        return
    readings = [Reading.of(each) for each in words.split("; or: ")]
    dates, day = [], start
    while len(dates) < 40 and day.year < start.year + 8:
        dates.append(day := trigger.next_after(end_of(day)).date())
    following = (start + DAY * n for n in islice(count(1), (day - start).days))
    assert [each for each in following if any(r.has(each) for r in readings)] == dates
    total, newest = trigger.between(end_of(day - DAY), end_of(day), keep=200)
    for times in (each.times_of_day() for each in readings):
        assert (len(times), times[-200:]) == (total, [seconds_of(f"{at:%X}") for at in newest])


def check(expression, start=date(2027, 12, 1)):
    try:
        compare(expression, start)
    except (AssertionError, ValueError) as error:
        raise AssertionError(f"{expression} is worded {crons.describe(expression)!r}") from error


@pytest.mark.parametrize(
    "expression",
    [
        "0 0 13 * +FRI",
        "0 0 */2 * MON",
        "0 0 1,L * +1-5",
        "0 9-17 * * *",
        "* 3,5 * * *",
        "0 0 * * 5#4",
        *MACROS,
    ],
)
def test_the_words_give_the_instants(expression):
    check(expression)


def test_they_do_for_generated_expressions():
    dice, checked = random.Random(27), 0
    while checked < 200:
        expression, start = an_expression(dice), date(2027, 1, 1) + DAY * dice.randrange(1500)
        try:
            Cron(expression, "UTC")
        except InvalidSchedule:
            continue
        check(expression, start)
        checked += 1
