import json
import random
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from django_zmsched import CronTrigger, InvalidSchedule
from django_zmsched.triggers.cron import Cron


def cases(name):
    found = json.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
    return pytest.mark.parametrize("case", found, ids=lambda case: case["why"])


def following(trigger, instant, count):
    return [instant := trigger.next_after(instant) for _ in range(count)]


@cases("cron_vectors.json")
def test_dialect(case):
    # Not `CronTrigger`, which refuses the large steps that stored schedules may still have.
    trigger = Cron(case["expression"], case["time_zone"])
    expected = [datetime.fromisoformat(each) for each in case["next"]]
    after = datetime.fromisoformat(case["after"])
    assert following(trigger, after, len(expected)) == expected
    assert trigger.between(after, expected[-1], keep=2) == (len(expected), expected[-2:])


@pytest.mark.parametrize(
    ("expression", "meant", "same"),
    [
        ("*/90 * * * *", "FREQ=MINUTELY;INTERVAL=90, or an interval of 90 minutes", "0"),
        ("5-59/61 * * * * *", "FREQ=SECONDLY;INTERVAL=61", "5"),
        ("0 */36 * * *", "FREQ=HOURLY;INTERVAL=36", "0"),
        ("0 0 */100,1-7 * MON", "FREQ=DAILY;INTERVAL=100", "*/31"),
        ("0 0 1 */18 *", "FREQ=MONTHLY;INTERVAL=18", "1"),
        ("0 0 1-7 * */14", "FREQ=DAILY;INTERVAL=14", "*/7"),
    ],
)
def test_a_step_larger_than_its_field_is_refused_with_what_to_write(expression, meant, same):
    with pytest.raises(InvalidSchedule, match=f"{meant}.*write {re.escape(same)}$"):
        CronTrigger(expression)
    rewritten, now = re.sub(r"[-*\d]+/\d+", same, expression), datetime(2026, 1, 14, tzinfo=UTC)
    assert following(CronTrigger(rewritten), now, 9) == following(Cron(expression, "UTC"), now, 9)


@cases("cron_refused.json")
def test_refused(case):
    with pytest.raises(InvalidSchedule):
        CronTrigger(case["expression"])


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("60 * * * * *", "second field"),
        ("60 * * * *", "minute field"),
        ("0 24 * * *", "hour field"),
        ("0 0 30 2 *", "day of month field '30': that date never comes"),
        ("0 0 * 13 *", "month field"),
        ("0 0 * * 8", "day of week field"),
        ("5/15 * * * *", "write 5-59/15"),
        ("0 22-2 * * *", "write 22-23,0-2"),
        ("0 0 1 1 * 2027", "no year"),
        ("1," * 5_000_000, "longer than 1,000"),
        (None, "expected a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(expression, said):
    with pytest.raises(InvalidSchedule, match=said):
        CronTrigger(expression)


def test_six_fields_as_typed_read_as_the_clean_ones():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    clean = CronTrigger("10 30 2 * MAR-OCT SUN", "Europe/Berlin")
    typed = CronTrigger("  10\t30   2 * mar-Oct\tsun \n", " europe/berlin ")
    assert following(typed, start, 40) == following(clean, start, 40)


def test_an_unknown_zone_suggests_the_nearest():
    with pytest.raises(InvalidSchedule, match="did you mean 'Europe/Berlin'"):
        CronTrigger("@daily", "Europe/Berlim")


def test_a_naive_instant_is_refused():
    with pytest.raises(InvalidSchedule, match="aware"):
        CronTrigger("@daily").next_after(datetime.fromisoformat("2026-01-01"))


def test_ten_years_of_seconds_are_counted_exactly():
    start, end = datetime(2020, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=UTC)
    count, newest = CronTrigger("* * * * * *", "Europe/Berlin")._calendar.between(
        start, end, keep=1
    )
    assert (count, newest) == ((end - start).total_seconds(), [end])


TRANSITIONS = [
    ("Australia/Lord_Howe", "2026-04-04T15:00Z"),
    ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
    ("America/Santiago", "2026-04-05T03:00Z"),
    ("America/Santiago", "2026-09-06T04:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),
    ("Pacific/Apia", "2012-03-31T14:00Z"),
    ("America/St_Johns", "2010-11-07T02:31Z"),
    ("Antarctica/Troll", "2026-03-29T01:00Z"),
]
MINUTE = timedelta(minutes=1)


def by_stepping(minutes, hours, weekdays, zone, start, end):
    """Walks real time a minute at a step, and watches the wall clock."""

    def matches(wall):
        return wall.minute in minutes and wall.hour in hours and wall.isoweekday() % 7 in weekdays

    fired, instant = set(), start
    highest = start.astimezone(zone).replace(tzinfo=None)
    while (instant := instant + MINUTE) <= end:
        wall = instant.astimezone(zone).replace(tzinfo=None)
        if len(hours) == 24:
            fired |= {instant} if matches(wall) else set()
            continue
        if wall > highest:
            gap = [highest + MINUTE * step for step in range(1, (wall - highest) // MINUTE)]
            fired |= {instant + MINUTE * at for at, lost in enumerate(gap) if matches(lost)}
            fired |= {instant} if matches(wall) else set()
            highest = wall
    return sorted(each for each in fired if each <= end)


@pytest.mark.parametrize(("zone", "transition"), TRANSITIONS)
def test_against_a_plain_reference_around_odd_transitions(zone, transition):
    chance, middle = random.Random(transition), datetime.fromisoformat(transition)
    start, end = middle - timedelta(hours=30), middle + timedelta(hours=50)
    for _ in range(25):
        minutes = chance.sample(range(60), chance.randint(1, 4))
        hours = chance.choice([range(24), chance.sample([22, 23, 0, 1, 2, 3, 4, 12], 4)])
        weekdays = chance.choice([range(7), chance.sample(range(7), 4)])
        minute, hour, weekday = (",".join(map(str, each)) for each in (minutes, hours, weekdays))
        trigger = CronTrigger(f"{minute} {hour} * * {weekday}", zone)
        expected = by_stepping(minutes, hours, weekdays, ZoneInfo(zone), start, end)
        assert following(trigger, start, len(expected)) == expected, trigger
        assert trigger._calendar.between(start, end, keep=1)[0] == len(expected), trigger
        for _ in range(20):
            after = middle + timedelta(seconds=chance.uniform(-7200, 7200))
            if later := [each for each in expected if each > after]:
                assert trigger.next_after(after) == later[0], (trigger, after)
