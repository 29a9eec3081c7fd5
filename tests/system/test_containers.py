"""As in a container: `runscheduler` is process 1, or can write to no folder."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from django_zmsched import enqueue
from django_zmsched.execution.runners.isolated.keeper import children_of
from django_zmsched.models import Replica
from tests.app import tasks
from tests.support.replicas import ROOT
from tests.support.scenes import wait_for_a_beat
from tests.support.waiting import until
from tests.system.test_crashes import events
from tests.system.test_replicas import marks

AS_PID_1 = ["unshare", "--pid", "--kill-child", "--mount-proc"]
LOCK_UP = 'for each in $(findmnt -lno TARGET); do mount -o remount,bind,ro "$each"; done; exec "$@"'
READ_ONLY = ["unshare", "--mount", "--propagation=private", "sh", "-c", LOCK_UP, "sh"]
SPAWNING = {"MODULES": ["tasks", "spawning"]}


@pytest.fixture(autouse=True)
def _namespaces(require):
    allowed = sys.platform == "linux" and subprocess.run([*AS_PID_1, "true"]).returncode == 0
    require(allowed, "An `unshare` that may make namespaces")


def pid_1_of(container):
    return until(lambda: children_of(container.pid))[0]


@pytest.mark.once
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--processes=1"], marks=pytest.mark.slow)], ids=["one", "many"]
)
def test_orphans_are_reaped_and_no_handler_loses_an_exit_status(fleet, flags):
    container = fleet.start(*flags, under=AS_PID_1, zmsched=SPAWNING)
    assert enqueue("leaves.orphans").wait(30).result == [3, 4]
    os.kill(pid_1_of(container), signal.SIGTERM)
    assert container.wait() == 0 and not Replica.objects.exists()


@pytest.mark.once
@pytest.mark.slow
def test_the_replica_gets_a_variable_that_a_launcher_removes_as_it_loads(fleet):
    prelude = "import os; os.environ['LOADED_BY'] = os.environ.pop('LAUNCHER', 'nobody')"
    fleet.start(under=AS_PID_1, prelude=prelude, env={"LAUNCHER": "ours"}, zmsched=SPAWNING)
    assert enqueue("reads.environment", {"name": "LOADED_BY"}).wait(30).result == "ours"


@pytest.mark.once
@pytest.mark.slow
def test_a_sigterm_to_every_process_is_one_signal_and_the_next_skips_the_grace(fleet, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    container = fleet.start(under=AS_PID_1, zmsched={"GRACE": 3600})
    until(lambda: marks(tmp_path, "started"))
    first = pid_1_of(container)
    os.kill(children_of(first)[0], signal.SIGTERM)
    container.says("Stopping")
    os.kill(first, signal.SIGTERM)
    for _ in range(2):
        wait_for_a_beat()
    assert (events(sent), sent.state) == ([], "running")
    os.kill(first, signal.SIGINT)
    assert (container.wait(), events(sent), sent.state) == (0, ["handed-back"], "pending")


@pytest.mark.once
@pytest.mark.slow
def test_other_signals_reach_the_replica_and_its_status_is_the_containers(fleet):
    assert fleet.start("--no-jobs", "--no-schedules", under=AS_PID_1).wait() == 1
    container = fleet.start(under=AS_PID_1)
    until(Replica.objects.exists)
    os.kill(pid_1_of(container), signal.SIGUSR1)
    assert container.wait() == 128 + signal.SIGUSR1


@pytest.mark.once
@pytest.mark.slow
def test_a_manage_py_that_changes_the_directory_is_found_again(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manage.py").write_text(
        "import os; os.chdir(os.path.dirname(__file__))\n"
        "from django.core.management import execute_from_command_line as m; m()"
    )
    command = [*AS_PID_1, sys.executable, Path("site/manage.py"), "runscheduler", "--queues=,"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "DJANGO_SETTINGS_MODULE": "tests.settings"}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "names no queue" in run.stderr


@pytest.mark.only("postgresql")
@pytest.mark.slow
def test_every_kind_of_job_runs_under_a_supervisor_with_no_writable_folder(fleet):
    probe = [*READ_ONLY, sys.executable, "-c", "import tempfile; tempfile.gettempdir()"]
    assert b"No usable temporary directory" in subprocess.run(probe, capture_output=True).stderr
    zmsched = {"MODULES": ["tasks", "spawning", "adopted"], "QUEUES": {"own": {"isolated": True}}}
    supervisor = fleet.start("--processes=1", under=READ_ONLY, zmsched=zmsched)
    sent = [enqueue("spools"), enqueue("measures", {"text": "abc"}, queue="own")]
    code = "from tests.app.adopted import gentle; assert gentle.delay().get(30)"
    assert fleet.manage("shell", "-c", code, under=READ_ONLY, zmsched=zmsched).wait() == 0
    assert [each.wait(60).result for each in sent] == [[12, 12], 3]
    assert supervisor.stop() == 0
