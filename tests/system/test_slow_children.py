"""However long a child takes to start, its job keeps its place, and its turn under a rate."""

from datetime import timedelta
from itertools import pairwise

import pytest
from django.core.management import call_command
from django.db import transaction
from django.utils.timezone import now

from django_zmsched import enqueue
from django_zmsched.models import AdmissionRequest, Job, LimitKey
from tests.app.models import Effect
from tests.support.waiting import until
from tests.system.test_crashes import events
from tests.system.test_replicas import marks

#: A child that has run a job is never kept.
REPLACED = """
import django; django.setup()
from django_zmsched.execution.runners.isolated import runner
see_through = runner._InChild.see_through
runner._InChild.see_through = lambda self: (see_through(self), self._pool.end_idle(0))
"""


@pytest.fixture
def start(fleet, tmp_path):
    def replica(*flags, seconds=0, lease=6, **options):
        env = {"SLOW_FOLDER": str(tmp_path), "SLOW_SECONDS": str(seconds)}
        zmsched = {"MODULES": ["slow_start"], "LEASE": lease}
        return fleet.start("--no-schedules", *flags, zmsched=zmsched, env=env, **options)

    return replica


def starts():
    """Each handler's word and the time at which it began, in order."""
    found = [each.detail.split(" ") for each in Effect.objects.filter(key="start")]
    return sorted(((word, float(at)) for word, at in found), key=lambda each: each[1])


def words():
    return [word for word, _ in starts()]


def look_at(key):
    """Have a replica check the key, as any enqueue under it does."""
    request = AdmissionRequest.objects.create(limit_key=key, limit_name=key, at=now())
    until(lambda: not AdmissionRequest.objects.filter(pk=request.pk).exists())


def test_a_job_under_a_long_rate_runs_and_is_charged_once(start):
    first = enqueue("hourly", {"word": "first"})
    start(seconds=1.5)
    assert first.wait(20).state == "done" and events(first) == []
    assert starts()[0][1] - first.started_at.timestamp() < 1
    second = enqueue("hourly", {"word": "second"})
    until(lambda: second._reload().stage == "held"), look_at("hourly")
    key = LimitKey.objects.get()
    assert second._reload().stage == "held" and len(key.starts + key.admitted) == 1


@pytest.mark.parametrize("prelude", ["", REPLACED], ids=["kept", "replaced"])
@pytest.mark.slow
def test_a_rate_counts_from_the_handlers_start(start, prelude):
    sent = [enqueue("spaced", {"word": str(n)}, priority=-n) for n in range(3)]
    start("--concurrency=3", seconds=3.5, prelude=prelude)
    assert [each.wait(30).state for each in sent] == ["done"] * 3
    assert words() == ["0", "1", "2"]
    assert all(later - earlier >= 2 for (_, earlier), (_, later) in pairwise(starts()))


@pytest.mark.once
@pytest.mark.parametrize("prelude", ["", REPLACED], ids=["kept", "replaced"])
@pytest.mark.slow
def test_priorities_hold(start, prelude):
    sent = [enqueue("free", {"word": str(n)}, priority=n) for n in (2, 9, 0, 5)]
    start("--concurrency=1", seconds=1.2, prelude=prelude)
    assert [each.wait(30).state for each in sent] == ["done"] * 4
    assert words() == ["9", "5", "2", "0"]


@pytest.mark.once
@pytest.mark.slow
def test_an_order_holds_though_every_failure_costs_a_child(start):
    sent = [enqueue("ordered", {"word": str(n), "fails": n < 2}) for n in range(3)]
    start(seconds=1.2)
    assert [each.wait(30).state for each in sent] == ["dead", "dead", "done"]
    assert words() == ["0", "1", "2"]


@pytest.mark.parametrize("change", ["cancel", "move", "take", "expire"])
def test_a_job_that_is_no_longer_ours_when_its_child_is_ready_does_not_begin(
    start, tmp_path, change
):
    (hold := tmp_path / "hold").touch()
    sent = enqueue("free", {"word": "gone"}, **{"expires": 6} if change == "expire" else {})
    deaf = "from django_zmsched.store.jobs import claims; claims.revoked = lambda keys: {}"
    start("--concurrency=1", lease=60, prelude=f"import django; django.setup(); {deaf}")
    until(lambda: marks(tmp_path, "loading"))
    {
        "cancel": sent.cancel,
        "move": lambda: call_command("zmsched", "move", str(sent.id), "--due-at=2999-01-01T00:00Z"),
        "take": lambda: Job.objects.update(claim_id=1),
        "expire": lambda: until(lambda: now() > sent.expires_at),
    }[change]()
    hold.unlink()
    assert enqueue("free", {"word": "next"}).wait(30).state == "done"
    assert words() == ["next"] and len(marks(tmp_path, "loading")) == 1


def test_a_start_that_was_counted_while_the_database_was_out_of_reach_is_taken_back(
    start, tmp_path
):
    (hold := tmp_path / "hold").touch()
    sent = enqueue("hourly")
    refused = """
import django; django.setup()
from django_zmsched.store.limits import starts
def postpone(*args): raise django.db.OperationalError
starts.postpone = postpone
"""
    start(prelude=refused)
    until(lambda: marks(tmp_path, "loading"))
    until(lambda: look_at("hourly") or LimitKey.objects.get().starts)
    hold.unlink()
    assert sent.wait(20).state == "done"
    look_at("hourly")
    [counted] = (key := LimitKey.objects.get()).starts + key.admitted
    assert counted >= starts()[0][1]


def test_a_job_for_which_no_child_could_start_keeps_its_turn(start, tmp_path):
    (hold := tmp_path / "hold").touch()
    sent = enqueue("hourly")
    impatient = "from django_zmsched.execution.runners.isolated import pool; pool.START_UP = 4"
    start(prelude=f"import django; django.setup(); {impatient}")
    until(lambda: "no-process" in events(sent))
    hold.unlink()
    assert (sent.wait(20).state, sent.attempts) == ("done", 1)


@pytest.mark.once
def test_nothing_is_claimed_past_jobs_that_are_being_handed_back(start, tmp_path):
    """Three are claimed ahead, and the slot is free again before their return is stored."""
    sent = [enqueue("in.thread", {"word": str(n), "gated": n == 9}, priority=n) for n in range(10)]
    slow_writer = f"""
import django, pathlib, time; django.setup()
from django_zmsched.store.jobs import applying
from django_zmsched.runtime.worker.intake import Intake
Intake._pace_at, write = lambda self, now: 3, applying.apply
def write_slowly(batch, lease):
    if any(type(each.fate).__name__ == "HandedBack" for each in batch):
        pathlib.Path({str(tmp_path)!r}, "go").touch(), time.sleep(0.2)
    return write(batch, lease)
applying.apply = write_slowly
"""
    start("--concurrency=1", prelude=slow_writer)
    assert {each.wait(30).state for each in sent} == {"done"}
    assert "".join(words()) == "9876543210"


def test_a_job_that_waits_to_run_alone_is_counted_from_its_start(start, tmp_path):
    enqueue("in.thread", {"word": "busy", "gated": True})
    start(lease=30), until(words)
    with transaction.atomic():
        suspect = enqueue("hourly.in.thread", {"word": "alone"})
        Job.objects.filter(pk=suspect.pk).update(crashes=2, limit_key="in.thread", stage="held")
    look_at("in.thread"), until(lambda: suspect._reload().state == "running")
    late = now() + timedelta(seconds=1.5)
    until(lambda: look_at("in.thread") or now() > late)
    (tmp_path / "go").touch()
    assert suspect.wait(20).state == "done"
    look_at("in.thread")
    [counted] = (key := LimitKey.objects.get()).starts + key.admitted
    assert counted >= starts()[1][1]


def test_a_job_that_is_handed_back_late_keeps_its_turn(start, tmp_path):
    """It is claimed ahead behind a slow job, and its rate counts it before it is back in line."""
    enqueue("in.thread", {"word": "busy", "gated": True})
    slow_writer = f"""
import django, pathlib, time; django.setup()
from django_zmsched.store.jobs import applying
from django_zmsched.runtime.worker.intake import Intake
from tests.app.tasks import wait_for_file
Intake._pace_at, write = lambda self, now: 1, applying.apply
def write_late(batch, lease):
    if any(type(each.fate).__name__ == "HandedBack" for each in batch):
        wait_for_file({str(tmp_path)!r}, "go")
    return write(batch, lease)
applying.apply = write_late
"""
    start("--concurrency=1", lease=30, prelude=slow_writer), until(words)
    with transaction.atomic():
        sent = enqueue("hourly.in.thread")
        Job.objects.filter(pk=sent.pk).update(limit_key="in.thread", stage="held")
    until(lambda: look_at("in.thread") or LimitKey.objects.get().starts)
    (tmp_path / "go").touch()
    assert sent.wait(20).state == "done"
    look_at("in.thread")
    [counted] = (key := LimitKey.objects.get()).starts + key.admitted
    assert counted >= starts()[1][1]
