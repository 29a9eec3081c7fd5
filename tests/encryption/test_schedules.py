"""The payloads of schedules."""

from datetime import date

import pytest

from django_zmsched import DatabaseLeaseStore, Scheduler, cron, encryption, job
from django_zmsched.models import Schedule
from django_zmsched.testing import drain, enqueued
from tests.admin.test_calendars import save_as_shown
from tests.admin.test_schedules import SCHEDULES
from tests.app.guarded import verify
from tests.app.tasks import record
from tests.support.keys import everything_stored, rekey
from tests.support.scenes import fresh

from .test_unreadable import tamper

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("keys")]
DAILY = {"rrule": "FREQ=DAILY;BYHOUR=11", "starts_at": date(2026, 1, 1)}


@pytest.fixture
def fire(clock):
    """Has a replica with these declarations fire the day's instant."""

    def at_eleven(*tasks):
        scheduler = Scheduler(tasks, leases=DatabaseLeaseStore())
        scheduler.tick(), clock.advance(3600), scheduler.tick(), scheduler.shutdown()
        clock.advance(23 * 3600)

    return at_eleven


def stored(key="k"):
    return verify.schedule(key, **DAILY, payload={"passport": "SECRET"})


@pytest.mark.parametrize("known", [verify, record], ids=["with its code", "without"])
def test_a_stored_payload_reaches_its_job_encrypted(fire, known):
    stored(), fire(known), drain()
    assert enqueued(verify)[0].result == "SECRET" and "SECRET" not in everything_stored()


def test_saving_it_again_changes_nothing(clock):
    assert stored().payload_json == stored().payload_json


@pytest.mark.parametrize("others", [(), (2,)])
def test_a_replica_without_the_key_loses_no_instant(fire, keys, others):
    row = stored()
    keys(*others), fire(verify), drain()
    assert (fresh(row).error, enqueued(verify)[0].state) == ("", "pending")
    keys(1), drain()
    assert enqueued(verify)[0].result == "SECRET" and "SECRET" not in everything_stored()


def test_one_in_the_code_is_encrypted_too_and_outlives_its_key(fire, keys):
    @cron("0 11 * * *", runs="once-per-cluster", overlap="allow", payload={"token": "SECRET"})
    @job(name="daily", encrypted=True)
    def daily(token):
        pass

    fire(daily), keys(2), fire(daily)
    assert enqueued(daily)[1].payload == {"token": "SECRET"} and "SECRET" not in everything_stored()


def test_a_replica_with_no_key_does_not_store_the_codes_payload_plain(fire, keys):
    @cron("0 11 * * *", runs="once-per-cluster", overlap="allow", payload={"token": "SECRET"})
    @job(name="daily", encrypted=True)
    def daily(token):
        pass

    fire(daily), keys(), fire(daily), keys(1)
    assert enqueued(daily)[1].payload == {"token": "SECRET"} and "SECRET" not in everything_stored()


def test_a_payload_that_was_tampered_with_breaks_that_schedule_alone(fire):
    harmed, _ = stored("harmed"), stored("whole")
    tamper(Schedule.objects.filter(pk=harmed.pk), "payload_json")
    fire(verify)
    assert "has been changed" in fresh(harmed).error and len(enqueued(verify)) == 1


def test_rekey_encrypts_a_plain_one_and_moves_it_to_a_new_key(fire, keys):
    job(name="verify")(verify._function).schedule("k", **DAILY, payload={"passport": "SECRET"})
    assert rekey()["changed"] == 1 and "SECRET" not in everything_stored()
    keys(2, 1), rekey(), keys(2), fire(verify), drain()
    assert enqueued(verify)[0].result == "SECRET"


def test_the_admin_shows_and_edits_it_and_stores_nothing_plain(clock, admin_client, keys):
    row = stored()
    page = admin_client.get(f"{SCHEDULES}{row.pk}/change/").text
    assert "SECRET" in page and "$fernet$" not in page
    assert save_as_shown(admin_client, row, payload='{"passport": "SECRET 2"}').status_code == 302
    edited = fresh(row).payload_json
    assert "SECRET 2" in encryption.decrypt(edited) and "SECRET" not in everything_stored()
    keys(2)
    assert "ENCRYPTION_KEYS lacks" in save_as_shown(admin_client, row, priority="5").text
    assert fresh(row).payload_json == edited
