"""Checks the database and writes the banner, before `runscheduler` starts to work."""

import threading
import time
from collections.abc import Collection, Iterator
from datetime import datetime

from django.core.management import CommandError
from django.db import Error
from django.db.migrations.executor import MigrationExecutor

from .. import clock, compat, conf
from ..common import threads
from ..common.logs import logger
from ..common.values import suggestion
from ..declare import undiscovered
from ..declare.registry import Registry
from ..execution.runners import inline
from ..execution.runners.isolated import platforms
from ..models import Job, Schedule
from ..models.schedules import IN_CODE
from ..runtime.worker import crews
from ..store import connections, db
from ..triggers import dialect
from ..triggers.bounds import END


def require_tables() -> None:
    connection = db.connection()
    migrations = MigrationExecutor(connection)
    ours = migrations.loader.graph.leaf_nodes("django_zmsched")
    has_table = Job._meta.db_table in connection.introspection.table_names()
    if not has_table or migrations.migration_plan(ours):
        where = "" if db.alias() == "default" else f" --database {db.alias()}"
        raise CommandError(f"django_zmsched is not migrated. Run: manage.py migrate{where}")
    if why := db.vendor().unsupported(connection):
        raise CommandError(why)


class DatabaseCheck:
    """Waits for the database in a thread, so that signals and per-replica schedules still work."""

    def __init__(self) -> None:
        self.passed = False
        #: Maps the hash of each schedule defined in code to its next instant in the database.
        self.next_instants: dict[str, datetime] = {}
        self._failure: Exception | None = None
        self._tried = threading.Event()
        if inline.is_required():
            self._check()
        else:
            threads.run_once("start-up", self._keep_trying)
            self._tried.wait(5)

    def verify(self) -> bool:
        if self._failure:
            raise self._failure
        return self.passed

    def _check(self) -> None:
        require_tables()
        coded = db.rows(Schedule).filter(IN_CODE)
        self.next_instants, self.passed = dict(coded.values_list("fingerprint", "next_at")), True

    def _keep_trying(self) -> None:
        connection = connections.install("loop", conf.settings().lease)
        while not (self.passed or self._failure):
            try:
                with connections.guarded(connection):
                    self._check()
            except Error as error:
                if not self._tried.is_set():
                    logger.warning("Waiting for the database: %s", " ".join(str(error).split()))
                self._tried.set()
                time.sleep(0.5)
            except Exception as error:
                self._failure = error
            finally:
                compat.discard(connection)
        self._tried.set()


def schedule_lines(registry: Registry, stored: dict[str, datetime]) -> Iterator[str]:
    now = clock.current().now()
    yield "Schedules:" if registry.schedules else "Schedules: none in the code"
    width = max(map(len, registry.schedules), default=0)
    for name, spec in sorted(registry.schedules.items()):
        timing, next_at = spec.timing, stored.get(spec.fingerprint)
        if next_at is None or (not spec.definition.every and next_at < now):
            next_at = timing.after(now)
        when = f"next {timing.local(next_at).isoformat(' ', 'seconds')}"
        when = when if next_at < END else "ended"
        when = when if spec.definition.enabled else "disabled"
        yield f"  {name:{width}}  {timing}, {spec.runs}, {when}"


def job_lines(
    registry: Registry, queues: Collection[str] | None, concurrency: int | None
) -> Iterator[str]:
    specs = sorted(set(registry.jobs.values()), key=lambda spec: spec.name)
    yield "Jobs:" if specs else "Jobs: none"
    width = max((len(spec.name) for spec in specs), default=0)
    for spec in specs:
        yield f"  {spec.name:{width}}  queue {spec.queue}{', isolated' * spec.isolated}"
    declared = {spec.queue for spec in specs} | conf.settings().queues.keys()
    served = ", ".join(sorted(queues or declared)) or "default"
    sizes = " and ".join(map(_size_of, crews.shares(registry.jobs, concurrency)))
    yield f"Queues: {served}{'' if queues else ' and any other'}; {sizes} at a time"
    for pool in () if queues else {spec.handler.adapter.pool for spec in specs}:
        if pool:
            usual = ",".join(sorted(pool.usual_queues))
            yield (
                f"  Unlike a bare {pool.library} worker, this serves every queue. "
                f"For the same queues as that, say --queues {usual}"
            )
    for queue in sorted(set(queues or ()) - declared):
        yield f"  No job or setting names the queue {queue!r}{suggestion(queue, declared)}"


def _size_of(share: crews.Share) -> str:
    noun = f"{share.pool.library} task" if share.pool else "job"
    return f"{share.size} {noun}{'s' * (share.size > 1)}"


def warning_lines(registry: Registry) -> Iterator[str]:
    """Yield warnings about jobs and schedules that will not run, or not as the user may expect."""
    for miss in undiscovered.find(registry):
        yield f"Warning: {miss.what} {miss.remedy}"
    if conf.settings().eager:
        yield "Warning: EAGER is on, so a job runs where it is enqueued, unless claimed here first."
    for lack in [*platforms.lacks(registry.jobs), *registry.warnings]:
        yield f"Warning: {lack}"
    for name, spec in sorted(registry.schedules.items()):
        if spec.definition.cron:
            for surprise in dialect.parse(spec.definition.cron).uneven_steps():
                yield f"Warning: {name}: {surprise}"
