"""The servers and databases of one benchmark run, and the way to run a trial on them."""

import copy
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg

from tests.bench.systems import BACKLOGS, OURS
from tests.support.servers import Postgres, Redis


class TrialError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    """The benchmark project, set up for one system on one database."""

    system: str
    database: str
    env: Mapping[str, str] = field(default_factory=dict)

    def using(self, **env: str) -> "Site":
        return replace(self, env={**self.env, **env})

    def run(self, trial: str, **arguments: object) -> Any:
        """Call a function of the `trials` package in a new process, and return its result."""
        with tempfile.TemporaryDirectory(prefix="zmsched-trial-") as name:
            directory = Path(name).resolve()
            result, log = directory / "result", directory / "log"
            env = {
                **os.environ,
                "DJANGO_SETTINGS_MODULE": "tests.bench.project.settings",
                "BENCH_SYSTEM": self.system,
                "BENCH_DATABASE": self.database,
                "BENCH_LEDGER": str(directory / "ledger"),
                **self.env,
            }
            command = [sys.executable, "-m", "tests.bench.trials", trial, json.dumps(arguments)]
            with log.open("wb") as output:
                process = subprocess.run(
                    [*command, result], env=env, stdout=output, stderr=output, check=False
                )
            if process.returncode != 0:
                tail = log.read_text(errors="replace")[-5000:]
                raise TrialError(f"{trial} failed for {self.system}:\n{tail}")
            return json.loads(result.read_text())


@dataclass
class Lab:
    cleanup: ExitStack
    systems: list[str]
    scale: float
    chart: Path
    chosen_rounds: int | None
    #: How many jobs pass under an old snapshot, if not the scenario's own count.
    passed: int | None = None
    _templates: set[str] = field(default_factory=set)
    _shared: dict[object, Any] = field(default_factory=dict)
    _serial: Iterator[int] = field(default_factory=itertools.count)

    @cached_property
    def postgres(self) -> Postgres:
        return self.cleanup.enter_context(Postgres(durable=True))

    @cached_property
    def redis(self) -> Redis:
        return self.cleanup.enter_context(Redis())

    def reduced(self, scale: float, rounds: int) -> "Lab":
        """Return a lab on the same server, with smaller counts and another default of rounds."""
        other = copy.copy(self)
        other.postgres = self.postgres
        other.scale, other.chosen_rounds = self.scale * scale, self.chosen_rounds or rounds
        return other

    def rounds(self, default: int = 3) -> range:
        return range(self.chosen_rounds or default)

    def size(self, count: int) -> int:
        return max(round(count * self.scale), min(count, 10))

    def backlog(self, handler: str = "noop", system: str = OURS) -> int:
        return self.size(BACKLOGS[system][handler])

    def shared(self, make: Callable[["Lab"], Any]) -> Any:
        """Something slow to make that several scenarios need."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def run(self, trial: str, system: str = OURS, **arguments: object) -> Any:
        with self.site(system) as site:
            return site.run(trial, **arguments)

    @contextmanager
    def site(self, system: str = OURS) -> Iterator[Site]:
        """A new PostgreSQL database with the system's tables, empty."""
        if system not in self._templates:
            self._execute(f'DROP DATABASE IF EXISTS "{system}-template"')
            self._execute(f'CREATE DATABASE "{system}-template"')
            self._site(system, f"{system}-template").run("common.install")
            self._templates.add(system)
        name = f"trial_{next(self._serial)}"
        self._execute(f'CREATE DATABASE {name} TEMPLATE "{system}-template"')
        try:
            yield self._site(system, name)
        finally:
            self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _site(self, system: str, database: str) -> Site:
        site = Site(system, f"{self.postgres.url.rpartition('/')[0]}/{database}")
        return site.using(BENCH_REDIS=self.redis.url) if system == "celery" else site

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            connection.execute(statement)
