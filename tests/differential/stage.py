"""Runs one session's scenarios on one side, and prints what they saw.

It is a process of its own, since a process has one Celery app: python -m tests.differential.stage
"""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import django

from tests.support.waiting import until

from .project import celery_app, trace
from .project.setup import FOLDER, SESSION, SIDE

PATIENCE = 90
_CELERY = [sys.executable, "-m", "celery", "--app=tests.differential.project"]
_QUIET = ["--without-gossip", "--without-mingle", "--without-heartbeat"]


class Stage:
    is_adopted = SIDE != "celery"

    def __init__(self):
        self.scenario, self._processes = "", []

    def start(self, *command):
        # Its output goes beside ours, apart from the result.
        process = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
        self._processes.append(process)
        return process

    def start_worker(self):
        before = len(self.notes("worker_ready"))
        ours = [sys.executable, "-m", "django", "runscheduler"]
        self.worker = self.start(*(ours if self.is_adopted else [*_CELERY, "worker", *_QUIET]))
        until(lambda: len(self.notes("worker_ready")) > before, timeout=120)
        until(lambda: celery_app.control.ping(limit=1))

    def start_beat(self):
        if not self.is_adopted:
            self.start(*_CELERY, "beat")

    def stop_worker(self):
        self.worker.terminate()
        return self.worker.wait(60)

    def crash_worker(self):
        os.killpg(self.worker.pid, signal.SIGKILL)
        self.worker.wait()
        if self.is_adopted:  # Instead of waiting for its lease to run out.
            from django_zmsched.models import Replica

            Replica.objects.all().delete()

    def settle(self):
        """Wait until the worker has nothing left to do for now, so that nothing more will come."""
        if self.is_adopted:
            until(lambda: not _due_jobs().exists(), timeout=PATIENCE)
            return
        inspect = celery_app.control.inspect(limit=1, timeout=30)
        with celery_app.connection() as broker:
            until(
                lambda: (
                    not broker.default_channel.client.llen("celery")
                    and not any([*inspect.reserved().values(), *inspect.active().values()])
                ),
                timeout=PATIENCE,
            )

    def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def celery(self, *arguments):
        ran = subprocess.run([*_CELERY, *arguments], capture_output=True, text=True, timeout=120)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout.strip()

    def id(self, label):
        return f"{self.scenario}/{label}"

    def send(self, label, task, *args, **options):
        return task.apply_async(args, task_id=self.id(label), **options)

    def notes(self, what, label=None):
        about = "" if label is None else f"{self.id(label)} "
        found = [each for each in trace.read() if each["about"].startswith(about)]
        return [each["said"] for each in found if each["what"] == what]

    def hear(self, what, label=None, times=1):
        until(lambda: len(self.notes(what, label)) >= times, timeout=PATIENCE, explain=lambda: what)
        return self.notes(what, label)

    def at(self, gate, times=1):
        until(lambda: self.notes("at").count(gate) >= times, timeout=PATIENCE, explain=lambda: gate)

    def open(self, gate):
        (FOLDER / gate).touch()

    def outcome(self, result):
        until(result.ready, timeout=PATIENCE, explain=lambda: f"{result.id} is {result.state}")
        return [result.state, trace.shown(result.result)]

    def run(self, label, task, *args, **options):
        return self.outcome(self.send(label, task, *args, **options))


def _due_jobs():
    from django_zmsched.models import Job

    unfinished = Job.objects.filter(finished_at=None).exclude(stage="later")
    return unfinished.exclude(name="nobody has it")


def main():
    django.setup()
    from .scenarios import SCENARIOS

    stage, seen = Stage(), defaultdict(list)
    try:
        stage.start_worker()
        for scenario in SCENARIOS[SESSION]:
            stage.scenario = scenario.__name__
            seen |= {f"{stage.scenario}: {key}": value for key, value in scenario(stage)}
        stage.stop_worker()
    finally:
        stage.close()
    # Only now, when nothing more can come.
    for each in trace.read():
        if "/" in each["about"]:
            seen[each["about"]].append([each["what"], each["said"]])
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
