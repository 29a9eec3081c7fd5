"""Real `manage.py` processes on the test database."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from .waiting import until

ROOT = Path(__file__).resolve().parents[2]
QUICK = {"LEASE": 3, "GRACE": 2, "POLL_INTERVAL": 0.1, "RESUME_AFTER": 0.5}
_KEYS = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT", "OPTIONS")


def database_of(connection, **changes):
    return {**{key: connection.settings_dict[key] for key in _KEYS}, **changes}


class Process:
    def __init__(self, arguments, log, settings, env=None, prelude="", under=()):
        """`prelude` is Python to run first, and `under` a command that is to start Python."""
        self._log = log
        program = (
            f"{prelude}\nfrom django.core.management import execute_from_command_line as m; m()"
        )
        entry = ["-c", program] if prelude else ["-m", "django"]
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                [*under, sys.executable, "-u", *entry, *arguments],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={
                    **os.environ,
                    "PYTHONDONTWRITEBYTECODE": "",  # Or each process would compile it all again.
                    "DJANGO_SETTINGS_MODULE": "tests.settings",
                    "TEST_SETTINGS": json.dumps(settings),
                    **(env or {}),
                },
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def says(self, text):
        until(lambda: text in self.output, explain=lambda: self.output)

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Fleet:
    def __init__(self, folder, database):
        self._folder, self.database = folder, database
        self.processes = []

    def manage(
        self, *arguments, zmsched=None, database=None, env=None, prelude="", under=(), **settings
    ):
        """Start a management command. Other keywords are Django settings."""
        settings = {
            "DATABASES": {"default": database or self.database},
            "ZMSCHED": {**QUICK, **(zmsched or {})},
            **settings,
        }
        log = self._folder / f"process-{len(self.processes)}.log"
        self.processes.append(process := Process(arguments, log, settings, env, prelude, under))
        return process

    def start(self, *flags, **options):
        return self.manage("runscheduler", *flags, **options)

    def kill(self):
        for process in self.processes:
            process.kill()

    def close(self):
        self.kill()
        for process in self.processes:
            print(f"--- process {process.pid} ---\n{process.output[-6000:]}")
