"""Reads a cron expression into plain lists of values."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..exceptions import InvalidSchedule

MAX_LENGTH = 1000
MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_ITEM = re.compile(r"(?:\*|(?P<low>\w+)(?:-(?P<high>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_NTH = re.compile(r"(?P<day>\d+|[a-z]{3})(?:#(?P<nth>\d+)|l)", re.ASCII)
_LONGEST_MONTH = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


@dataclass(frozen=True)
class Field:
    name: str
    low: int
    high: int
    words: str = ""

    def refuse(self, text: str, why: str) -> InvalidSchedule:
        return InvalidSchedule(f"{self.name} field {text.upper()!r}: {why}")

    def value(self, word: str) -> int:
        if word in (words := self.words.split()):
            return words.index(word) + self.low
        if not word.isdigit() or not self.low <= int(word) <= self.high:
            names = f" or a name, {words[0].upper()} to {words[-1].upper()}" if words else ""
            raise self.refuse(word, f"expected a number from {self.low} to {self.high}{names}")
        return int(word)

    def expand(self, items: list[str]) -> tuple[int, ...]:
        return tuple(sorted({value for item in items for value in self._item(item)}))

    def step_of(self, item: str) -> int:
        return int(item.partition("/")[2] or 0)

    def plain(self, items: list[str]) -> str:
        """Spell the values of a field in one way: as `*`, as an even step, or as numbers."""
        every = self.expand(["*"])
        chosen = self.expand([item for item in items if item != "l"])
        if self is WEEKDAY:
            every, chosen = every[:7], tuple(sorted({each % 7 for each in chosen}))
        if chosen == every:
            return "*"
        if self in (SECOND, MINUTE, HOUR) and "/" in items[0] and len(chosen) > 1:
            step, left_over = divmod(len(every), len(chosen))
            if chosen == every[::step] and not left_over:
                return f"*/{step}"
        spelled = [
            f"{run[0]}-{run[-1]}" if len(run) > 2 else _listed(run) for run in consecutive(chosen)
        ]
        return ",".join([*spelled, *["L"] * ("l" in items)])

    def _item(self, item: str) -> range:
        match = _ITEM.fullmatch(item)
        if not match:
            raise self.refuse(item, "expected *, a value, a range or a step, such as 1-5 or */15")
        step = int(match["step"] or 1)
        if not step:
            raise self.refuse(item, "a step cannot be zero")
        if not match["low"]:
            return range(self.low, self.high + 1, step)
        low = self.value(match["low"])
        if match["step"] and not match["high"]:
            raise self.refuse(item, f"a step needs a range; write {low}-{self.high}/{step}")
        high = self.value(match["high"]) if match["high"] else low
        if self is WEEKDAY and high == 0 < low:
            high = 7
        if high < low:
            split = f"{low}-{self.high},{self.low}-{high}"
            raise self.refuse(item, f"the range is reversed; to wrap around, write {split}")
        return range(low, high + 1, step)


SECOND = Field("second", 0, 59)
MINUTE = Field("minute", 0, 59)
HOUR = Field("hour", 0, 23)
DAY = Field("day of month", 1, 31)
MONTH = Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec")
WEEKDAY = Field("day of week", 0, 7, "sun mon tue wed thu fri sat")
FIELDS = (SECOND, MINUTE, HOUR, DAY, MONTH, WEEKDAY)
#: For each field: how many values it has, what a step counts, and a rule's frequency for that.
_STEPS = {
    SECOND: (60, "seconds", "SECONDLY"),
    MINUTE: (60, "minutes", "MINUTELY"),
    HOUR: (24, "hours", "HOURLY"),
    DAY: (31, "days", "DAILY"),
    MONTH: (12, "months", "MONTHLY"),
    WEEKDAY: (7, "days", "DAILY"),
}


@dataclass(frozen=True)
class Expression:
    #: The six fields in lower case, seconds first.
    fields: tuple[str, ...]
    seconds: tuple[int, ...]
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    #: Patterns of (day of month, month, day of week) for croniter. A date must match at least one.
    dates: tuple[tuple[str, str, str], ...]
    #: True for a weekday like `+FRI`: the day of the month and of the week must then both match.
    says_both: bool = False

    @property
    def restricts_both_days(self) -> bool:
        return "*" not in (self.fields[3], self.fields[5])

    @property
    def takes_either_day(self) -> bool:
        """Whether a date need match only one of the day of the month and the day of the week."""
        return _takes_either(self.fields[3], self.fields[5], self.says_both)

    def uneven_steps(self) -> Iterator[str]:
        """Yield a warning for each step that misleads: `*/45` is not every 45 minutes."""
        for field, text in zip(FIELDS, self.fields, strict=True):
            for item in text.split(","):
                if step := field.step_of(item):
                    span = field.expand([item.partition("/")[0]])
                    # Do not warn that */2 divides a month or week unevenly: people expect that.
                    uneven = item[0] == "*" and len(span) % step and field not in (DAY, WEEKDAY)
                    if uneven or step > len(span):
                        chosen = ", ".join(map(str, field.expand([item])))
                        yield (
                            f"{item.upper()} in the {field.name} field means only {chosen}, "
                            f"because a step starts again after {span[-1]}."
                        )

    def plain_fields(self) -> list[str]:
        """Return the six fields in a form that other cron programs can read.

        Names become numbers, and a step that does not divide its range evenly becomes a list.
        """
        plain = []
        for field, text in zip(FIELDS, self.fields, strict=True):
            if field is WEEKDAY and (nth := _nth_weekday(text)):
                plain.append(f"{nth[1:]}L" if nth.startswith("L") else nth)
            else:
                plain.append(field.plain(text.split(",")))
        return plain


def parse(expression: object) -> Expression:
    try:
        fields = _split(expression)
        says_both, fields[5] = fields[5].startswith("+"), fields[5].removeprefix("+")
        second, minute, hour, day, month, weekday = fields
        return Expression(
            fields=tuple(fields),
            seconds=SECOND.expand(second.split(",")),
            minutes=MINUTE.expand(minute.split(",")),
            hours=HOUR.expand(hour.split(",")),
            dates=_dates(day, month, weekday, says_both),
            says_both=says_both,
        )
    except InvalidSchedule as error:
        shown = repr(expression[:80]) if isinstance(expression, str) else reprlib.repr(expression)
        raise InvalidSchedule(f"bad cron expression {shown}: {error}") from None


def parse_new(expression: object) -> Expression:
    """Read an expression that no schedule has yet, and also refuse a step larger than its field.

    A stored schedule may already have such a step, and goes on firing, so `parse` accepts it.
    """
    parsed = parse(expression)
    for field, text in zip(FIELDS, parsed.fields, strict=True):
        size, unit, frequency = _STEPS[field]
        for item in text.split(","):
            if (step := field.step_of(item)) > size:
                [only] = field.expand([item])
                # In a day field, a leading * also decides how the two day fields combine.
                same = f"*/{size}" if item[0] == "*" and field in (DAY, WEEKDAY) else only
                interval = f", or an interval of {step} {unit}" * (field in (SECOND, MINUTE, HOUR))
                why = (
                    f"the step is larger than the field, so it means only {only}. For every {step} "
                    f"{unit}, use the rule FREQ={frequency};INTERVAL={step}{interval}; "
                    f"to fire as this would, write {same}"
                )
                shown = repr(str(expression)[:80])
                raise InvalidSchedule(f"bad cron expression {shown}: {field.refuse(item, why)}")
    return parsed


def _split(expression: object) -> list[str]:
    if not isinstance(expression, str):
        raise InvalidSchedule("expected a string")
    if len(expression) > MAX_LENGTH:
        raise InvalidSchedule(f"it is longer than {MAX_LENGTH:,} characters")
    text = expression.strip().lower()
    if re.match(r"(cron_)?tz\s*=", text):
        raise InvalidSchedule("it takes no zone; give that as time_zone='Europe/Berlin' instead")
    if text.startswith("@"):
        if text not in MACROS:
            raise InvalidSchedule(f"the macros are {', '.join(MACROS)}, each alone")
        text = MACROS[text]
    fields = text.split()
    if len(fields) not in (5, 6):
        raise InvalidSchedule(
            f"expected 5 fields, or 6 with seconds first (there is no year), found {len(fields)}"
        )
    if len(fields) == 6 and re.fullmatch(r"\d{4}", fields[5]):
        raise InvalidSchedule("there is no year field; of six fields, the first is the second")
    return fields if len(fields) == 6 else ["0", *fields]


def _listed(numbers: tuple[int, ...] | list[int]) -> str:
    return ",".join(map(str, numbers))


def consecutive(numbers: Sequence[int]) -> list[list[int]]:
    """Split ascending numbers into runs without a gap: 1, 2, 5 gives [1, 2] and [5]."""
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in runs]


def _takes_either(day: str, weekday: str, says_both: bool) -> bool:
    # As in crontab, a date must match the day of the month or the day of the week. It must match
    # both if one of those fields starts with `*`, or the weekday was written with `+`.
    return not (says_both or day.startswith("*") or weekday.startswith("*"))


def _dates(day: str, month: str, weekday: str, both: bool) -> tuple[tuple[str, str, str], ...]:
    items = day.split(",")
    days = DAY.expand([item for item in items if item != "l"])
    months = MONTH.expand(month.split(","))
    if nth := _nth_weekday(weekday):
        if day != "*":
            raise WEEKDAY.refuse(weekday, "# and L need * as the day of month")
        return (("*", _listed(months), nth),)

    weekdays = _listed(sorted({each % 7 for each in WEEKDAY.expand(weekday.split(","))}))
    longest = max(_LONGEST_MONTH[each - 1] for each in months)
    by_day = [_listed([each for each in days if each <= longest]), "L" if "l" in items else ""]
    if not _takes_either(day, weekday, both):
        dates = [(each, _listed(months), weekdays) for each in by_day if each]
    else:
        dates = [(each, _listed(months), "*") for each in by_day if each]
        dates.append(("*", _listed(months), weekdays))
    if not dates:
        raise DAY.refuse(day, f"that date never comes in month {month.upper()}")
    return tuple(dates)


def _nth_weekday(weekday: str) -> str | None:
    if match := _NTH.fullmatch(weekday):
        day = WEEKDAY.value(match["day"]) % 7
        if match["nth"] is None:
            return f"L{day}"
        if not 1 <= int(match["nth"]) <= 5:
            raise WEEKDAY.refuse(weekday, "the number after # must be from 1 to 5")
        return f"{day}#{int(match['nth'])}"
    if any(_NTH.fullmatch(item) for item in weekday.split(",")):
        raise WEEKDAY.refuse(weekday, "# and L stand alone in their field")
    return None
