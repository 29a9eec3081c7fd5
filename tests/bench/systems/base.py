import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from django.core.management import call_command
from django.db import connection, transaction

MANAGE = [sys.executable, "-m", "django"]


class Mixed(NamedTuple):
    """A job of a mixed load."""

    handler: str
    n: int
    queue: str = "default"
    priority: int = 0


class System(ABC):
    """What a trial needs of a job queue. A job is a handler's name and a number."""

    worker: ClassVar[list[str]]
    # The FROM clause that finds the jobs that are "waiting", "running" and "done".
    rows: ClassVar[dict[str, str]]
    # What the names of its tables start with. Only we and the rival are weighed.
    table_prefix: ClassVar[str]

    def install(self) -> None:
        call_command("migrate", run_syncdb=True, verbosity=0)

    @abstractmethod
    def enqueue(self, handler: str, n: int) -> None: ...

    def enqueue_many(self, handler: str, jobs: range) -> None:
        with transaction.atomic():
            for n in jobs:
                self.enqueue(handler, n)

    def enqueue_mixed(self, jobs: Sequence[Mixed]) -> None:
        """Only we and the rival take the mixed loads."""
        raise NotImplementedError

    def enqueue_flows(self, count: int, inserts: bool) -> None:
        """Only systems that have steps take these."""
        raise NotImplementedError

    def count(self, state: str) -> int:
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT count(*) FROM {self.rows[state]}")
            return int(cursor.fetchone()[0])
