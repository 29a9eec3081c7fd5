"""Turning encryption on and off, and changing keys."""

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

from django_zmsched import Worker, batch, encryption, job
from django_zmsched.models import Job
from django_zmsched.store import rekeying
from django_zmsched.testing import drain, enqueued
from tests.app import guarded, tasks
from tests.app.guarded import onboard, verify
from tests.app.tasks import record
from tests.support import parts
from tests.support.keys import everything_stored, rekey
from tests.support.scenes import fresh
from tests.support.threads import in_thread
from tests.support.waiting import until

from .test_jobs import notes
from .test_unreadable import tamper

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("keys")]
ANSWER = ["scan of SECRET", "file SECRET", "SECRET yes"]
#: The same job as it was declared before it was encrypted.
plain_onboard = job(name="onboard")(onboard._function)


def test_turning_it_on_encrypts_what_a_waiting_job_stores_next_and_rekey_the_rest():
    finishing, waiting = plain_onboard.enqueue("SECRET"), plain_onboard.enqueue("SECRET")
    parts.worker([plain_onboard, record]).run_inline()
    finishing.send("answer", "NEW")
    drain()
    assert fresh(finishing).result[2] == "NEW" and "NEW" not in everything_stored()
    record.enqueue("OPEN")
    assert "SECRET" in everything_stored() and rekey()["changed"]
    assert "SECRET" not in everything_stored() and "OPEN" in everything_stored()
    waiting.send("answer", "SECRET yes")
    drain()
    assert fresh(waiting).result == ANSWER and len(notes("scanned")) == 2


def test_turning_it_on_covers_clean_ups_and_what_an_on_failure_job_inherits():
    cancelled = plain_onboard.enqueue("SECRET")
    parts.worker([plain_onboard, record]).run_inline()
    cancelled.cancel()
    job(name="verify")(verify._function).using(metadata={"who": "SECRET"}).enqueue("a", True)
    drain(), rekey()
    assert notes("forgot") == ["SECRET"] and enqueued(guarded.alarm)[0].result == {"who": "SECRET"}
    assert "SECRET" not in everything_stored()


def test_turning_it_off_leaves_a_waiting_job_encrypted_to_its_end(keys):
    waiting = onboard.enqueue("SECRET")
    drain()
    keys(1, MODULES=["tasks"])
    waiting.send("answer", "SECRET yes")
    parts.worker([plain_onboard, record]).run_inline()
    assert fresh(waiting).result == ANSWER and "SECRET" not in everything_stored()


def test_after_rekey_nothing_needs_the_old_key(keys):
    [old] = encryption.fingerprints()
    waiting, cancelled = onboard.enqueue("SECRET"), onboard.enqueue("SECRET")
    failed = verify.using(metadata={"a": 1}).enqueue("SECRET", True)
    member = record.using(delay=600).prepare("member")
    opened = batch([member], on_failure=verify.prepare("SECRET callback"))
    drain()
    waiting.send("answer", "SECRET yes")
    keys(2, 1)
    assert old in everything_stored() and rekey()["changed"]
    assert old not in everything_stored() and rekey()["changed"] == 0
    keys(2)
    cancelled.cancel(), opened.jobs[0].cancel()
    drain()
    assert fresh(waiting).result == ANSWER and notes("forgot") == ["SECRET"]
    assert enqueued(verify)[-1].result == "SECRET callback"
    assert "bad SECRET" in fresh(failed).history[0]["traceback"]


def test_a_run_that_was_stopped_goes_on_where_it_was(keys, monkeypatch):
    jobs = [verify.enqueue(n) for n in range(5)]
    keys(2, 1)
    monkeypatch.setattr(rekeying, "_PAGE", 2)
    assert next(rekeying.rekey(rekeying.Report())) == 2
    assert rekey()["changed"] == 3
    keys(2)
    assert [each.payload["passport"] for each in map(fresh, jobs)] == [*range(5)]


def test_it_names_what_it_cannot_read_and_leaves_it(keys):
    lost, [fingerprint] = verify.enqueue("lost"), encryption.fingerprints()
    keys(2)
    harmed, whole = verify.enqueue("harmed"), verify.enqueue("whole")
    tamper(Job.objects.filter(pk=harmed.pk), "payload_json")
    keys(3, 2)
    with pytest.raises(CommandError, match=f"1 row cannot be read without the key {fingerprint}"):
        call_command("zmsched", "rekey")
    keys(3, 2, 1)
    assert rekey()["damaged"] == [f"job {harmed.pk}"]
    keys(3)
    assert [each.payload["passport"] for each in map(fresh, [lost, whole])] == ["lost", "whole"]


@pytest.mark.once
def test_it_needs_a_key(keys):
    keys()
    with pytest.raises(CommandError, match="rekey needs a key"):
        call_command("zmsched", "rekey")


def test_it_leaves_a_running_job_alone_and_says_so(keys, running, tmp_path):
    on = {"JOB_DEFAULTS": {"encrypted": True}, "LEASE": 1}
    keys(1, **on)
    gated = tasks.gated.enqueue(str(tmp_path))
    keys(2, 1, **on)
    running(Worker([tasks.gated], lease=60)).start()
    until((tmp_path / "started").exists)
    with pytest.raises(CommandError, match="1 row stayed running or locked"):
        call_command("zmsched", "rekey")
    assert fresh(gated).payload_json == gated.payload_json
    (tmp_path / "go").touch()
    gated.wait(30)
    assert rekey()["changed"] == 1


@pytest.mark.only("postgresql", "mysql")
def test_it_does_not_undo_a_replace_that_commits_while_it_runs(keys, transactional_db, monkeypatch):
    keyed = guarded.verify.using(dedupe_key="k", delay=600, replace=True)
    row = keyed.enqueue("old")
    keys(2, 1)
    renewed = rekeying._renewed

    def replace_after_the_first_look(*arguments):
        monkeypatch.setattr(rekeying, "_renewed", renewed)
        found = renewed(*arguments)
        in_thread(transaction.atomic()(lambda: keyed.enqueue("new"))).result(30)
        return found

    monkeypatch.setattr(rekeying, "_renewed", replace_after_the_first_look)
    rekey()
    assert fresh(row).payload["passport"] == "new"
