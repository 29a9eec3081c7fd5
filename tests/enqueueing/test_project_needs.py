"""Expected errors, progress, signals, routes and EAGER."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from django.db import transaction

from django_zmsched import (
    Failed,
    InvalidPayload,
    Worker,
    batch,
    enqueue,
    enqueue_many,
    job,
    signals,
)
from django_zmsched.models import Job
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.testing import drain, enqueued
from tests.app import tasks
from tests.app.models import Effect
from tests.support.waiting import until

pytestmark = pytest.mark.django_db


class SoldOut(Exception):
    pass


@pytest.fixture
def heard():
    calls = []

    def hear(signal, sender, **said):
        calls.append(said)

    def listen(signal):
        signal.connect(hear)
        return calls

    yield listen
    signals.job_finished.disconnect(hear)
    signals.task_failed.disconnect(hear)


def raising(error, **options):
    def handler():
        tasks.note("before")
        raise error

    return job(handler, name="raising", **options)


@pytest.mark.parametrize("grouped", [False, True])
def test_an_expected_error_rejects_the_job_quietly(grouped, heard, caplog):
    failures, error = heard(signals.task_failed), SoldOut("Nur noch 2 übrig.\nWähle weniger.")
    error = ExceptionGroup("cart", [error]) if grouped else error
    follower = job(name="follower")(lambda job_id: None)
    sent = raising(error, throws=SoldOut, atomic=True, on_failure=follower).enqueue()
    caplog.clear()
    assert drain() == 1
    sent.refresh_from_db()
    assert (sent.state, sent.reason, sent.error_type) == ("cancelled", "rejected", "SoldOut")
    assert sent.error_message == "Nur noch 2 übrig.\nWähle weniger."
    assert not (sent.error or failures or Effect.objects.exists() or caplog.text)
    assert "expects: SoldOut: Nur noch 2" in timeline.explain(sent, Cluster.read())
    assert ".." not in timeline.explain(sent, Cluster.read())
    assert "Nur" not in timeline.explain(sent, Cluster.read(), with_message=False)


def test_an_expected_error_hides_no_other():
    mixed = raising(ExceptionGroup("cart", [SoldOut(), KeyError()]), throws=SoldOut).enqueue()
    drain()
    assert (mixed._reload().state, mixed.error_type) == ("pending", "KeyError")
    Job.objects.all().delete()
    unfit = job(name="wide", throws=Exception, attempts=1)(lambda: None).enqueue()
    Job.objects.update(payload_json='{"gone":1}')
    drain()
    assert unfit._reload().reason == "invalid-payload"


def test_a_parent_hears_of_its_childs_rejection():
    child = raising(SoldOut("none left"), throws=SoldOut)

    @job(name="parent")
    def parent(ctx):
        try:
            ctx.call("reserve", child.prepare())
        except Failed as failed:
            return failed.error_message

    sent = parent.enqueue()
    drain()
    assert sent._reload().result == "none left"


def test_the_message_of_a_row_of_release_1_comes_from_its_traceback():
    old = Job(error_type="SoldOut", error="Traceback:\n  raise SoldOut\nshop.SoldOut: a\nb\n")
    assert (old.error_message, Job().error_message) == ("a\nb", "")


def test_a_handler_sees_its_payload_and_its_last_attempt():
    seen = []

    @job(name="sees", attempts=5, backoff=lambda attempt: 0)
    def sees(ctx, n):
        seen.append((ctx.payload, ctx.last_attempt))
        raise ValueError

    sees.using(attempts=2).enqueue(7)
    drain()
    assert seen == [({"n": 7}, False), ({"n": 7}, True)]


def test_a_prepared_job_knows_its_id_and_can_still_be_used_again():
    prepared, then = tasks.record.prepare("a"), tasks.record.prepare("then")
    id, then_id = prepared.id, then.id
    assert enqueue_many([prepared] * 3) == 3 and enqueued()[0].id == prepared.id == id
    batch([], then=then)
    drain()
    assert Job.objects.get(pk=then_id).payload == {"key": "then"}


@pytest.mark.parametrize("ending", ["returns", "atomic", "raises"])
def test_the_detail_of_progress_is_kept(ending):
    @job(name="imports", atomic=ending == "atomic")
    def imports(ctx):
        ctx.progress({"stage": "reading"})
        ctx.progress(1, 4, detail={"stage": "writing 🙂"})
        ctx.progress(2, 4)
        with pytest.raises(InvalidPayload, match="64 KiB"):
            ctx.progress(3, 4, detail={"log": "x" * 70_000})
        if ending == "raises":
            raise ValueError

    sent = imports.enqueue()
    drain()
    assert (sent._reload().progress, sent.progress_detail) == ((2, 4), {"stage": "writing 🙂"})


@pytest.mark.django_db(transaction=True)
def test_the_detail_of_a_running_job_can_be_read(running, settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.05}

    @job(name="live")
    def live(ctx):
        ctx.progress(1, 2, detail={"file": "a.pdf"})
        ctx.signal.wait(60)

    sent = live.enqueue()
    running(Worker([live])).start()
    until(lambda: sent._reload().progress_detail == {"file": "a.pdf"})
    assert (sent.state, sent.progress) == ("running", (1, 2))


def test_job_finished_tells_of_each_end_once(heard, clock):
    ends, failures = heard(signals.job_finished), []
    sent = [
        job(name="plain")(lambda: None).enqueue(),
        job(name="marked", atomic=True)(lambda: None).enqueue(),
        raising(KeyError(), attempts=2, backoff=lambda attempt: 0).enqueue(),
        job(name="late", expires=5)(lambda: None).enqueue(),
    ]
    clock.advance(6)
    drain(on_error=lambda *said: failures.append(said))
    assert sorted((e["job_id"], e["name"], e["state"], e["reason"]) for e in ends) == [
        (sent[0].id, "plain", "done", ""),
        (sent[1].id, "marked", "done", ""),
        (sent[2].id, "raising", "dead", "attempts-exhausted"),
        (sent[3].id, "late", "cancelled", "expired"),
    ]


@pytest.mark.django_db(transaction=True)
def test_job_finished_waits_for_the_commit_and_survives_its_receivers(heard):
    def raises(**said):
        raise SystemExit

    ends, sent = heard(signals.job_finished), tasks.record.enqueue("a")
    with transaction.atomic():
        sent.cancel()
        transaction.set_rollback(True)
    assert not ends
    signals.job_finished.connect(raises)
    try:
        assert Worker().run_once() == 1
    finally:
        signals.job_finished.disconnect(raises)
    assert [each["state"] for each in ends] == [sent._reload().state] == ["done"]


def test_task_failed_names_the_job(heard):
    failures, sent = heard(signals.task_failed), raising(KeyError()).enqueue()
    drain()
    assert [each["job_id"] for each in failures] == [sent.id]


def test_routes_beat_the_declaration_and_lose_to_the_caller(settings):
    settings.ZMSCHED = {"ROUTES": {"shop.ocr.*": "ocr", "shop.*": " shop "}}
    scan = job(name="shop.ocr.scan", queue="slow")(lambda: None)
    sent = scan.enqueue(), scan.using(queue="now").enqueue(), enqueue("shop.elsewhere")
    assert [each.queue for each in sent] == ["ocr", "now", "shop"]
    assert scan.schedule("s", every=60).queue == "ocr"
    assert "zmsched.W012" in [each.id for each in run_checks(tags=["zmsched"])]


def test_none_means_the_default(settings, clock):
    settings.ZMSCHED = {"JOB_DEFAULTS": {"queue": "usual", "priority": None}}
    declared = job(name="unset", queue=None, priority=None, expires=60)(lambda: None)
    sent, own = declared.enqueue(), declared.using(expires=5).enqueue()
    assert (sent.queue, sent.priority) == ("usual", 0)
    assert [(each.expires_at - clock.now()).seconds for each in (sent, own)] == [60, 5]


class TestEager:
    @pytest.fixture(autouse=True)
    def _on(self, settings):
        settings.ZMSCHED = {"EAGER": True}

    def test_what_is_due_runs_at_once(self):
        assert tasks.record.enqueue("a").state == "done"
        assert async_to_sync(tasks.record.aenqueue)("b").state == "done"
        assert tasks.record.using(delay=timedelta(days=1)).enqueue("c").state == "pending"
        assert batch([tasks.record.prepare("d")], then=tasks.record.prepare("e")).state == "done"
        assert sorted(Effect.objects.values_list("key", flat=True)) == [*"abde"]
        assert raising(KeyError(), attempts=1).enqueue().state == "dead"

    def test_a_handler_gets_the_result_of_the_job_that_it_enqueues(self):
        inner = job(name="inner")(lambda: 7)
        assert job(name="outer")(lambda: inner.enqueue().result).enqueue().result == 7

    def test_a_long_chain_does_not_overflow(self):
        @job(name="countdown")
        def countdown(n):
            if n:
                countdown.enqueue(n - 1)

        countdown.enqueue(40)
        assert Job.objects.filter(state="done").count() == 41

    def test_an_event_lets_a_workflow_go_on(self):
        sent = job(name="waits")(lambda ctx: ctx.receive("answer")).enqueue()
        assert sent.send("answer", 3) and sent._reload().result == 3

    def test_a_deployment_is_warned(self):
        for deploy in (True, False):
            found = run_checks(tags=["zmsched"], include_deployment_checks=deploy)
            assert ("zmsched.W011" in [each.id for each in found]) == deploy
