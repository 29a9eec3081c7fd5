"""Rules, bounds and overlap in the admin and in `zmsched`."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest

from django_zmsched.models import Schedule
from tests.admin.test_jobs import text_of
from tests.admin.test_schedules import NEW, SCHEDULES
from tests.app.tasks import record
from tests.management.test_zmsched import refusal, zmsched  # noqa: F401
from tests.support.scenes import fresh

# ruff: noqa: F811
pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]
BERLIN = ZoneInfo("Europe/Berlin")
RULE = NEW | {
    "cron": "",
    "rrule": "rrule:freq=weekly\r\ninterval=2;",
    "time_zone": "europe/berlin",
    "starts_at": "2026-01-16 9:00",
    "ends_at": "2026-01-30",
    "overlap": "wait",
    "queue": "billing",
    "priority": "0",
}


def save_as_shown(client, row, **changes):
    form = client.get(url := f"{SCHEDULES}{row.pk}/change/").context["form"]
    typed = {field.name: "" if field.value() is None else field.value() for field in form}
    return client.post(url, typed | changes)


def test_an_end_just_before_a_repeated_hour_is_saved_as_it_was(admin_client):
    last = datetime(2026, 4, 4, 23, 59, 59, 999_999, tzinfo=(zone := ZoneInfo("America/Santiago")))
    row = record.schedule("c", cron="@daily", time_zone=zone, ends_at=last, payload={"key": "a"})
    assert save_as_shown(admin_client, row).status_code == 302
    assert fresh(row).ends_at == last.astimezone(UTC)


def test_a_rule_is_previewed_saved_and_ends(admin_client, zmsched):
    preview = admin_client.post(f"{SCHEDULES}add/", RULE | {"_preview": ""})
    assert [f"{at:%d %H:%M}" for at in preview.context["preview"]["instants"]] == [
        "16 09:00",
        "30 09:00",
    ]
    assert "Every 2 weeks, on Friday, at 09:00" in preview.content.decode()
    assert not Schedule.objects.exists()
    admin_client.post(f"{SCHEDULES}add/", RULE)
    [facts] = zmsched("schedules", "--json")
    assert [facts[each] for each in ("rrule", "overlap", "queue", "priority", "state")] == [
        *("FREQ=WEEKLY;INTERVAL=2", "wait", "billing", 0, "active")
    ]
    save_as_shown(
        admin_client, row := Schedule.objects.get(), starts_at="2026-01-02", ends_at="2026-01-13"
    )
    assert "It has no instant left." in text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")
    assert "ended" in text_of(admin_client, SCHEDULES) and "ended" in zmsched("schedules")


@pytest.mark.parametrize(
    "when", [{"rrule": "FREQ=DAILY"}, {"cron": "@daily"}, {"every": 60}], ids=str
)
@pytest.mark.parametrize(
    ("first", "last"),
    [
        (datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN), date(2026, 10, 25)),
        (datetime(2026, 10, 25, 1, 30, tzinfo=UTC), datetime(2027, 1, 1, 0, 0, 0, 5, tzinfo=UTC)),
    ],
    ids=["skipped", "repeated"],
)
def test_a_form_that_is_saved_as_shown_changes_nothing(admin_client, when, first, last):
    when = when if "every" in when else {**when, "time_zone": BERLIN}
    row = record.schedule(
        "x", **when, starts_at=first, ends_at=last, priority=0, payload={"key": "a"}
    )
    assert save_as_shown(admin_client, row).status_code == 302
    assert (fresh(row).definition, fresh(row).next_at) == (row.definition, row.next_at)


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "field", "said"),
    [
        ({"rrule": "FREQ=<b>"}, "rrule", "unknown FREQ '<B>'"),
        ({"rrule": "FREQ=DAILY;BYMONTH=2;BYMONTHDAY=30"}, "rrule", "never fires"),
        ({"starts_at": ""}, "starts_at", "A rule needs a start"),
        ({"starts_at": "3/4/2026"}, "starts_at", "write the year first"),
        ({"ends_at": "2026-01-15"}, "ends_at", "is before the start"),
        ({"time_zone": "Berlin"}, "time_zone", "Europe/Berlin"),
        ({"queue": "a,b"}, "queue", "without a comma"),
        ({"rrule": "", "cron": "*/90 * * * *"}, "cron", "FREQ=MINUTELY;INTERVAL=90"),
    ],
)
def test_an_error_is_shown_at_its_field(admin_client, change, field, said):
    response = admin_client.post(f"{SCHEDULES}add/", RULE | change)
    [(at, [error])] = response.context["form"].errors.items()
    assert at == field and said in error and "<B>" not in response.content.decode()


def test_a_row_with_a_large_step_can_be_edited(admin_client):
    row = record.schedule("x", cron="@hourly", payload={"key": "a"})
    Schedule.objects.update(cron="*/90 * * * *")
    assert save_as_shown(admin_client, row, queue="billing").status_code == 302
    assert (fresh(row).cron, fresh(row).queue) == ("*/90 * * * *", "billing")
    assert "means only 0" in text_of(admin_client, f"{SCHEDULES}{row.pk}/change/")


@pytest.mark.once
def test_next_knows_rules_and_bounds(zmsched, refusal):
    said = zmsched("next", "freq=monthly;count=2", "--starts-at", "2026-01-31 9:00")
    assert "2026-03-31 09:00" in said and "After that, it has ended." in said
    assert "write BYMONTHDAY=28,29,30,31;BYSETPOS=-1" in said
    assert len(zmsched("next", "@daily", "--ends-at", "2026-01-16", "--json")) == 2
    assert "needs --starts-at" in refusal("next", "FREQ=DAILY")[1]
    assert "larger than the field" in refusal("next", "*/90 * * * *")[1]
