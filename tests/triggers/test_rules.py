"""Recurrence rules, against the examples of RFC 5545 and against dateutil's own iteration."""

import json
import random
import time
from datetime import UTC, date, datetime, timedelta
from itertools import islice, pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr

from django_zmsched import CronTrigger, InvalidOption, InvalidSchedule, RRuleTrigger
from django_zmsched.reports import recurrences
from django_zmsched.triggers import ruledays

NEW_YORK, BERLIN = ZoneInfo("America/New_York"), ZoneInfo("Europe/Berlin")
START, SECOND = datetime(2026, 1, 14, 9, tzinfo=UTC), timedelta(seconds=1)
#: The rules and dates of RFC 5545, section 3.8.5.3, as far as it lists them. All are at 09:00.
EXAMPLES = json.loads(Path(__file__).with_name("rfc5545_examples.json").read_text())


def instants(trigger, most, after=datetime(1990, 1, 1, tzinfo=UTC)):
    found = []
    while len(found) < most and (after := trigger.next_after(after)):
        found.append(after)
    return found


def shown(found, zone, form="%d %H:%M %Z"):
    return [f"{each.astimezone(zone):{form}}" for each in found]


def printed(days):
    for line in days:
        year, zone, month, ranges = line.split()
        for first, _, last in (each.partition("-") for each in ranges.split(",")):
            for day in range(int(first), int(last or first) + 1):
                yield f"{year} {month} {day:02} 09:00 {zone}"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["rule"])
def test_the_rfcs_examples(example):
    rule, expected = example["rule"], list(printed(example["days"]))
    start = datetime.fromisoformat(example["start"]).replace(tzinfo=NEW_YORK)
    ends = "COUNT" in rule or "UNTIL" in rule
    found = instants(RRuleTrigger(rule, start, NEW_YORK), len(expected) + ends)
    assert shown(found, NEW_YORK, "%Y %b %d %H:%M %Z") == expected


EVERY_20 = " ".join(f"{h:02}:{m:02}" for h in range(9, 17) for m in (0, 20, 40))


@pytest.mark.parametrize(
    ("rule", "times"),
    [
        # The RFC prints 15:00 too, although 17:00 UTC is 13:00 there. It means the wall time.
        ("FREQ=HOURLY;INTERVAL=3;UNTIL=19970902T170000Z", "09:00 12:00"),
        ("FREQ=HOURLY;INTERVAL=3;UNTIL=19970902T170000", "09:00 12:00 15:00"),
        ("FREQ=MINUTELY;INTERVAL=15;COUNT=6", "09:00 09:15 09:30 09:45 10:00 10:15"),
        ("FREQ=MINUTELY;INTERVAL=90;COUNT=4", "09:00 10:30 12:00 13:30"),
        ("FREQ=DAILY;BYHOUR=9,10,11,12,13,14,15,16;BYMINUTE=0,20,40", f"{EVERY_20} {EVERY_20}"),
        ("FREQ=MINUTELY;INTERVAL=20;BYHOUR=9,10,11,12,13,14,15,16", f"{EVERY_20} {EVERY_20}"),
    ],
)
def test_the_rfcs_examples_within_a_day(rule, times):
    trigger = RRuleTrigger(rule, datetime(1997, 9, 2, 9, tzinfo=NEW_YORK), NEW_YORK)
    assert shown(instants(trigger, 48), NEW_YORK, "%H:%M") == times.split()


def random_rule(dice):
    """Return a rule that fires often enough for dateutil to finish."""

    def some(choices, most=3):
        return ",".join(map(str, dice.sample(list(choices), dice.randint(1, most))))

    days = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
    freq = dice.choice(["YEARLY", "MONTHLY", "WEEKLY", "DAILY", "HOURLY", "MINUTELY", "SECONDLY"])
    intervals = {"SECONDLY": [701, 1201], "MINUTELY": [7, 97], "HOURLY": [1, 5, 25]}
    parts = {"FREQ": freq, "INTERVAL": dice.choice(intervals.get(freq, [1, 2, 3, 5]))}
    by_day = [{}, {"BYDAY": some(days)}]
    if freq != "WEEKLY":
        by_day.append({"BYMONTHDAY": some([1, 2, 15, 28, -1, -3])})
    if freq in ("YEARLY", "MONTHLY"):
        by_day.append({"BYDAY": some(f"{n}{day}" for n in (1, 2, -1) for day in days)})
        by_day.append({"BYMONTHDAY": "28,29,30,31", "BYDAY": some(days)})
    if freq == "YEARLY":
        by_day.append({"BYYEARDAY": some([1, 60, 200, 366, -1, -366])})
        by_day.append({"BYWEEKNO": some([1, 20, 52, 53, -1]), "BYDAY": some(days)})
    parts |= dice.choice(by_day) | {"WKST": dice.choice(days)}
    if dice.random() < 0.3 and not parts.keys() & {"BYYEARDAY", "BYWEEKNO"}:
        parts["BYMONTH"] = (
            f"{some([1, 2, 3, 7, 12])},10" if parts["INTERVAL"] < 2 else "1,2,3,4,5,6"
        )
    for name, size in (("BYHOUR", 24), ("BYMINUTE", 60), ("BYSECOND", 60)):
        if dice.random() < 0.25 and not (freq == "SECONDLY" and name != "BYHOUR"):
            parts[name] = some(range(size))
    if dice.random() < 0.4 and any(name.startswith("BY") for name in parts):
        parts["BYSETPOS"] = f"{dice.choice([1, -1])},{some([2, -2, 3, 9])}"
    return ";".join(f"{name}={value}" for name, value in parts.items())


def test_random_rules_agree_with_dateutil_walking_from_the_start(seeds=range(600)):
    for seed in seeds:
        dice = random.Random(seed)
        rule = random_rule(dice)
        start = datetime(dice.choice([1996, 2026, 2095]), 1, 1, tzinfo=UTC)
        start += timedelta(seconds=dice.randrange(4 * 365 * 86400))
        expected = list(islice(rrulestr(rule, dtstart=start), 30))
        if len(expected) < 30 or expected[-1].year > start.year + 200:
            continue  # It is so rare that it may be refused.
        trigger = RRuleTrigger(rule, start)
        if "WEEKLY" in rule and "BYSETPOS" in rule:
            # In the first week dateutil counts from DTSTART, and the RFC from the week's start.
            expected = [each for each in expected if each > start + timedelta(days=7)]
        else:
            counted = RRuleTrigger(f"{rule};COUNT=29", start)
            assert instants(counted, 30) == expected[:29], (seed, rule)
        for before, following in pairwise(expected):
            between = before + (following - before) * dice.random()
            assert trigger.next_after(between) == following, (seed, rule, between)
        if len(expected) > 3:
            found = trigger._recurrence.between(expected[0], expected[-1], keep=3)
            assert found == (len(expected) - 1, expected[-3:]), (seed, rule)


@pytest.mark.parametrize(
    ("rule", "days"),
    [
        # dateutil finds no day for the first, and begins the second on Thursday the 15th.
        ("FREQ=MONTHLY;BYDAY=MO,-1FR", "19 26 30 02"),
        ("FREQ=WEEKLY;BYDAY=MO,TH;BYSETPOS=1", "19 26 02 09"),
        ("FREQ=MONTHLY;BYMONTHDAY=28,29,30;BYSETPOS=-1", "30 28 30 30"),
    ],
)
def test_days_as_the_rfc_defines_them(rule, days):
    assert shown(instants(RRuleTrigger(rule, START), 4), UTC, "%d") == days.split()


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        *(("Europe/Berlin", day) for day in ("2027-03-27", "2027-10-30")),
        *(("Australia/Lord_Howe", day) for day in ("2027-04-03", "2027-10-02")),
        *(("America/Santiago", day) for day in ("2027-04-03", "2027-09-04")),
        ("Pacific/Apia", "2011-12-29"),
    ],
)
@pytest.mark.parametrize(
    ("rule", "expression"),
    [
        ("FREQ=DAILY;BYHOUR=0,2,3,23;BYMINUTE=15,45", "15,45 0,2,3,23 * * *"),
        ("FREQ=HOURLY", "0 * * * *"),
        ("FREQ=HOURLY;INTERVAL=2", "0 */2 * * *"),
        ("FREQ=MINUTELY;INTERVAL=20", "*/20 * * * *"),
    ],
)
def test_a_clock_change_is_as_in_cron_and_count_counts_what_fires(zone, day, rule, expression):
    trigger = RRuleTrigger(f"{rule};COUNT=150", date.fromisoformat(day), zone)
    found = instants(trigger, 151)
    assert found == instants(CronTrigger(expression, zone), 150, trigger.starts_at - SECOND)
    assert found == sorted(set(found))


def test_a_start_that_the_clocks_skip_keeps_its_wall_time():
    trigger = RRuleTrigger("FREQ=DAILY", datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN), BERLIN)
    assert shown(instants(trigger, 2), BERLIN) == ["28 03:30 CEST", "29 02:30 CEST"]


def test_the_start_is_read_in_the_zone_and_in_whole_seconds():
    trigger = RRuleTrigger("FREQ=MONTHLY", datetime(2027, 2, 28, 23, 0, 0, 5, tzinfo=UTC), BERLIN)
    assert shown(instants(trigger, 2), BERLIN) == ["01 00:00 CET", "01 00:00 CEST"]
    for start in (datetime(2027, 1, 1), "2027-01-01", None, date.max):  # noqa: DTZ001
        with pytest.raises(InvalidOption, match="starts_at must"):
            RRuleTrigger("FREQ=DAILY", start)


@pytest.mark.parametrize(
    ("until", "count"),
    [
        *[("20260116", 3), ("20260116T100000", 3), ("20260116T095959", 2)],
        *[("20260116T090000Z", 3), ("20260116T085959Z", 2), ("99991231", 9)],
    ],
)
def test_until_is_inclusive_in_each_form(until, count):
    assert len(instants(RRuleTrigger(f"FREQ=DAILY;UNTIL={until}", START, BERLIN), 9)) == count


@pytest.mark.parametrize(
    "typed",
    [
        " rrule: freq = weekly ; interval=12; byday = mo , fr ; ",
        "RRULE:FREQ=WEEKLY;INTERVAL=1\r\n 2;BY\r\n DAY=MO,FR\r\n",
        "FREQ=WEEKLY\n    INTERVAL=12\n    BYDAY=MO,FR",
        "FREQ=WEEKLY;;INTERVAL=12\N{NO-BREAK SPACE}BYDAY=MO,FR",
    ],
)
def test_case_and_blanks_do_not_matter(typed):
    assert RRuleTrigger(typed, START).rule == "FREQ=WEEKLY;INTERVAL=12;BYDAY=MO,FR"


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30", "never fires"),
        ("FREQ=SECONDLY;BYHOUR=1;BYSETPOS=2", "never fires"),
        ("FREQ=SECONDLY;INTERVAL=2;BYSECOND=1", "never fires"),
        ("FREQ=MINUTELY;INTERVAL=1440;BYHOUR=3", "never fires"),
        ("FREQ=HOURLY;INTERVAL=168;BYDAY=MO,TU,TH,FR,SA,SU", "never fires"),
        ("FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR,SA,SU;BYSETPOS=8", "never fires"),
        ("FREQ=MONTHLY;INTERVAL=12;BYMONTH=2", "never fires"),
        ("FREQ=YEARLY;INTERVAL=4;BYMONTH=2;BYMONTHDAY=29", "never fires"),
        ("FREQ=DAILY;UNTIL=20260113", "UNTIL comes before"),
        ("FREQ=DAILY;COUNT=999999999999", "too costly"),
        ("FREQ=SECONDLY;COUNT=999999999999", "too costly"),
        ("FREQ=SECONDLY;INTERVAL=7;BYMINUTE=1,2,3;COUNT=999999999999", "too costly"),
        ("FREQ=YEARLY;BYDAY=MO,TU,WE,TH,FR,SA,SU;BYSETPOS=1;COUNT=7000", "too costly"),
        ("FREQ=SECONDLY;INTERVAL=86401;BYHOUR=3", "too costly"),
        ("FREQ=YEARLY;INTERVAL=101", "over 100 years"),
        ("FREQ=DAILY;" + " " * 1000, "longer than"),
        ("", "FREQ is missing"),
        (None, "expected a string"),
        ("0 9 * * *", "comma|expected parts"),
        ("FREQ=MONTLY", "did you mean 'MONTHLY'"),
        ("FREQ=DAILY;BYEASTER=0", "unknown part"),
        ("FREQ=DAILY;FREQ=DAILY", "twice"),
        ("FREQ=DAILY;INTERVAL=0", "from 1 on"),
        ("FREQ=DAILY;COUNT=0", "from 1 on"),
        ("FREQ=DAILY;COUNT=2;UNTIL=20270101", "not both"),
        ("FREQ=DAILY;UNTIL=20270230", "UNTIL must be like"),
        ("FREQ=DAILY;BYHOUR=24", "0 to 23"),
        ("FREQ=MONTHLY;BYMONTHDAY=0", "1 to 31"),
        ("FREQ=MONTHLY;BYMONTHDAY=1 5", "comma between 1 and 5"),
        ("FREQ=MONTHLY;BYDAY=FRI", "BYDAY takes"),
        ("FREQ=MONTHLY;BYDAY=53MO", "a month has 5"),
        ("FREQ=WEEKLY;BYDAY=2FR", "needs FREQ=MONTHLY"),
        ("FREQ=WEEKLY;BYMONTHDAY=1", "does not go with"),
        ("FREQ=DAILY;BYSETPOS=1", "another BY part"),
        ("DTSTART:20270101T090000\nRRULE:FREQ=DAILY", "as starts_at"),
        ("RRULE:FREQ=DAILY\nEXDATE:20270101", "EXDATE is not supported"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause_within_a_second(rule, said):
    began = time.process_time()
    with pytest.raises(InvalidSchedule, match=said):
        RRuleTrigger(rule, START, BERLIN)
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    "rule", ["FREQ=SECONDLY;INTERVAL=7", "FREQ=WEEKLY;INTERVAL=3", "FREQ=DAILY;COUNT=30000"]
)
def test_the_next_instant_is_found_in_this_years_days_however_old_the_start(rule, monkeypatch):
    trigger, years = RRuleTrigger(rule, datetime(1950, 1, 1, tzinfo=UTC)), []
    twin = ruledays._twin
    monkeypatch.setattr(ruledays, "_twin", lambda year: years.append(year) or twin(year))
    assert START < trigger.next_after(START) < START + timedelta(weeks=3)
    assert years == [2026]


def test_years_of_seconds_are_counted_without_listing_them():
    rule, end = RRuleTrigger("FREQ=SECONDLY", START, BERLIN)._recurrence, START.replace(year=2046)
    began = time.process_time()
    assert rule.between(START, end, keep=1) == ((end - START) // SECOND, [end])
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("FREQ=WEEKLY;INTERVAL=2", "Every 2 weeks, on Wednesday, at 09:00"),
        (
            "FREQ=YEARLY;COUNT=3",
            "Every year, in January, on the 14th day of the month, at 09:00, 3 times",
        ),
        (
            "FREQ=MONTHLY;BYDAY=-2MO,1FR",
            "Every month, on the 2nd last Monday and the 1st Friday, at 09:00",
        ),
        ("FREQ=MINUTELY;INTERVAL=20;BYHOUR=9,10", "Every 20 minutes, in hour 9 and 10"),
        ("FREQ=HOURLY;UNTIL=20260201", "Every hour, at minute 0, until 2026-02-01 23:59:59 UTC"),
    ],
)
def test_words(rule, said):
    assert recurrences.describe(RRuleTrigger(rule, START)._recurrence) == said
