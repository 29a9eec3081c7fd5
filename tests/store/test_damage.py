"""Any one row may be unreadable or unwritable. The harm ends at that row."""

from contextlib import ExitStack
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection

from django_zmsched import (
    DatabaseLeaseStore,
    Fixed,
    InvalidPayload,
    Limit,
    Scheduler,
    Worker,
    batch,
    cron,
    job,
)
from django_zmsched.models import Job, LimitKey, Run, Schedule
from django_zmsched.store import faults, pruning
from django_zmsched.store.jobs import claims
from django_zmsched.testing import drain, enqueued
from tests.app import tasks
from tests.app.tasks import fail, record
from tests.support import scenes
from tests.support.rows import corrupt, refusing
from tests.support.scenes import fresh

pytestmark = pytest.mark.django_db(transaction=True)
HISTORIES = ["[{", "{}", "[1]", "null", '[{"event": "failed"}]']
VICTIM = "NEW.priority = 1"


@pytest.fixture(params=["threads", "drain"])
def work(request, running):
    def run(*others):
        if request.param == "drain":
            return drain()
        return running(Worker([tasks, *others])).run_once()

    return run


def end_of(sent):
    return Job.objects.values_list("state", "reason").get(pk=sent.pk)


def test_a_damaged_history_keeps_no_job_from_failing_returning_or_being_explained(work, capsys):
    orphans = [record.enqueue("orphan") for _ in HISTORIES]
    claims.claim("dead", "default", ["record"], 10)
    failing = [fail.using(attempts=1).enqueue() for _ in HISTORIES]
    for sent, history in zip([*orphans, *failing], HISTORIES * 2, strict=True):
        scenes.changed(sent, history_json=history)
        call_command("zmsched", "explain", str(sent.pk))
    later = fail.using(attempts=1).enqueue()
    work(), work()

    assert {end_of(each) for each in orphans} == {("done", "")}
    assert {end_of(each) for each in [*failing, later]} == {("dead", "attempts-exhausted")}
    assert [each["event"] for each in fresh(failing[0]).history] == ["history-lost", "failed"]
    assert capsys.readouterr().out.count("history up to here was damaged") == 10


def test_options_that_make_no_sense_end_the_job(work):
    options = ["[{", "[1]", '{"attempts": "many"}', '{"timeout": "soon"}']
    victims = [scenes.changed(record.enqueue("a"), options_json=each) for each in options]
    sound = record.enqueue("sound")
    assert work() == 1 and end_of(sound) == ("done", "")
    assert {end_of(each) for each in victims} == {("dead", "damaged")}
    assert "attempts must be a whole number" in fresh(victims[2]).error


@pytest.mark.only("postgresql", "sqlite")
def test_a_row_that_the_driver_cannot_read_ends_and_the_rest_of_its_claim_runs(work):
    before, victim, after = (record.enqueue(key) for key in "abc")
    if connection.vendor == "postgresql":
        corrupt(victim, "due_at", "'infinity'")
    else:
        corrupt(victim, "metadata_json", "CAST(x'ff' AS TEXT)")
    assert work() == 2
    assert [end_of(each) for each in (before, victim, after)] == [
        ("done", ""),
        ("dead", "damaged"),
        ("done", ""),
    ]


@pytest.mark.only("postgresql")
def test_a_date_that_cannot_be_read_hides_no_other_housekeeping(work, clock):
    corrupt(record.using(delay=60).enqueue("parked"), "next_attempt_at", "'infinity'")
    expired = record.using(expires=1, queue="paused").enqueue("a")
    call_command("zmsched", "pause", "--queue", "paused")
    clock.advance(2), work()
    assert end_of(expired) == ("cancelled", "expired")


@pytest.mark.parametrize(
    ("refused", "step"),
    [
        ("NEW.stage = 'held' AND OLD.stage = 'later'", "made ready"),
        ("NEW.stage = 'ready' AND OLD.stage = 'held'", "admitted"),
        ("NEW.state = 'running'", "claimed"),
        ("NEW.state = 'done'", "stored as done"),
    ],
)
def test_a_row_that_refuses_one_step_ends_and_says_which(work, clock, refused, step):
    limited = job(name="limited", limit=Limit("l", running=2))(lambda: "result")
    victim, *sound = (limited.using(delay=1, priority=each).enqueue() for each in (1, 0, 0))
    with refusing(f"{VICTIM} AND {refused}"):
        clock.advance(2), work(limited)
    assert [end_of(each) for each in (victim, *sound)] == [("dead", "damaged"), *[("done", "")] * 2]
    assert f"could not be {step}" in fresh(victim).error and "refused by a trigger" in victim.error
    assert victim.replay() and work(limited) and end_of(victim) == ("done", "")


def test_a_failure_that_cannot_be_stored_still_enqueues_on_failure(work, monkeypatch, settings):
    alert = job(name="alert")(lambda job_id: None)
    risky = job(name="risky", priority=1, backoff=Fixed(60), on_failure=alert)(lambda: 1 / 0)
    monkeypatch.setattr(tasks, "risky", risky, raising=False)
    settings.ZMSCHED = {}
    victim = risky.using(metadata={"tenant": "acme"}, correlation_id="r-1").enqueue()
    with refusing(f"{VICTIM} AND NEW.state = 'pending'"):
        work()
    assert end_of(victim) == ("dead", "damaged")
    assert [(each.state, each.payload) for each in enqueued(alert)] == [
        ("done", {"job_id": victim.id})
    ]
    assert (enqueued(alert)[0].metadata, enqueued(alert)[0].correlation_id) == (
        {"tenant": "acme"},
        "r-1",
    )


@pytest.mark.parametrize("state", ["pending", "running"])
def test_a_row_that_refuses_every_write_holds_up_no_other(work, caplog, state):
    victim = record.using(priority=1).enqueue("victim")
    if state == "running":
        claims.claim("dead", "default", ["record"], 1)
    sound = [record.enqueue("sound") for _ in range(3)]
    with refusing(VICTIM):
        work()
    assert (end_of(victim), {end_of(each) for each in sound}) == ((state, ""), {("done", "")})
    assert caplog.text.count(f"Job {victim.id} is stuck") == 1


@pytest.mark.parametrize(
    "refused",
    [
        "OLD.stage = 'later'",
        "OLD.stage = 'held'",
        "OLD.stage = 'ready'",
        "NEW.finished_at IS NOT NULL",
    ],
    ids=["promotion", "admission", "claim", "result"],
)
def test_a_refusal_that_ends_at_the_worst_moment_is_blamed_on_no_row(clock, monkeypatch, refused):
    limited = job(name="limited", limit=Limit("l", rate="5/d"))(lambda: "result")
    sent = [limited.using(delay=1).enqueue() for _ in range(3)]
    is_bad_row = faults.is_bad_row
    with ExitStack() as refusal:
        refusal.enter_context(refusing(refused))
        monkeypatch.setattr(
            faults, "is_bad_row", lambda error: refusal.close() or is_bad_row(error)
        )
        clock.advance(2), drain()
    assert {(fresh(each).state, each.result) for each in sent} == {("done", "result")}


def test_a_workflow_whose_row_refused_its_waking_is_woken_later(clock):
    sent = job(name="waits")(lambda ctx: ctx.receive("answer")).enqueue()
    drain(), sent.send("answer", "yes")
    with refusing("1 = 1"):
        drain()
    clock.advance(2), drain()
    assert (fresh(sent).state, sent.result) == ("done", "yes")


def test_a_result_that_the_database_refuses_is_left_out(work, caplog):
    sent = record.using(priority=1).enqueue("a")
    with refusing(f"{VICTIM} AND NEW.result_json = '\"a\"'"):
        work()
    assert end_of(sent) == ("done", "")
    with pytest.raises(InvalidPayload, match="could not be stored: the database raised"):
        _ = fresh(sent).result
    assert "is done, with no result kept" in caplog.text


def test_a_damaged_limit_key_starts_a_full_window_and_stops_no_other_key(work, clock):
    call = job(name="call", limit=Limit("api", key="{tenant}", rate="1/m"))(lambda tenant: None)
    call.enqueue(1), work(call)
    LimitKey.objects.update(starts=["soon"], admitted=7)
    victim, other = call.enqueue(1), call.enqueue(2)
    work(call)
    assert (end_of(victim)[0], end_of(other)[0]) == ("pending", "done")
    clock.advance(61), work(call)
    assert end_of(victim)[0] == "done"


def test_a_callback_that_cannot_be_inserted_fails_its_batch_alone(work):
    victim, sound = (batch([], then=record.using(priority=p).prepare("a")) for p in (1, 0))
    with refusing(VICTIM, event="INSERT"):
        work()
    assert (fresh(victim).state, fresh(sound).state) == ("failed", "done")


def test_a_row_that_cannot_be_deleted_keeps_no_other(clock):
    victim, _ = (record.using(priority=each).enqueue("a") for each in (1, 0))
    drain(), clock.advance(timedelta(days=8))
    with refusing("OLD.priority = 1", event="DELETE"):
        list(pruning.prune())
    assert enqueued() == [victim]


def test_a_schedule_whose_job_cannot_be_inserted_stops_no_other(running, clock):
    refused = job(name="refused", priority=1)(lambda: None)
    coded = cron("* * * * *", runs="once-per-cluster", name="coded")(refused)
    refused.schedule("stored", cron="* * * * *")
    record.schedule("sound", cron="* * * * *", payload={"key": "a"})
    scheduler = running(Scheduler([coded, record], leases=DatabaseLeaseStore()))
    scheduler.tick()
    with refusing(VICTIM, event="INSERT"):
        clock.advance(60), scheduler.tick()
    assert [each.name for each in enqueued()] == ["record"]
    assert "refused by a trigger" in Schedule.objects.get(name="refused:stored").error

    for _ in range(2):  # The code's own is written anew, and its instant is not lost.
        clock.advance(2), scheduler.tick()
    assert Run.objects.get(name="coded").outcome == "enqueued"
