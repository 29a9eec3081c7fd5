"""Values that have been tampered with, and keys that a replica lacks."""

import asyncio
from datetime import timedelta
from io import StringIO

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import transaction

from django_zmsched import Fixed, InvalidPayload, Worker, batch, encryption, enqueue_many, job
from django_zmsched.models import InboxItem, Job, Step
from django_zmsched.store import db
from django_zmsched.store.jobs import gauges, missing_keys
from django_zmsched.testing import drain, enqueued
from tests.app import guarded
from tests.app.guarded import Card, charge, onboard, scores, verify
from tests.app.tasks import gated, record
from tests.support import parts
from tests.support.keys import everything_stored, key, rekey
from tests.support.scenes import fresh
from tests.support.waiting import until

from .test_jobs import notes

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("keys")]


def flipped(text, place):
    return text[:place] + ("1" if text[place] == "0" else "0") + text[place + 1 :]


HARMS = {
    "its first letter": lambda text: flipped(text, 0),
    "its fingerprint": lambda text: flipped(text, 10),
    "its middle": lambda text: flipped(text, 60),
    "cut short": lambda text: text[:-8],
    "cut to its prefix": lambda text: text[:12],
    "not ASCII": lambda text: f"{text[:50]}é{text[51:]}",
}


def tamper(rows, column, harm=HARMS["its middle"]):
    [stored] = rows.values_list(column, flat=True)
    rows.update(**{column: harm(stored)})


def explanation(row):
    call_command("zmsched", "explain", str(row.pk), stdout=(said := StringIO()))
    return said.getvalue()


def ill_health():
    try:
        call_command("zmsched", "health", stdout=StringIO())
    except CommandError as error:
        return str(error)
    return ""


def test_every_change_of_one_character_is_noticed_or_changes_nothing():
    stored = encryption.encrypt(plain := '{"passport":"X123"}')
    harmless = []
    for place in range(len(stored)):
        try:
            assert encryption.decrypt_json(flipped(stored, place)) == plain
            harmless.append(place)
        except encryption.Tampered:
            pass
    assert set(harmless) <= {len(stored.rstrip("=")) - 1}  # Base64 has spare bits at its end.


class TestTampering:
    @pytest.mark.parametrize("harm", HARMS)
    @pytest.mark.parametrize("column", ["payload_json", "metadata_json"])
    def test_ends_that_job_alone(self, column, harm):
        jobs = [verify.using(metadata={"a": 1}).enqueue(n) for n in range(3)]
        tamper(Job.objects.filter(pk=jobs[1].pk), column, HARMS[harm])
        drain()
        ends = [(each.state, each.reason) for each in map(fresh, jobs)]
        assert ends == [("done", ""), ("dead", "damaged"), ("done", "")]
        assert len(notes("verified")) == 2 and len(enqueued(guarded.alarm)) == 1
        assert "has been changed in the database" in explanation(jobs[1])

    def test_ends_an_item_and_not_its_call(self):
        items = [scores.enqueue(Card(1, str(n))) for n in range(3)]
        tamper(Job.objects.filter(pk=items[0].pk), "payload_json")
        drain()
        assert [each.reason for each in map(fresh, items)] == ["damaged", "", ""]
        assert notes("call") == ["2"]

    @pytest.mark.parametrize("harm", ["its first letter", "its middle"])
    @pytest.mark.parametrize(
        ("model", "name", "column"),
        [
            (Step, "scan", "result_json"),
            *((InboxItem, e, "value_json") for e in ("file", "answer")),
        ],
    )
    def test_ends_a_workflow_that_reads_it(self, model, name, column, harm, admin_client):
        harmed, other = onboard.enqueue("a"), onboard.enqueue("b")
        drain()
        harmed.send("answer", 1), other.send("answer", 2)
        tamper(model.objects.filter(job_id=harmed.pk, name=name), column, HARMS[harm])
        drain()
        assert (fresh(harmed).reason, fresh(other).state) == ("damaged", "done")
        assert len(notes("scanned")) == 2
        assert admin_client.get(f"/admin/django_zmsched/job/{harmed.pk}/change/").status_code == 200

    def test_a_handler_cannot_swallow_it(self):
        @job(name="careless", encrypted=True)
        def careless(ctx):
            try:
                return ctx.receive("answer")
            except Exception:
                return "a default"

        (row := careless.enqueue()).send("answer", 1)
        tamper(InboxItem.objects.all(), "value_json")
        parts.worker([careless]).run_inline()
        assert fresh(row).reason == "damaged"

    def test_a_result_raises_and_is_never_none(self):
        done = verify.enqueue("a")
        drain()
        tamper(Job.objects.all(), "result_json")
        with pytest.raises(InvalidPayload, match="has been changed"):
            _ = fresh(done).result

    def test_replace_mends_it(self):
        keyed = verify.using(dedupe_key="k", replace=True)
        row = keyed.enqueue("a")
        tamper(Job.objects.all(), "payload_json")
        keyed.enqueue("a")
        drain()
        assert fresh(row).result == "a"


class TestAMissingKey:
    @pytest.mark.parametrize("others", [(), (2,)])
    def test_leaves_the_job_waiting_with_nothing_spent(self, keys, others, admin_client):
        waiting, plain = verify.enqueue("a"), record.enqueue("b")
        keys(*others)
        drain(), drain()
        left = fresh(waiting)
        assert (left.state, left.attempts, left.crashes, left.error) == ("pending", 0, 0, "")
        assert fresh(plain).state == "done"
        page = admin_client.get(f"/admin/django_zmsched/job/{left.pk}/change/").text
        assert "which ENCRYPTION_KEYS lacks" in page and "9900" not in page
        keys(2, 1)
        drain()
        assert (fresh(waiting).result, fresh(waiting).attempts) == ("a", 1)

    def test_says_which_key_and_holds_up_no_job_under_another(self, keys, monkeypatch):
        monkeypatch.setattr(db, "BATCH", 9)
        [fingerprint] = encryption.fingerprints()
        enqueue_many(verify.prepare(n) for n in range(20))
        keys(2)
        new = verify.enqueue("new")
        drain()
        assert fresh(new).state == "done" and len(notes("verified")) == 1
        said = explanation(Job.objects.filter(state="pending").first())
        assert f"Waiting for a replica that has the encryption key {fingerprint}." in said
        keys(1)
        drain()
        assert len(notes("verified")) == 21

    def test_keeps_the_jobs_place_and_an_ordered_limits_order(self, keys, clock):
        first = charge.enqueue(Card(7, "0"))
        clock.advance(1)
        keys(2)
        charge.enqueue(Card(7, "1")), charge.enqueue(Card(8, "2"))
        drain()
        assert notes("charged") == ["2"]
        keys(2, 1)
        drain()
        assert notes("charged") == [*"201"] and fresh(first).next_attempt_at == first.due_at

    def test_the_job_still_counts_as_due(self, keys, clock):
        waiting = verify.enqueue("a")
        clock.advance(3600)
        keys(2)
        drain()
        found = gauges.read()
        assert (found.oldest_due_seconds, found.queue_due_jobs["default"]) == (3600, 1)
        for state, is_listed in {"due": True, "later": False}.items():
            call_command("zmsched", "jobs", f"--state={state}", stdout=(said := StringIO()))
            assert (str(waiting.pk) in said.getvalue()) == is_listed

    def test_a_move_meanwhile_does_not_make_a_retry_wait_for_an_event(self, keys, clock):
        async def flaky():
            tries.append(1)
            await asyncio.sleep(0)
            raise ValueError

        @job(name="both", encrypted=True, backoff=Fixed(10))
        async def both(ctx):
            await asyncio.gather(ctx.astep("ask", flaky), ctx.areceive("reply"))

        tries, _ = [], both.using(dedupe_key="k").enqueue()
        drain(), clock.advance(20), keys(2), drain()
        both.move("k", due_at=clock.now() + timedelta(seconds=60))
        keys(1), clock.advance(60), drain()
        assert len(tries) == 2

    def test_a_busy_replica_wakes_only_about_as_many_as_it_can_start(self, keys, running, tmp_path):
        keys(1, JOB_DEFAULTS={"encrypted": True})
        enqueue_many(gated.prepare(str(tmp_path)) for _ in range(150))
        keys(2), drain(), keys(1, POLL_INTERVAL=60)
        running(Worker([gated], concurrency=1)).start()
        until((tmp_path / "started").exists)
        assert missing_keys.waiting().count() == 50
        (tmp_path / "go").touch()
        until(lambda: Job.objects.filter(state="done").count() == 150)

    def test_an_encrypted_on_failure_does_not_keep_a_plain_job_from_dying(self, keys):
        alarm = job(name="secret alarm", encrypted=True)(lambda job_id: None)
        row = job(name="plain", attempts=1, on_failure=alarm)(lambda: 1 / 0).enqueue()
        keys(), drain()
        assert fresh(row).state == "dead" and len(enqueued(alarm)) == 1

    def test_of_an_event_stops_a_workflow_between_its_steps(self, keys):
        waiting = onboard.enqueue("a")
        drain()
        keys(2, 1)
        waiting.send("answer", "yes")
        keys(1)
        drain()
        assert (fresh(waiting).state, fresh(waiting).attempts) == ("pending", 0)
        keys(1, 2)
        drain()
        assert fresh(waiting).result[2] == "yes" and len(notes("scanned")) == 1

    def test_does_not_keep_others_from_ending_jobs_or_closing_batches(self, keys, clock):
        workflow = onboard.enqueue("SECRET")
        drain()
        expiring = verify.using(expires=5, metadata={"tenant": "SECRET"}).enqueue("a")
        batch([record.prepare("member")], then=verify.prepare("SECRET then"))
        keys(2)
        drain()
        clock.advance(timedelta(seconds=6))
        workflow.cancel()
        drain()
        assert fresh(expiring).reason == "expired" and "SECRET" not in everything_stored()
        keys(2, 1)
        drain()
        assert enqueued(guarded.alarm)[0].result == {"tenant": "SECRET"}
        assert notes("forgot") == ["SECRET"] and enqueued(verify)[-1].result == "SECRET then"

    def test_refuses_a_replace_and_an_event_that_would_be_plain(self, keys):
        keyed = onboard.using(dedupe_key="k", replace=True)
        waiting = keyed.enqueue("a")
        keys(2)
        with pytest.raises(InvalidPayload, match="until it is cancelled"), transaction.atomic():
            keyed.enqueue("a")
        keys(MODULES=["tasks"])
        with pytest.raises(ImproperlyConfigured, match="needs a key"):
            waiting.send("answer", "SECRET")
        keys(2), waiting.cancel()
        assert keyed.enqueue("b").payload == {"passport": "b"}

    def test_does_not_let_a_job_with_rerun_false_run_again(self, keys):
        once = job(name="once", encrypted=True, rerun=False)(lambda: None)
        Job.objects.filter(pk=once.enqueue().pk).update(crashes=101)
        keys(2)
        parts.worker([once]).run_inline()
        assert Job.objects.get().reason == "crashed"

    def test_is_over_once_rekey_has_rewritten_the_job(self, keys):
        waiting = verify.enqueue("a")
        keys(2)
        drain()
        keys(2, 1), rekey(), keys(2)
        drain()
        assert fresh(waiting).result == "a"

    @pytest.mark.parametrize(("others", "says"), [((), "no ENCRYPTION_KEYS"), ((2,), "lacks the")])
    def test_shows_in_the_health_of_each_replica_in_turn(self, keys, running, others, says):
        verify.enqueue("a")
        keys(*others, LEASE=1, POLL_INTERVAL=0.05)
        for _ in range(2):
            (worker := running(Worker([verify, guarded.alarm]))).start()
            until(lambda: says in ill_health())
            worker.shutdown()

    @pytest.mark.slow
    def test_a_replica_with_the_key_takes_over_from_one_without(self, fleet, keys):
        def start(number):
            own = {"MODULES": ["tasks", "guarded"], "ENCRYPTION_KEYS": [key(number)]}
            return fleet.start(zmsched=own)

        jobs = [verify.enqueue(n) for n in range(50)]
        start(2).says("which ENCRYPTION_KEYS lacks")
        start(1)
        assert [(each.wait(30).result, each.attempts) for each in jobs] == [
            (n, 1) for n in range(50)
        ]
