"""Isolated jobs, with real processes: they can be stopped, and die, alone."""

import os
import signal
import time
from datetime import timedelta

import pytest
from django.db import connection

from django_zmsched import enqueue
from django_zmsched.execution.runners.isolated.keeper import children_of
from django_zmsched.models import Job, Replica
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from tests.app import tasks
from tests.app.models import Effect
from tests.support.rows import sql
from tests.support.waiting import until
from tests.system.test_crashes import events, gone
from tests.system.test_replicas import marks

ISOLATED = {"MODULES": ["tasks", "isolated"], "LEASE": 6}
RUNNING = {
    "postgresql": "SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%endless'",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE info LIKE '%endless'",
}


def queries():
    return connection.vendor in RUNNING and sql(RUNNING[connection.vendor])


def descendants(pid):
    found = children_of(pid)
    for each in found:
        found += children_of(each)
    return found


def story(job):
    job.refresh_from_db()
    return " ".join(
        [timeline.explain(job, Cluster.read()), *(e.text for e in timeline.entries(job))]
    )


class Scene:
    """A replica, with a neighbour of each kind that must finish once whatever happens beside it."""

    def __init__(self, fleet, tmp_path):
        self.fleet, self.root, self.count = fleet, tmp_path, 0

    def start(self, *flags, zmsched=None, **options):
        self.replica = self.fleet.start(*flags, zmsched={**ISOLATED, **(zmsched or {})}, **options)
        return self.replica

    def folder(self):
        self.count += 1
        (folder := self.root / str(self.count)).mkdir()
        return folder

    def send(self, name, options=None, **payload):
        folder = self.folder()
        return enqueue(name, {"folder": str(folder), **payload}, **(options or {})), folder

    def running(self, what, **options):
        sent, folder = self.send("does", options, what=what)
        until(lambda: marks(folder, "started"))
        return sent, folder

    def neighbours(self):
        self._neighbours = [self.send("gated"), self.send("does", what="gate")]
        until(lambda: all(marks(folder, "started") for _, folder in self._neighbours))

    def nobody_noticed(self):
        for sent, folder in self._neighbours:
            (folder / "go").touch()
            assert (sent.wait(30).state, events(sent)) == ("done", [])
            assert len(marks(folder, "started")) == 1
        left = descendants(self.replica.pid)
        assert self.replica.stop() == 0 and all(map(gone, left))


@pytest.fixture
def scene(fleet, tmp_path):
    return Scene(fleet, tmp_path)


def everyone(folder):
    return [int(pid) for pid in marks(folder, "started") + marks(folder, "family")]


@pytest.mark.once
def test_a_timeout_is_raised_wherever_the_handler_is_and_leaves_nothing(scene):
    scene.start()
    scene.neighbours()
    kinds = ["sleep", "lock", "python", "subprocess", "pool"]
    sent = {what: scene.send("does", {"timeout": 1.5}, what=what) for what in kinds}
    for what, (job, folder) in sent.items():
        assert (what, job.wait(60).state, events(job)) == (what, "dead", ["timed-out"])
        assert marks(folder, "aborted-timeout") and all(map(gone, everyone(folder)))
    assert [len(marks(sent[what][1], "family")) for what in kinds[-2:]] == [3, 3]
    assert Effect.objects.filter(key="finally").count() == len(kinds)
    scene.nobody_noticed()


@pytest.mark.once
@pytest.mark.slow
def test_a_spin_in_c_is_killed_and_costs_nobody_a_lease(scene):
    scene.start(zmsched={"LEASE": 2})
    scene.neighbours()
    sent, folder = scene.running("c", timeout=1.5, attempts=2)
    assert (sent.wait(60).reason, len(marks(folder, "started"))) == ("attempts-exhausted", 2)
    assert events(sent) == ["timed-out", "killed"] * 2 and all(map(gone, everyone(folder)))
    assert "Its process was killed, since it still ran 1.5 s after its abort." in story(sent)
    scene.nobody_noticed()


@pytest.mark.slow
def test_a_query_ends_on_the_server_too(scene):
    scene.start()
    sent, folder = scene.running("query", timeout=1)
    assert (sent.wait(30).error_type, events(sent)) == ("TimeoutError", ["timed-out"])
    assert marks(folder, "aborted-timeout") and Effect.objects.get().key == "finally"
    assert not queries()
    stubborn, _ = scene.running("queries", timeout=0.5)
    assert events(stubborn.wait(30)) == ["timed-out", "killed"]
    until(lambda: not queries())


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_the_cancel_of_its_queries_spares_those_in_finally(scene):
    scene.start()
    assert events(enqueue("tidies", timeout=1).wait(30)) == ["timed-out"]
    assert Effect.objects.get().key == "finally"


@pytest.mark.once
@pytest.mark.slow
def test_a_cancel_stops_it_and_a_move_runs_it_afresh(scene):
    scene.start(zmsched={"LEASE": 2})
    scene.neighbours()
    for what in ("sleep", "signal", "c"):
        sent, folder = scene.running(what)
        assert sent.cancel()
        until(lambda folder=folder: all(map(gone, everyone(folder))))
        assert bool(marks(folder, "aborted-cancelled")) == (what != "c")
    assert Effect.objects.filter(key="finally").count() == 2
    moved, folder = scene.running("gate")
    assert (
        scene.fleet.manage("zmsched", "move", str(moved.id), "--due-at=2001-01-01T00:00Z").wait()
        == 0
    )
    until(lambda: len(marks(folder, "started")) == 2 and gone(everyone(folder)[0]))
    (folder / "go").touch()
    assert moved.wait(30).state == "done"
    scene.nobody_noticed()


@pytest.mark.once
@pytest.mark.slow
def test_an_async_handler_is_stopped_even_if_it_blocks_its_loop(scene):
    scene.start()
    sent = [scene.send("awaits", {"timeout": 1.5}, blocking=each)[0] for each in (False, True)]
    assert [events(each.wait(30)) for each in sent] == [["timed-out"]] * 2
    assert Effect.objects.filter(key="finally").count() == 2


@pytest.mark.once
@pytest.mark.slow
def test_a_death_fails_one_attempt_and_says_how(scene):
    scene.start()
    scene.neighbours()
    told = {
        "segfault": "was killed by SIGSEGV",
        "exit": "exited with status 3",
        "kill": "as when the system runs out of memory",
        "term": "was ended by SIGTERM",
    }
    sent = {how: enqueue("dies", {"how": how}) for how in told}
    for how, job in sent.items():
        assert (job.wait(60).state, job.attempts, events(job)) == ("done", 2, ["failed"])
        assert told[how] in job.history[0]["traceback"]
    assert 'isolated.py", line' in sent["segfault"].history[0]["traceback"]
    scene.nobody_noticed()


@pytest.mark.once
@pytest.mark.slow
def test_max_memory_counts_descendants_and_not_what_earlier_jobs_leaked(scene):
    scene.start("--concurrency=3")
    scene.neighbours()
    for payload in ({"megabytes": 2000}, {"megabytes": 300, "in_subprocess": True}):
        sent = enqueue("leaks", payload).wait(60)
        assert sent.error_type == "MemoryExceeded" and "max_memory is 250" in story(sent)
    modest = [enqueue("leaks", {"megabytes": 60}).wait(60) for _ in range(6)]
    assert {each.state for each in modest} == {"done"}
    assert 1 < len({each.result for each in modest}) < 6
    scene.nobody_noticed()


@pytest.mark.once
def test_it_has_all_that_a_thread_has_and_a_main_thread(scene):
    replica = scene.start("--concurrency=1")
    for _ in range(2):
        sent = enqueue("sees", correlation_id="r-1", metadata={"a": 1}).wait(30)
        assert sent.result == ["r-1", {"a": 1}, True, True, ""], sent.error
    pids = {enqueue(name).wait(30).result for name in ("where", "where.async") * 2}
    assert len(pids) == 1 and pids != {replica.pid}
    assert set(Job.objects.filter(name="record").values_list("correlation_id")) == {("r-1",)}
    assert len(enqueue("prints", {"megabytes": 8}).wait(60).result) == 200_000
    assert enqueue("raises").wait(30).error_type == "KeyError"
    assert replica.stop() == 0
    output = replica.output
    assert output.count("#" * 1023) == 16 * 1024 and output.count("logged by sees") == 2
    assert output.count("KeyError: 'missing'") == 1


@pytest.mark.once
@pytest.mark.parametrize(
    "kinds",
    ["stdout stderr stdin", "replaced rewrapped ascii", "descriptors redirected", "umask mask"],
)
@pytest.mark.slow
def test_what_a_job_spoils_does_not_reach_the_next(scene, kinds):
    replica = scene.start("--concurrency=1")
    for how in kinds.split():
        assert enqueue("spoils", {"how": how}).wait(30).state == "done"
        sent = enqueue("speaks", {"word": how}).wait(30)
        assert (how, sent.error, sent.result) == (how, "", ["", False, 0])
        assert replica.output.count(f"\N{CHECK MARK} {how}\n") == 2


@pytest.mark.once
@pytest.mark.slow
def test_a_job_that_closes_its_streams_and_fails_has_its_own_error(scene):
    scene.start("--concurrency=1")
    for how in ("stdout", "both", "descriptors"):
        assert enqueue("spoils", {"how": how, "fails": True}).wait(30).error_type == "KeyError"


@pytest.mark.once
def test_a_child_is_replaced_after_an_error_and_after_no_other_end(scene):
    scene.start("--concurrency=1")
    first = enqueue("where").wait(30).result
    for how in ("retry", "snooze", "throws"):
        sent, folder = scene.send("ends", how=how)
        assert sent.wait(30).finished and set(everyone(folder)) == {first}
    sent, folder = scene.send("ends", how="error")
    assert sent.wait(30).state == "done"
    assert [pid == first for pid in everyone(folder)] == [True, False] and gone(first)


@pytest.mark.only("postgresql", "mysql")
def test_an_atomic_job_that_is_killed_has_no_effect(scene):
    scene.start(zmsched={"LEASE": 2})
    sent, folder = scene.send("reports", {"attempts": 2})
    until(lambda: sent._reload().progress == (1, 2))
    os.kill(everyone(folder)[0], signal.SIGKILL)
    until(lambda: len(everyone(folder)) == 2)
    (folder / "go").touch()
    assert (sent.wait(30).state, sent.progress) == ("done", (1, 2))
    assert Effect.objects.get().pid == everyone(folder)[1]


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.slow
def test_nothing_outlives_a_killed_replica(scene):
    replica = scene.start()
    folders = [scene.running(what)[1] for what in ("c", "subprocess", "pool", "query")]
    enqueue("where").wait(30)
    until(lambda: sum(len(marks(each, "family")) for each in folders) == 6 and queries())
    left, killed_at = descendants(replica.pid), time.monotonic()
    assert {pid for each in folders for pid in everyone(each)} < set(left)
    replica.kill()
    until(lambda: all(map(gone, left)) and not queries(), killed_at + 2 - time.monotonic())


@pytest.mark.once
@pytest.mark.slow
def test_at_a_shutdown_it_has_its_grace_and_then_its_kill_after(scene):
    replica = scene.start("--processes=1", zmsched={"GRACE": 1})
    quick, slow, deaf = (scene.running(what) for what in ("gate", "sleep", "c"))
    left = descendants(replica.pid)
    for pid in [*left, replica.pid]:  # As systemd does.
        os.kill(pid, signal.SIGTERM)
    replica.says("Stopping")
    (quick[1] / "go").touch()
    assert replica.wait() == 0 and all(map(gone, left)) and marks(slow[1], "aborted-shutdown")
    found = [(events(sent), sent.state, sent.attempts) for sent, _ in (quick, slow, deaf)]
    assert found == [
        ([], "done", 1),
        (["handed-back"], "pending", 0),
        (["killed", "handed-back"], "pending", 0),
    ]


@pytest.mark.once
@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_kill_after(scene):
    patient = (
        "from tests.app import isolated as i; i.patient = i.isolated('patient', kill_after=600)"
    )
    prelude = f"import django; django.setup(); {patient}(i.does.__wrapped__)"
    replica = scene.start(zmsched={"GRACE": 600}, prelude=prelude)
    sent, folder = scene.send("patient", what="c")
    until(lambda: everyone(folder))
    replica.signal(signal.SIGTERM), replica.says("Stopping"), replica.signal(signal.SIGTERM)
    replica.wait()
    assert all(map(gone, everyone(folder))) and sent._reload().state == "pending"


@pytest.mark.once
@pytest.mark.slow
def test_children_end_when_idle_and_with_a_burst(scene):
    idle = "from django_zmsched.execution.runners.isolated import pool; pool.IDLE_SECONDS = 0.1"
    replica = scene.start(zmsched={"LEASE": 1}, prelude=f"import django; django.setup(); {idle}")
    assert enqueue("where").wait(30).result
    until(lambda: not descendants(replica.pid))
    assert replica.stop() == 0
    sent = enqueue("where")
    burst = scene.start("--burst")
    assert burst.wait() == 0 and sent.wait(0).result != burst.pid and gone(sent.result)


SHOP = "from django_zmsched import job\nversion = job(name={!r}, isolated=True)(lambda: {})\n"


@pytest.mark.once
@pytest.mark.slow
def test_a_deploy_may_break_change_or_remove_the_code_under_a_replica(fleet, tmp_path, settings):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (source := tmp_path / "shop/tasks.py").write_text(SHOP.format("version", 1))
    env = {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    replica = fleet.start(INSTALLED_APPS=[*settings.INSTALLED_APPS, "shop"], env=env)
    until(Replica.objects.exists)

    source.write_text("import half_deployed")
    sent = enqueue("version")
    until(lambda: Replica.objects.filter(trouble__contains="no process can be started").exists())
    assert "could start no process" in story(sent) and "half_deployed" in replica.output
    assert "half_deployed" in sent.history[-1]["traceback"]
    assert tasks.record.enqueue("a").wait(30).state == "done"

    source.write_text(SHOP.format("renamed", 2))
    until(lambda: "no longer has the job version" in story(sent))
    source.write_text(SHOP.format("version", 333))
    assert (sent.wait(60).result, sent.attempts) == (333, 1)
    until(lambda: Replica.objects.filter(trouble="").exists())
    assert replica.stop() == 0


@pytest.mark.parametrize("name", ["once", "once.isolated"])
@pytest.mark.slow
def test_a_job_that_must_not_be_rerun_is_dead_after_a_crash_unless_it_had_not_started(scene, name):
    (sent, folder), (waiting, elsewhere) = scene.send(name, {"priority": 1}), scene.send(name)
    first = scene.start("--concurrency=1", zmsched={"LEASE": 2})
    until(lambda: marks(folder, "started"))
    first.kill()
    until(lambda: gone(everyone(folder)[0]))
    (folder / "go").touch(), (elsewhere / "go").touch()
    scene.start(zmsched={"LEASE": 2})
    assert (sent.wait(30).reason, waiting.wait(30).state) == ("crashed", "done")
    assert len(everyone(folder)) == 1 and "it has rerun=False" in story(sent)
    assert sent.replay() and sent.wait(30).state == "done"


@pytest.mark.once
@pytest.mark.slow
def test_it_is_dead_too_if_it_is_abandoned_or_killed_but_its_own_errors_are_retried(scene):
    replica = scene.start(zmsched={"GRACE": 0})
    failing, folder = scene.send("once", fails=True)
    (folder / "go").touch()
    assert (failing.wait(30).state, failing.attempts) == ("done", 2)
    late, _ = scene.send("once.isolated", {"timeout": 0.1})
    killed, *abandoned = (scene.send(name) for name in ("once.isolated", "once.isolated", "once"))
    until(lambda: all(everyone(folder) for _, folder in (killed, *abandoned)))
    os.kill(everyone(killed[1])[0], signal.SIGKILL)
    assert late.wait(30).reason == killed[0].wait(30).reason == "crashed"
    replica.signal(signal.SIGTERM), replica.says("a second signal aborts it")
    assert replica.stop() == 0
    assert [sent.wait(0).reason for sent, _ in abandoned] == ["crashed"] * 2


@pytest.mark.once
@pytest.mark.parametrize("flags", [[], ["--processes=1"]], ids=["alone", "supervised"])
@pytest.mark.slow
def test_a_shutdown_waits_for_it_past_the_grace(scene, flags):
    replica = scene.start(*flags, zmsched={"GRACE": 0, "MODULES": ["tasks", "isolated", "hasty"]})
    kept = [scene.send(name) for name in ("once", "once.isolated")]
    other, _ = scene.running("gate")
    until(lambda: all(marks(folder, "started") for _, folder in kept))
    replica.signal(signal.SIGTERM)
    until(lambda: "handed-back" in events(other))
    beat = Replica.objects.get().beat_at
    until(lambda: Replica.objects.get().beat_at > beat + timedelta(seconds=5 * len(flags)))
    for _, folder in kept:
        (folder / "go").touch()
    assert replica.wait() == 0 and [sent.wait(0).state for sent, _ in kept] == ["done"] * 2
