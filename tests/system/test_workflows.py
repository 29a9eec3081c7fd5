"""Workflows on real replicas."""

import signal

import pytest

from django_zmsched import enqueue
from django_zmsched.models import Job
from tests.app.models import Effect
from tests.support.threads import uncommitted
from tests.support.waiting import until
from tests.system.test_crashes import pids
from tests.system.test_relay import ZMSCHED, site  # noqa: F401
from tests.system.test_replicas import marks

FLOWS = {"MODULES": ["tasks", "flows"]}


def waits_for(sent, what):
    until(lambda: sent._reload().waits_for == what, explain=lambda: (sent.waits_for, sent.error))


def see_families_through(count, **options):
    names = ["family", "family.async"] * count
    sent = {str(n): enqueue(name, {"key": str(n)}, **options) for n, name in enumerate(names)}
    for key, each in sent.items():
        waits_for(each, "receive:answer"), each.send("answer", key)
    for key, each in sent.items():
        assert each.wait(30).result == [f"{key} 0", f"{key} 1", key] and each.attempts == 1
    assert Effect.objects.count() == 3 * len(sent)


def test_parents_in_every_slot_of_two_replicas_wake_once_each(fleet):
    replicas = [fleet.start("--concurrency=1", zmsched=FLOWS) for _ in range(2)]
    see_families_through(8)
    assert not any("ERROR" in each.output for each in replicas)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("isolated", [False, True])
def test_nothing_waits_for_a_poll(fleet, isolated):
    rarely = {"POLL_INTERVAL": 600, "LEASE": 600, "JOB_DEFAULTS": {"isolated": isolated}}
    fleet.start("--concurrency=2", zmsched={**FLOWS, **rarely})
    until(pids)
    see_families_through(1)


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_through_the_relay(site):  # noqa: F811
    zmsched = {"MODULES": [*ZMSCHED["MODULES"], "flows"]}
    site.relay(zmsched), site.worker(zmsched, pool="threads")
    see_families_through(1, queue="relayed")


@pytest.mark.once
@pytest.mark.slow
def test_an_isolated_job_that_makes_progress_keeps_its_attempts(fleet):
    fleet.start(zmsched=FLOWS)
    assert enqueue("progresses").wait(60).result == [True] * 3


@pytest.mark.only("postgresql")
def test_an_atomic_step_has_one_effect_wherever_the_process_is_killed(fleet, tmp_path):
    places = ["before 0", "in 0", "before 1", "in 1", "after"]
    fleet.start("--processes=2", zmsched={**FLOWS, "LEASE": 1.5})
    for at in places:
        (folder := tmp_path / at).mkdir()
        sent = enqueue("killed", {"folder": str(folder), "at": at})
        assert sent.wait(60).state == "done" and marks(folder, "died")
    expected = [f"{at}: {n}" for at in places for n in range(2)]
    assert sorted(Effect.objects.values_list("key", flat=True)) == sorted(expected)


@pytest.mark.only("postgresql", "mysql")
def test_nor_has_it_two_after_a_freeze_past_the_lease(fleet, tmp_path):
    sent, first = enqueue("frozen", {"folder": str(tmp_path)}), fleet.start(zmsched=FLOWS)
    until(lambda: marks(tmp_path, "started"))
    first.signal(signal.SIGSTOP)
    second = fleet.start(zmsched=FLOWS)
    until(lambda: len(marks(tmp_path, "started")) == 2)
    (tmp_path / "go").touch(), sent.wait(30), first.signal(signal.SIGCONT)
    assert first.stop() == 0 and Effect.objects.get().pid == second.pid


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.slow
def test_an_event_that_races_a_timeout_takes_one_branch_and_is_never_lost(fleet):
    for _ in range(2):
        fleet.start(zmsched=FLOWS)
    until(lambda: len(pids()) == 2)
    slow = enqueue("races")
    with uncommitted(lambda: slow.send("answer", "late")):
        until(lambda: Effect.objects.filter(detail="lapsed").exists())
    assert slow.wait(30).result == ["lapsed", "late"]
    racing = [enqueue("races") for _ in range(20)]
    until(
        lambda: Job.objects.filter(waits_for="sleep:pause").exists() or Effect.objects.count() > 3
    )
    for each in reversed(racing):
        each.send("answer", "yes")
    for each in racing:
        assert each.wait(30).result in ("yes", ["lapsed", "yes"])
        assert Effect.objects.filter(key=each.id.hex).values("detail").distinct().count() == 1


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.slow
def test_branches_of_many_jobs_share_one_loop(fleet, isolated):
    fleet.start("--concurrency=3", zmsched={**FLOWS, "JOB_DEFAULTS": {"isolated": isolated}})
    sent = [enqueue("decides") for _ in range(6)]
    for each in sent:
        waits_for(each, "any:approve"), each.send("reject", "no")
    assert [(each.wait(30).result, each.history) for each in sent] == [(["a", "b", "no"], [])] * 6
    assert Effect.objects.count() == 12


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.slow
def test_a_child_that_dies_after_its_marker_gives_its_parent_a_failure(fleet, isolated):
    zmsched = {**FLOWS, "JOB_DEFAULTS": {"isolated": isolated}}
    first, sent = fleet.start(zmsched=zmsched), enqueue("asks")
    if not isolated:
        first.wait(), fleet.start(zmsched=zmsched)
    assert "ended after mark_done()" in sent.wait(60).error_message
    assert Job.objects.get(name="dies after its marker").state == "done"
