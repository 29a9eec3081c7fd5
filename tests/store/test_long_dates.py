import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction

from django_zmsched import GiveUp, InvalidOption, LeaseLost, Retry, Worker, job
from django_zmsched.models import Job
from django_zmsched.testing import drain
from testproject.marketplace import contracts
from testproject.marketplace.models import Reminder
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support import attempts
from tests.support.waiting import until

BERLIN = ZoneInfo("Europe/Berlin")
DAY = timedelta(days=1)


def reminders():
    return list(Reminder.objects.values_list("seller", "due_at"))


@pytest.mark.parametrize(
    ("local", "utc"),
    [
        (datetime(2026, 2, 1, 0, 30, tzinfo=BERLIN), "2026-01-31T23:30Z"),
        (datetime(2026, 3, 29, 9, tzinfo=BERLIN), "2026-03-29T07:00Z"),
        (datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN), "2026-10-25T01:30Z"),
        (datetime(2027, 3, 14, 9, tzinfo=BERLIN), "2027-03-14T08:00Z"),
    ],
    ids=["month's end", "spring", "autumn", "14 months"],
)
def test_a_date_is_kept_to_the_microsecond(db, clock, local, utc):
    due = datetime.fromisoformat(utc)
    contracts.sign("first", local)
    clock.advance(due - clock.now() - timedelta(microseconds=1))
    assert drain() == 0
    clock.advance(timedelta(microseconds=1))
    assert (drain(), reminders()) == (1, [("first", due)])


def test_the_reminder_follows_its_contract(db, clock):
    start = clock.now()
    kept, dropped = (contracts.sign("first", start + 420 * DAY) for _ in range(2))
    contracts.postpone(kept, start + 450 * DAY)
    contracts.hand_over(kept, "second")
    contracts.cancel(dropped)
    with transaction.atomic():
        contracts.cancel(kept)
        transaction.set_rollback(True)
    clock.advance(449 * DAY)
    assert drain() == 0
    clock.advance(DAY)
    assert (drain(), reminders()) == (1, [("second", start + 450 * DAY)])


def test_move_and_cancel_say_when_there_is_nothing_to_change(db, clock):
    assert not record.move("k", due_at=clock.now()) and not record.cancel("k")
    sent = record.using(dedupe_key="k").enqueue("a")
    drain()
    assert not record.move("k", due_at=clock.now()) and not record.cancel("k")
    assert (sent.wait(0).state, sent.history[-1]["event"]) == ("done", "cancel-too-late")


def test_a_move_in_backoff_resets_the_attempts_and_takes_the_expiry_along(db, clock):
    @job
    def flaky():
        raise Retry(after=10)

    sent = flaky.using(dedupe_key="k", expires=60).enqueue()
    drain()
    assert flaky.move("k", due_at=clock.now() + DAY)
    clock.advance(10)
    assert (drain(), flaky.find("k").attempts) == (0, 0)
    clock.advance(DAY + timedelta(seconds=50))
    drain()
    assert sent.wait(0).reason == "expired"


def test_a_move_past_a_fixed_expiry_is_refused_and_changes_nothing(db, clock):
    sent = record.using(dedupe_key="k", expires=clock.now() + DAY).enqueue("a")
    with pytest.raises(InvalidOption, match="could never start"):
        record.move("k", due_at=clock.now() + 2 * DAY)
    assert record.find("k").due_at == sent.due_at


def test_replace_revives_and_only_new_arguments_change_the_idempotency_key(db):
    seen = []

    @job
    def remind(ctx, seller, terms=None):
        seen.append((seller, ctx.idempotency_key))
        if len(seen) < 3:
            raise GiveUp

    again = remind.using(dedupe_key="k", replace=True)
    first = again.enqueue(0)
    assert first.created and first.cancel()
    for arguments in ({"seller": 1, "terms": 2}, {"terms": 2, "seller": 1}, {"seller": 9}):
        revived = again.enqueue(**arguments)
        assert (revived, revived.created, revived.state) == (first, False, "pending")
        drain()
    assert again.enqueue(10).state == "done" and drain() == 0
    assert [seller for seller, _ in seen] == [1, 1, 9]
    assert seen[0][1] == seen[1][1] != seen[2][1]


def test_a_handler_that_changes_its_own_job_fails_and_says_why(db):
    @job(atomic=True, attempts=2, backoff=lambda attempt: 0)
    def remind(ctx):
        note("sent")
        remind.cancel(ctx.dedupe_key)

    sent = remind.using(dedupe_key="k").enqueue()
    assert (drain(), sent.wait(0).state, Effect.objects.count()) == (2, "dead", 0)
    assert "replaced its own job" in sent.error


def soon():
    return datetime.now(UTC) + timedelta(seconds=0.3)


CHANGES = {
    "cancel": (lambda job: job.cancel("k"), []),
    "move": (lambda job: job.move("k", due_at=soon()), ["old"]),
    "replace": (
        lambda job: job.using(dedupe_key="k", due_at=soon(), replace=True).enqueue("new"),
        ["new"],
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_aborts_the_signal_and_fences_the_effect(running, settings, change):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.1}
    started, ends = threading.Event(), []

    @job
    def remind(ctx, key):
        if not started.is_set():
            started.set()
            ctx.signal.wait(30)
        try:
            with transaction.atomic():
                note(key)
                ctx.mark_done()
        except LeaseLost:
            ends.append(ctx.signal.reason)
            raise

    sent, errors = remind.using(dedupe_key="k").enqueue("old"), []
    running(Worker([remind], on_error=lambda *args: errors.append(args))).start()
    started.wait(30)
    act, expected = CHANGES[change]
    assert act(remind)
    sent.wait(30)
    until(lambda: ends)
    assert ([each.key for each in Effect.objects.all()], ends, errors) == (
        expected,
        ["cancelled"],
        [],
    )


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_job_claimed_ahead(running, change, monkeypatch):
    remind = job(name="remind", atomic=True)(lambda ctx, key: note(key, ctx.due_at))
    blocker_may_end = threading.Event()
    blocker = job(name="blocker", priority=1)(lambda: blocker_may_end.wait(30))
    attempts.claim_ahead(monkeypatch, 10)
    monkeypatch.setattr("django_zmsched.runtime.worker.backlog.OVERDUE", 60)
    monkeypatch.setattr("django_zmsched.runtime.worker.backlog.START_WITHIN", 60)
    blocker.enqueue()
    sent = remind.using(dedupe_key="k").enqueue("old")
    worker = running(Worker([remind, blocker], concurrency=1))
    worker.start()
    until(lambda: Job.objects.filter(state="running").count() == 2)
    act, expected = CHANGES[change]
    assert act(remind)
    blocker_may_end.set()
    sent.wait(30)
    worker.run_once()  # It returns when the worker holds no job.
    effects = list(Effect.objects.values_list("key", "detail"))
    assert effects == [(key, str(sent.due_at)) for key in expected]
