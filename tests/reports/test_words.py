import pytest
from django.utils import translation

from django_zmsched import CronTrigger, InvalidSchedule
from django_zmsched.reports import crons
from tests.app.tasks import record


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("*/90 * * * *", "Every hour"),
        ("*/60 * * * *", "Every hour"),
        ("*/45 * * * *", "At 0 and 45 minutes past the hour"),
        ("*/15 * * * *", "Every 15 minutes"),
        ("0 */36 * * *", "At 00:00"),
        ("0 */10 * * *", "At 00:00, 10:00 and 20:00"),
        ("0 0 */15 * *", "At 00:00, on day 1, 16, and 31 of the month"),
        (
            "0 0 1,L * *",
            "At 00:00, on day 1 of the month; or: At 00:00, on the last day of the month",
        ),
        ("0 0 * * FRIL", "At 00:00, on the last Friday of the month"),
        ("0 0 * * sat-sun", "At 00:00, only on Sunday and Saturday"),
        ("0 0 * * 1-5", "At 00:00, Monday through Friday"),
    ],
)
def test_a_description_says_when_it_really_fires(expression, said):
    assert crons.describe(expression) == said


@pytest.mark.parametrize(
    ("language", "word"),
    [("de", "Minuten"), ("de-at", "Minuten"), ("fr", "Toutes"), ("ja", "分"), ("cy", "Every")],
)
def test_it_is_in_the_readers_language(language, word):
    with translation.override(language):
        assert word in crons.describe("*/15 * * * *")


def test_the_admin_warns_of_an_uneven_step(admin_client):
    row = record.schedule("s", cron="*/45 * * * *", payload={"key": "a"})
    page = admin_client.get(f"/admin/django_zmsched/schedule/{row.pk}/change/").content.decode()
    assert "in the minute field means only 0, 45" in page and "Every 45 minutes" not in page


@pytest.mark.parametrize(
    ("expression", "zone", "hint"),
    [
        ("@daily", "PST", "such as 'America/Los_Angeles'"),
        ("@daily", " ist", "'Asia/Kolkata' or 'Europe/Dublin'"),
        ("@daily", "JST", "such as 'Asia/Tokyo'"),
        ("@daily", "WIB", "an abbreviation names no zone"),
        ("@daily", "UTC+3", "say 'Etc/GMT-3'"),
        ("@daily", "GMT-05:00", "say 'Etc/GMT+5'"),
        ("@daily", "+05:30", "name a place"),
        ("@daily", "Tokyo", "did you mean 'Asia/Tokyo'"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "UTC", "time_zone="),
        ("TZ=Asia/Tokyo @daily", "UTC", "time_zone="),
    ],
)
def test_a_hint_for_a_zone_names_the_zone_that_was_meant(expression, zone, hint):
    with pytest.raises(InvalidSchedule) as refusal:
        CronTrigger(expression, zone)
    assert hint in str(refusal.value)
