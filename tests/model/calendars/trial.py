"""Runs a program on a real scheduler under the fake clock, and tells the model of each run."""

from datetime import UTC, datetime, timedelta

from django_zmsched import DatabaseLeaseStore, Scheduler, Worker, job
from django_zmsched.models import Run, Schedule
from django_zmsched.store.schedules import cursors
from django_zmsched.testing import FakeClock

from .. import shrinking
from ..reference.state import Broken
from ..trial import Verdict, empty_the_tables
from .language import TOLERANCE, Action
from .reference import Model

ZERO, BEGINS = datetime(2030, 1, 1, tzinfo=UTC), 5


@job(name="calendar")
def _bill():
    pass


def _time(seconds):
    return None if seconds is None else ZERO + timedelta(seconds=seconds)


def _seconds(time):
    return int((time - ZERO).total_seconds())


class _Trial:
    def __init__(self, program, clock):
        self.model, self.moves, self._seen = Model(program, BEGINS), [], set()
        self._program, self._clock = program, clock
        self._name = self._save().name
        self.scheduler = Scheduler([_bill], leases=DatabaseLeaseStore())

    def _save(self):
        program, minutes = self._program, self._program.minutes
        rule, cron = f"FREQ=MINUTELY;INTERVAL={minutes}", f"*/{minutes} * * * *"
        return _bill.schedule(
            "c1",
            **({"rrule": rule} if program.is_rule else {"cron": cron}),
            starts_at=_time(program.starts_at),
            ends_at=_time(self.model.ends_at),
            overlap=program.overlap,
            catch_up=program.catch_up,
            tolerance=TOLERANCE,
        )

    def act(self, action):
        self.moves.append(("act", action))
        model = self.model
        match action.kind:
            case "pass":
                self._pass(action.seconds)
            case "tick":
                self._tick()
            case "finish":
                self._pass(10)  # A job that ends as it is enqueued would leave the order open.
                Worker([_bill]).run_once()
                model.unfinished = 0
            case "pause" | "resume":
                cursors.set_paused(self._name, action.kind == "pause")
                model.paused = action.kind == "pause"
            case "restart":
                self.scheduler.shutdown()
            case "run":
                cursors.request_run(self._name)
            case "end":
                model.ends_at = max(model.now + action.seconds, self._program.starts_at)
                model.moved_at = model.now
        if action.kind in ("save", "end"):
            self._save()
        self._tell()

    def _pass(self, seconds):
        self._clock.advance(seconds)
        self.model.pass_time(seconds)

    def _tick(self):
        self._pass(10)  # A schedule that waits is looked at again only after a second.
        self.scheduler.tick()
        self._tell()
        # One more look follows at once if the first has only put instants in line.
        self._pass(1), self.scheduler.tick(), self._tell()
        self.model.rest(Schedule.objects.get().ended)
        self._pass(9)

    def _tell(self):
        for run in Run.objects.order_by("id"):
            if (run.id, run.count) not in self._seen:
                self._seen.add((run.id, run.count))
                first, last = (
                    _seconds(run.scheduled_for),
                    _seconds(run.through or run.scheduled_for),
                )
                self.moves.append(("record", first, run.count, run.outcome, run.manual))
                if not run.manual:
                    self.model.record(first, last, run.count, run.outcome)
                if run.outcome == "enqueued":
                    self.model.start_job()

    def wind_up(self):
        """End the schedule and let all jobs finish, so that every instant has to have a fate."""
        self.act(Action("resume")), self.act(Action("end"))
        while True:
            self.act(Action("finish")), self.act(Action("tick"))
            if not self.model.unfinished:
                return


def run(program):
    with FakeClock(_time(BEGINS)) as clock:
        trial, breach = _Trial(program, clock), None
        try:
            for action in program.actions:
                trial.act(action)
            trial.wind_up()
        except Broken as error:
            breach = str(error)
        trial.scheduler.shutdown()
    Schedule.objects.all().delete(), Run.objects.all().delete()
    empty_the_tables()
    return Verdict(trial.moves, breach)


def shrink(program, verdict):
    return shrinking.by_actions(run, program, verdict)
