"""The ways to deploy that the manual prints: a burst with a time limit, and gunicorn."""

import os
import re
import signal
import textwrap
from urllib.request import urlopen

import pytest
from django.core.management import call_command
from django.db import connection

from django_zmsched import enqueue, enqueue_many, job
from django_zmsched.models import Job, Lease, Replica
from tests.app import tasks
from tests.support.replicas import ROOT, database_of
from tests.support.scenes import wait_for_a_beat
from tests.support.servers import HOST, free_port
from tests.support.waiting import until
from tests.system.test_crashes import events, gone, pids
from tests.system.test_replicas import assert_each_started_once, marks, more_ticks


def printed(first_line):
    """Return the manual's example that begins with this line."""
    manual = (ROOT / "docs/deployment.rst").read_text()
    return textwrap.dedent(re.search(rf"   {re.escape(first_line)}\n(   .*\n|\n)+", manual)[0])


@pytest.mark.only("postgresql")
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--burst", "--processes=1"]], ids=["one", "many"])
def test_after_max_seconds_no_job_starts_and_the_running_ones_have_the_grace(
    fleet, tmp_path, flags
):
    (never := tmp_path / "never").mkdir()
    quick, endless = (tasks.gated.using(priority=1).enqueue(str(at)) for at in (tmp_path, never))
    enqueue_many(tasks.record.prepare("waits") for _ in range(20))
    process = fleet.start(*flags, "--max-seconds=4", "--concurrency=2")
    process.says("Stopping")
    assert marks(tmp_path, "started") and marks(never, "started")
    (tmp_path / "go").touch()
    assert process.wait() == 0 and not Replica.objects.exists()
    assert (quick.wait(0).state, events(endless)) == ("done", ["handed-back"])
    left = Job.objects.exclude(pk=quick.pk).values_list("state", "attempts")
    assert list(left) == [("pending", 0)] * 21


@pytest.mark.once
def test_a_burst_ends_before_its_time_and_sigterm_after_it_is_a_first_signal(fleet, tmp_path):
    assert fleet.start("--burst", "--max-seconds=3600").wait() == 0
    sent = tasks.gated.enqueue(str(tmp_path))
    prelude = f"""
from pathlib import Path
from django_zmsched.runtime.supervisor import stop_requests as requests
import time, types
requests.time = types.SimpleNamespace(
    monotonic=lambda: time.monotonic() + 3600 * Path({str(tmp_path / "started")!r}).exists()
)"""
    setup = "import django; django.setup()"
    process = fleet.start(
        "--burst", "--max-seconds=3600", zmsched={"GRACE": 60}, prelude=setup + prelude
    )
    process.says("Stopping after --max-seconds")
    process.signal(signal.SIGTERM)
    wait_for_a_beat()
    (tmp_path / "go").touch()
    assert (process.wait(), sent.wait(0).state, events(sent)) == (0, "done", [])


@pytest.mark.django_db
@pytest.mark.once
def test_max_seconds_also_ends_a_burst_inside_a_test(monkeypatch):
    @job(name="again")
    def again():
        again.enqueue()

    monkeypatch.setattr(tasks, "again", again, raising=False)
    again.enqueue()
    call_command("runscheduler", burst=True, max_seconds=0.3, verbosity=0)
    assert Job.objects.exclude(state="done").get().state == "pending"


@pytest.mark.only("postgresql")
def test_a_burst_that_never_reached_the_database_fails(fleet):
    absent = database_of(connection, HOST=HOST, PORT=free_port())
    process = fleet.start("--burst", "--max-seconds=0.2", database=absent)
    assert process.wait() == 1 and "did not answer within --max-seconds" in process.output


@pytest.mark.only("postgresql")
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["plain", "preload"])
def test_gunicorns_workers_are_replicas_through_a_restart_and_a_stop(fleet, tmp_path, flags):
    (recipe := tmp_path / "gunicorn.conf.py").write_text(printed("# gunicorn.conf.py"))
    address = f"{HOST}:{free_port()}"
    master = fleet.manage(
        *(f"--config={recipe}", f"--bind={address}", "--workers=2", *flags),
        "django.core.wsgi:get_wsgi_application()",
        prelude="from gunicorn.app.wsgiapp import run; run()",
        env={"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)},
        zmsched={"MODULES": ["tasks", "ticking"], "QUEUES": {"own": {"isolated": True}}},
    )
    try:
        first = until(lambda: len(found := pids()) == 2 and found, explain=lambda: master.output)
        assert master.pid not in first
        assert enqueue("record", {"key": "a"}, queue="own").wait(30).state == "done"

        finishing = tasks.gated.enqueue(str(tmp_path))
        [worker] = map(int, until(lambda: marks(tmp_path, "started")))
        os.kill(worker, signal.SIGTERM)
        master.says(f"Worker exiting (pid: {worker})")
        (tmp_path / "go").touch()
        assert (finishing.wait(30).state, events(finishing)) == ("done", [])
        until(lambda: len(now := pids()) == 2 and worker not in now)

        (never := tmp_path / "never").mkdir()
        endless = tasks.gated.enqueue(str(never))
        until(lambda: marks(never, "started"))
        more_ticks(1)
        with urlopen(f"http://{address}/admin/login/") as page:
            assert page.status == 200
        last = pids()
    finally:
        assert master.stop() == 0
    assert all(map(gone, last)) and not Replica.objects.exists() and Lease.objects.get().released
    assert (events(endless), endless.state, endless.attempts) == (["handed-back"], "pending", 0)
    assert "Traceback" not in master.output
    assert_each_started_once()
