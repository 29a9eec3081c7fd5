"""Kills, freezes, poison and stuck handlers, and the supervisor."""

import os
import signal
from pathlib import Path

import pytest

from django_zmsched import enqueue, enqueue_many
from django_zmsched.models import Job, Replica
from django_zmsched.runtime.heartbeat import Heartbeat
from tests.app import tasks
from tests.app.models import Effect
from tests.support.scenes import wait_for_a_beat
from tests.support.threads import in_thread
from tests.support.waiting import until
from tests.system.test_replicas import marks


def events(sent):
    sent.refresh_from_db()
    return [each["event"] for each in sent.history]


def pids():
    return {int(name.split(":")[1]) for name in Replica.objects.values_list("name", flat=True)}


def gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        os.kill(pid, 0)
        return stat.exists() and stat.read_text().split()[2] == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True


def test_a_replicas_identity_differs_with_the_same_host_and_pid():
    assert Heartbeat(None, 1).name != Heartbeat(None, 1).name


def test_after_sigkill_the_job_runs_again_and_spends_no_attempt(fleet, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    first = fleet.start()
    until(lambda: marks(tmp_path, "started"))
    second = fleet.start()
    first.kill()
    until(lambda: len(marks(tmp_path, "started")) == 2)
    (tmp_path / "go").touch()
    assert (sent.wait(30).attempts, events(sent)) == (1, ["lost"])
    assert marks(tmp_path, "ended") == [str(second.pid)]


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("task", [tasks.gated_atomic, tasks.marks_early], ids=["free", "locked"])
def test_a_frozen_owners_writes_match_nothing_and_nobody_waits_for_it(fleet, tmp_path, task):
    sent = task.enqueue(str(tmp_path))
    first = fleet.start()
    until(lambda: marks(tmp_path, "started"))
    first.signal(signal.SIGSTOP)
    second = fleet.start()
    until(lambda: pids() == {second.pid})
    assert tasks.record.enqueue("bystander").wait(30).state == "done"
    until(lambda: len(marks(tmp_path, "started")) == 2)
    (tmp_path / "go").touch()
    sent.wait(30)
    first.signal(signal.SIGCONT)
    until(lambda: pids() == {first.pid, second.pid})
    assert first.stop() == 0
    assert [each.pid for each in Effect.objects.exclude(key="bystander")] == [second.pid]
    assert (sent.wait(0).state, sent.attempts, events(sent)) == ("done", 1, ["lost"])


@pytest.mark.only("sqlite")
def test_an_atomic_handler_that_outlasts_the_lease_makes_nobody_seem_dead(fleet, tmp_path):
    (elsewhere := tmp_path / "plain").mkdir()
    bystander = tasks.gated.enqueue(str(elsewhere))
    replicas = [fleet.start("--concurrency", "1") for _ in range(2)]
    until(lambda: marks(elsewhere, "started") and len(pids()) == 2)
    sent = tasks.gated_atomic.enqueue(str(tmp_path))
    until(lambda: marks(tmp_path, "started"))
    expiry = max(Replica.objects.values_list("expires_at", flat=True))
    until(lambda: (expiry.now(expiry.tzinfo) - expiry).total_seconds() > 1)
    (tmp_path / "go").touch()
    sent.wait(30)
    until(lambda: Replica.objects.filter(beat_at__gt=sent.finished_at).count() == 2)
    (elsewhere / "go").touch()
    bystander.wait(30)
    assert (Effect.objects.count(), events(sent), events(bystander)) == (1, [], [])
    assert not any("No heartbeat" in each.output for each in replicas)


@pytest.mark.slow
def test_a_job_of_five_leases_runs_once_through_a_drain(fleet, tmp_path):
    patient = {"LEASE": 2, "GRACE": 60}
    sent = tasks.long.enqueue(str(tmp_path), 10)
    first = fleet.start(zmsched=patient)
    until(lambda: marks(tmp_path, "started"))
    fleet.start(zmsched=patient)
    until(lambda: len(pids()) == 2)
    assert first.stop() == 0
    assert (sent.wait(0).state, events(sent), marks(tmp_path, "started")) == (
        "done",
        [],
        [str(first.pid)],
    )


@pytest.mark.slow
def test_a_job_that_kills_its_process_alone_ends_dead(fleet, tmp_path):
    healthy = [tasks.gated.using(priority=1).enqueue(str(tmp_path))]
    poison = tasks.poison.enqueue()
    healthy += [tasks.record_atomic.enqueue(str(number)) for number in range(5)]
    supervisor = fleet.start("--processes", "1", zmsched={"LEASE": 1.5})
    until(lambda: events(poison).count("lost") >= 2, timeout=60)
    (tmp_path / "go").touch()
    assert (poison.wait(90).state, poison.reason, poison.attempts) == ("dead", "crashed", 0)
    assert events(poison)[-4:] == ["running-alone", "lost"] * 2
    assert [(each.wait(30).state, each.attempts) for each in healthy] == [("done", 1)] * 6
    assert Effect.objects.count() == 5
    assert supervisor.stop() == 0 and "died with status 1; restarting in 0.5 s" in supervisor.output


@pytest.mark.once
def test_a_stuck_handler_is_recorded_fails_health_and_does_not_keep_the_process(fleet):
    sent = tasks.stuck.enqueue()
    process = fleet.start(zmsched={"GRACE": 0.2})
    until(lambda: Replica.objects.filter(trouble="stuck is stuck past its timeout"))
    assert (events(sent), sent.state, sent.attempts) == (["timed-out"], "running", 1)
    assert process.stop() == 0
    assert sent.wait(0).reason == "attempts-exhausted"


@pytest.mark.only("postgresql")
def test_a_supervised_process_with_a_stuck_handler_is_replaced(fleet):
    sent = tasks.stuck.enqueue()
    supervisor = fleet.start("--processes", "1", zmsched={"GRACE": 0.2})
    [first] = until(pids)
    assert sent.wait(60).reason == "attempts-exhausted"
    until(lambda: gone(first))
    assert tasks.record.enqueue("a").wait(30).state == "done" and supervisor.stop() == 0


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_a_supervised_process_that_cannot_even_report_is_killed(fleet):
    supervisor = fleet.start("--processes", "1", zmsched={"GRACE": 0.2, "LEASE": 2})
    [first] = until(pids)
    sent = tasks.stuck_in_c.enqueue()
    supervisor.says(f"Process {first} has stopped responding")
    sent.cancel()
    assert tasks.record.enqueue("a").wait(30).state == "done" and supervisor.stop() == 0


@pytest.mark.once
@pytest.mark.slow
def test_a_supervisor_that_was_frozen_does_not_blame_its_child(fleet):
    supervisor = fleet.start("--processes", "1", zmsched={"GRACE": 0, "LEASE": 2})
    [child] = until(pids)
    assert tasks.record.using(delay=0.5).enqueue("reported").wait(30).state == "done"
    os.kill(child, signal.SIGSTOP), supervisor.signal(signal.SIGSTOP)
    expiry = Replica.objects.get().expires_at
    until(lambda: (expiry.now(expiry.tzinfo) - expiry).total_seconds() > 0.5)
    supervisor.signal(signal.SIGCONT), os.kill(child, signal.SIGCONT)
    assert tasks.record.enqueue("a").wait(30).state == "done"
    assert supervisor.stop() == 0 and "stopped responding" not in supervisor.output


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_recycling_by_jobs_loses_nothing_and_waits_for_a_long_job(fleet, tmp_path):
    held = tasks.gated.using(priority=1).enqueue(str(tmp_path))
    enqueue_many(tasks.record.prepare(str(number)) for number in range(25))
    supervisor = fleet.start("--processes", "1", "--max-jobs", "10", zmsched={"GRACE": 0})
    until(lambda: Effect.objects.count() == 25, timeout=60)
    (tmp_path / "go").touch()
    assert (held.wait(30).attempts, events(held)) == (1, [])
    assert Effect.objects.values("pid").distinct().count() == 3
    assert supervisor.stop() == 0 and "died" not in supervisor.output


@pytest.mark.once
@pytest.mark.slow
def test_without_a_supervisor_too_much_memory_ends_the_process_cleanly(fleet):
    sent = tasks.grow.enqueue(1100)
    process = fleet.start("--max-memory", "1000")
    assert process.wait() == 0 and "it has used" in process.output
    assert sent.wait(0).state == "done"


@pytest.mark.once
def test_children_end_when_the_supervisor_is_killed(fleet):
    supervisor = fleet.start("--processes", "2")
    children = until(lambda: len(found := pids()) == 2 and found)
    supervisor.kill()
    until(lambda: all(map(gone, children)))
    assert pids() == set()


@pytest.mark.once
def test_a_sigterm_to_every_process_at_once_is_still_one_signal(fleet, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    supervisor = fleet.start("--processes", "1", zmsched={"GRACE": 60})
    [child] = until(lambda: marks(tmp_path, "started"))
    os.kill(int(child), signal.SIGTERM), supervisor.signal(signal.SIGTERM)
    supervisor.says("Stopping")
    wait_for_a_beat()
    (tmp_path / "go").touch()
    assert (supervisor.wait(), sent.wait(0).state, events(sent)) == (0, "done", [])


@pytest.mark.once
@pytest.mark.slow
def test_a_supervised_burst_ends(fleet):
    enqueue_many(tasks.record.prepare("a") for _ in range(20))
    assert fleet.start("--burst", "--processes", "2", "--max-jobs", "8").wait() == 0
    assert Effect.objects.count() == 20


@pytest.mark.once
@pytest.mark.slow
def test_reload_picks_up_changed_code(fleet, tmp_path, settings):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    source = tmp_path / "shop/tasks.py"
    template = "from django_zmsched import job\nversion = job(name='version')(lambda: {})"
    source.write_text(template.format(1))
    apps, env = [*settings.INSTALLED_APPS, "shop"], {"PYTHONPATH": str(tmp_path)}
    supervisor = fleet.start("--reload", INSTALLED_APPS=apps, env=env)
    assert enqueue("version").wait(30).result == 1
    # Until it is noticed: the reloader's first look may come after the first write.
    until(lambda: source.write_text(template.format(22)) and "has changed" in supervisor.output)
    until(lambda: enqueue("version").wait(30).result == 22)
    assert supervisor.stop() == 0


@pytest.mark.only("mysql")
@pytest.mark.slow
def test_eight_producers_and_eight_claimers(fleet):
    replicas = [fleet.start("--no-schedules", "--concurrency", "2") for _ in range(8)]
    until(lambda: len(pids()) == 8, timeout=90)

    def produce(seed):
        for number in range(60):
            key = str((number * 7 + seed) % 60)
            tasks.record_atomic.using(dedupe_key=key).enqueue(key)
            tasks.record.using(coalesce_key=str(number % 3)).enqueue("coalesced")

    for producer in [in_thread(produce, seed) for seed in range(8)]:
        producer.result(120)
    until(lambda: not Job.objects.exclude(state="done").exists(), timeout=60)
    assert Effect.objects.exclude(key="coalesced").count() == 60
    assert not any("Deadlock" in r.output for r in replicas)
