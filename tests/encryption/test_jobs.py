"""Encrypted jobs behave as plain ones do, and their texts are Fernet's own."""

import json
from io import StringIO

import pytest
from cryptography.fernet import Fernet
from django.contrib.auth.models import Permission
from django.core import serializers
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command

from django_zmsched import Worker, batch, bulk_job, enqueue, job
from django_zmsched.execution.workflows import run
from django_zmsched.models import Job
from django_zmsched.testing import drain, enqueued
from tests.app import guarded
from tests.app.guarded import Card, charge, onboard, scores, verify
from tests.app.models import Effect
from tests.app.tasks import fail, record
from tests.support import parts
from tests.support.keys import everything_stored, key
from tests.support.scenes import fresh

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("keys")]


def notes(key):
    return [*Effect.objects.filter(key=key).order_by("pk").values_list("detail", flat=True)]


def test_the_library_alone_can_read_a_stored_value_with_the_first_key(keys):
    keys(2, 1)
    token = fresh(verify.enqueue("né 😀")).payload_json.rpartition("$")[2]
    assert json.loads(Fernet(key(2)).decrypt(token)) == {"passport": "né 😀"}


def test_a_job_that_is_not_encrypted_stays_readable():
    record.enqueue("OPEN"), verify.enqueue("SECRET")
    drain()
    assert "OPEN" in everything_stored() and "SECRET" not in everything_stored()


def test_a_job_reads_back_plain_and_saving_it_stores_nothing_plain():
    failed = verify.using(metadata={"user": "SECRET"}).enqueue("SECRET", True)
    drain()
    failed.refresh_from_db()
    assert (failed.payload["passport"], failed.metadata) == ("SECRET", {"user": "SECRET"})
    assert (failed.error_type, failed.error_message) == ("ValueError", "bad SECRET")
    assert failed.error.endswith("bad SECRET\n") and failed.progress_detail == {"seen": "SECRET"}
    assert [each["traceback"] for each in failed.history] == [failed.error] * 2
    assert enqueued(guarded.alarm)[0].result == {"user": "SECRET"}
    failed.save(), failed.replay()
    assert "SECRET" not in everything_stored() + serializers.serialize("json", [failed])


def test_a_traceback_can_be_passed_on_as_any_text():
    failed = verify.enqueue("a", True)
    drain()
    assert record.enqueue("k", fresh(failed).error).payload["detail"].endswith("bad a\n")


def test_a_workflow_has_as_much_room_as_a_plain_one(monkeypatch):
    monkeypatch.setattr(run, "MOST_BYTES", 300_000)
    monkeypatch.setattr(run, "MOST_CALLS", 3)

    @job(name="large", encrypted=True)
    def large(ctx):
        ctx.step("fill", lambda: "x" * 299_000)
        return ctx.receive("go")

    row = large.enqueue()
    drain(), row.send("go", 1), drain()
    assert fresh(row).result == 1


def test_limits_and_typed_arguments():
    jobs = [charge.enqueue(Card(7, f"SECRET{n}")) for n in range(3)]
    drain()
    assert {each.limit_key for each in jobs} == {"cards:7"} and notes("charged") == [*"012"]
    assert fresh(jobs[2]).result == Card(7, "SECRET2") and "SECRET" not in everything_stored()


@pytest.mark.parametrize(("passport", "scans"), [("SECRET", 1), ("SECRET 2", 2)])
def test_replace_starts_a_workflow_over_only_for_other_arguments(passport, scans):
    keyed = onboard.using(dedupe_key="k")
    keyed.enqueue("SECRET")
    drain()
    keyed.using(replace=True).enqueue(passport).send("answer", "SECRET yes")
    drain()
    assert enqueued(onboard)[0].result == [f"scan of {passport}", f"file {passport}", "SECRET yes"]
    assert len(notes("scanned")) == scans and "SECRET" not in everything_stored()


def test_children_and_clean_ups_are_encrypted_with_their_workflow():
    waiting = onboard.enqueue("SECRET")
    drain()
    waiting.cancel()
    drain()
    assert [each.result for each in enqueued(record)] == ["forgot", "file SECRET"]
    assert notes("forgot") == ["SECRET"] and "SECRET" not in everything_stored()


@pytest.mark.parametrize("fails", [False, True])
def test_a_plain_parent_does_not_store_its_encrypted_childs_data_plain(fails):
    parent = guarded.delegates.enqueue(fails)
    drain()
    assert "SECRET" in (fresh(parent).error_message if fails else fresh(parent).result)
    assert "SECRET" not in everything_stored()


@pytest.mark.slow
def test_nor_does_an_isolated_one(running):
    parent = guarded.delegates_isolated.enqueue(True)
    running(Worker()).start()
    assert "SECRET" in parent.wait(30).error_message and "SECRET" not in everything_stored()


def test_items_share_calls_by_their_groups():
    items = [scores.enqueue(Card(n % 2, f"SECRET{n}")) for n in range(6)]
    drain()
    assert notes("call") == ["3", "3"] and fresh(items[5]).result == "SECRET5"
    assert "SECRET" not in everything_stored()


def test_a_plain_item_does_not_store_the_error_of_a_call_with_an_encrypted_one():
    def handler(items):
        raise ValueError(items)

    bulk_job(name="mixed", encrypted=True)(handler).enqueue("SECRET")
    (plain := bulk_job(name="mixed")(handler)).enqueue("OPEN")
    parts.worker([plain]).run_inline()
    assert ["SECRET" in each.error for each in Job.objects.all()] == [True, True]
    assert "SECRET" not in everything_stored()


def test_a_callback_is_encrypted_while_its_batch_keeps_it():
    batch([record.prepare("a")], then=verify.prepare("SECRET"))
    assert "SECRET" not in everything_stored()
    drain()
    assert enqueued(verify)[0].result == "SECRET" and "SECRET" not in everything_stored()


def test_job_defaults_cover_a_name_that_this_process_lacks_and_a_job_may_opt_out(keys):
    keys(1, JOB_DEFAULTS={"encrypted": True})
    enqueue("elsewhere", {"token": "SECRET"}).send("event", "SECRET")
    job(name="open", encrypted=False)(lambda word: None).enqueue("OPEN")
    assert "OPEN" in everything_stored() and "SECRET" not in everything_stored()


def test_a_plain_error_that_looks_encrypted_stays_text():
    message = verify.enqueue("SECRET").payload_json
    parent = guarded.quotes.enqueue(message)
    drain()
    assert enqueued(fail)[0].error_message.strip() == message
    assert (fresh(parent).reason, message in fresh(parent).error) == ("gave-up", True)


def test_the_admin_shows_data_only_under_view_job_data(admin_client, django_user_model, client):
    jobs = [verify.enqueue("SECRET", True), onboard.enqueue("SECRET")]
    jobs[1].send("unread", "SECRET event")
    drain()
    viewer = django_user_model.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_job"))
    client.force_login(viewer)
    wanted = [["bad SECRET", "seen"], ["scan of SECRET", "SECRET event"]]
    for each, texts in zip(jobs, wanted, strict=True):
        url = f"/admin/django_zmsched/job/{each.pk}/change/"
        page = admin_client.get(url).text
        assert all(text in page for text in texts) and "$fernet$" not in page
        assert "SECRET" not in client.get(url).text and client.get(url).status_code == 200
    assert "SECRET" not in everything_stored()
    call_command("zmsched", "explain", str(jobs[0].pk), stdout=(said := StringIO()))
    assert "ValueError: bad SECRET" in said.getvalue() and "$fernet$" not in said.getvalue()


@pytest.mark.once
class TestSettings:
    def errors(self):
        return [each for each in run_checks() if each.is_serious()]

    def test_without_a_key_check_refuses_and_nothing_is_stored(self, keys):
        assert not self.errors()
        keys()
        assert {each.id for each in self.errors()} == {"zmsched.E007"}
        assert any(each.msg.startswith("verify: encrypted=True needs") for each in self.errors())
        with pytest.raises(ImproperlyConfigured, match="needs a key"):
            verify.enqueue("SECRET")
        assert not Job.objects.exists()

    @pytest.mark.parametrize(
        "given", [key(1), [f" {key(1)}\n"], (key(1).encode(),), [key(1), key(1)]]
    )
    def test_a_key_as_people_give_it(self, keys, given):
        stored = verify.enqueue("SECRET")
        keys(ENCRYPTION_KEYS=given)
        assert stored.payload["passport"] == "SECRET" and not self.errors()

    @pytest.mark.parametrize(
        "given", [["hunter2"], [key(1), None], [key(1), ""], {"a": "hunter2"}, [key(1)[:-4]], ["é"]]
    )
    def test_a_bad_key_is_named_by_its_place_and_never_quoted(self, keys, given):
        keys(ENCRYPTION_KEYS=given)
        said = " ".join(each.msg for each in self.errors())
        assert "Fernet key" in said and "hunter2" not in said and key(1)[:9] not in said
        with pytest.raises(ImproperlyConfigured, match="Fernet key"):
            verify.enqueue("SECRET")

    def test_a_misspelt_default_stores_nothing_plain(self, keys):
        keys(1, JOB_DEFAULTS={"encrypted": "yes"})
        record.enqueue("SECRET")
        assert self.errors() and "SECRET" not in everything_stored()
