"""Runs one program in this thread, on a fake clock, and has the model follow each move."""

from datetime import UTC, datetime, timedelta
from itertools import count
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

from django.apps import apps
from django.db import connection, transaction

from django_zmsched import conf
from django_zmsched.declare import registry
from django_zmsched.execution.observers import Observers
from django_zmsched.models import Job, Replica
from django_zmsched.runtime.worker.service import WorkerService
from django_zmsched.store import replicas
from django_zmsched.testing import FakeClock
from tests.app.models import Effect

from . import tasks
from .language import MISSING, Crash, Freeze, Pass, Prune, Settle
from .reference.model import TICK, Model
from .reference.state import Broken, Open, require
from .site import Site, differences

#: No generated program needs nearly so many runs.
MOST_RUNS = 500


class Killed(KeyboardInterrupt):
    """A worker in the caller's thread lets this through, and stores nothing of the run."""


class Endless(KeyboardInterrupt):
    pass


class Verdict(NamedTuple):
    #: The moves that the model has followed, and the one that it could not.
    moves: list
    breach: str | None = None
    #: Why the model gave up following, if it did.
    left_open: str | None = None


@conf.cached
def _handlers():
    return registry.load([tasks])


class Recorder(tasks.Witness):
    """Plays the operator, and writes down every move."""

    def __init__(self, site, clock):
        self.moves, self._site, self._clock = [], site, clock
        self._numbers, self._met, self._deadlocks = count(), set(), set()
        self._running = None
        dead = Job.objects.filter(state="dead", reason="deadlocked")
        self._deadlocked = dead.values_list("pk", "finished_at")

    def saw(self, move, *details):
        self.moves.append((move, *details))

    def begin(self, job_id):
        self._between_runs()
        if job_id not in self._site.names:
            self._site.rows()
        self._clock.advance(TICK)
        self._running = next(self._numbers)
        if self._running > MOST_RUNS:
            raise Endless
        self.saw("begin", self._running, self._site.names[job_id])
        return self._running

    def called_back(self, batch):
        self._between_runs()
        self.saw("call_back", batch)

    def cleaned_up(self, job_id):
        self._between_runs()
        self.saw("clean_up", self._site.names[job_id])

    def _between_runs(self):
        if self._running is not None:
            self.saw("end", self._running)
        self._running = None
        self._look_for_deadlocks()

    def _look_for_deadlocks(self):
        """Which job of a cycle dies, and how soon, is for the product to choose."""
        found = set(self._deadlocked.all())
        for job_id, _ in sorted(found - self._deadlocks):
            self._site.rows()
            self.saw("deadlock", self._site.names[str(job_id)])
        self._deadlocks = found

    def meanwhile(self, number, place, actions):
        if place in self._met:
            return
        self._met.add(place)
        for action in actions:
            if isinstance(action, Crash):
                self.saw("lose", number)
                raise Killed
            if isinstance(action, Freeze):
                self.saw("lose", number)
                self._take_back(number)
            else:
                self.act(action)

    def _take_back(self, number):
        [name] = (move[2] for move in self.moves if move[:2] == ("begin", number))
        Job.objects.filter(pk=self._site.rows()[name].pk, state="running").update(replica="gone")
        replicas.reap()

    def act(self, action):
        if isinstance(action, Settle):
            return self._settle()
        self._clock.advance(TICK)
        if isinstance(action, Pass):
            self._clock.advance(action.seconds)
            return self.saw("act", action, None)
        before = self._site.rows()
        self.saw("act", action, self._site.act(action, before))
        if isinstance(action, Prune):
            self.saw("prune", sorted(before.keys() - self._site.rows().keys()))
        return self._look_for_deadlocks()

    def _settle(self):
        """In mid-run, a second worker runs other jobs while the first is still in its handler."""
        outer, self._running = self._running, None
        self._drain()
        self._between_runs()
        self._running = outer
        self.saw("rest", self._site.look(self._site.rows()))

    def _drain(self):
        try:
            WorkerService(_handlers(), Observers(self._failed)).run_inline()
        except Killed:
            # It takes a lease to tell, in which a worker that is in mid-run goes on beating.
            lease = conf.settings().lease
            self.act(Pass(lease))
            Replica.objects.update(expires_at=self._clock.now() + timedelta(seconds=lease))
            replicas.reap()
            self._drain()

    def _failed(self, name, due_at, error):
        if not isinstance(error, tasks.Planned):
            self.saw("remark", repr(error))


def record(program, before_each=lambda: None):
    """Returns the moves, and leaves nothing in the database."""
    clock = FakeClock(datetime(2030, 1, 1, tzinfo=UTC))
    with TemporaryDirectory() as folder, clock:
        recorder = Recorder(Site(program, folder), clock)
        with mock.patch.object(tasks, "witness", recorder):
            try:
                for action in program.actions:
                    before_each()
                    recorder.act(action)
            except (Exception, Endless) as error:
                recorder.saw("fault", repr(error))
    empty_the_tables()
    return recorder.moves


def empty_the_tables():
    """A rollback would be quicker, but jobs must commit as they do on a replica."""
    with transaction.atomic(), connection.cursor() as cursor:
        for model in [Effect, *apps.get_app_config("django_zmsched").get_models()]:
            cursor.execute(f"DELETE FROM {model._meta.db_table}")


def judge(program, moves):
    model = Model(program)
    for n, move in enumerate(moves, 1):
        try:
            _follow(model, *move)
        except Broken as breach:
            return Verdict(moves[:n], breach=str(breach))
        except Open as why:
            return Verdict(moves[:n], left_open=str(why))
    return Verdict(moves)


def _follow(model, move, *details):
    match move, details:
        case "act", [action, answer]:
            expected = model.act(action)
            require(answer == expected, f"{action} answered {answer}, and not {expected}")
        case "rest", [(jobs, effects)]:
            # Between `mark_done()` and the return, nothing is promised of reading the result.
            early = [name for name, job in model.queue.jobs.items() if job.finished and job.run]
            jobs = jobs | {name: (*jobs[name][:-1], MISSING) for name in early}
            found = list(differences(model.rest(), (jobs, effects)))
            require(not found, "\n".join(found))
        case "fault", [error]:
            raise Broken(f"the program ended in {error}")
        case "remark", _:
            pass
        case _:
            getattr(model, move)(*details)


def run(program, before_each=lambda: None):
    return judge(program, record(program, before_each))
