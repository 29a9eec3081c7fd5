"""Runs a program on a worker that is turned by hand, and has the model follow each start."""

import random
from datetime import UTC, datetime

from django_zmsched import Limit, Retry, enqueue_many, job
from django_zmsched.models import Job as Row
from django_zmsched.testing import FakeClock
from tests.support.hands import HandWorker

from .. import shrinking
from ..reference.state import Broken
from ..trial import Verdict, empty_the_tables
from .language import KINDS, LIMITS, PAGED, Cancel, End, Enqueue, Pass, Resize
from .reference import Job, Model

RETRY_AFTER = 30
_LIMITS = {
    name: Limit(name, key="{tenant}" if keyed else None, running=running, rate=rate and f"{rate}/m")
    for name, (keyed, running, rate) in LIMITS.items()
}
_retrying = set()


def _work(tenant, number):
    if number in _retrying:
        _retrying.remove(number)
        raise Retry(after=RETRY_AFTER)


def _declare(kind):
    limits = [_LIMITS[name] for name in KINDS[kind]]
    limits += [Limit("page", key="{number}", running=1)] * (kind == PAGED)
    return job(name=f"turns {kind}", attempts=99, limit=limits)(_work)


_JOBS = {kind: _declare(kind) for kind in KINDS}


class _Trial:
    def __init__(self, slots, clock):
        self.model, self.moves, self._clock = Model(slots), [], clock
        self._worker, self._running, self._ids = HandWorker([*_JOBS.values()], slots), {}, []

    def act(self, action):
        model = self.model
        self.moves.append(("act", action))
        self._pass(action.seconds if isinstance(action, Pass) else 1 / 64)
        match action:
            case Enqueue():
                enqueue_many(self._prepare(action) for _ in range(action.count))
            case End():
                running = model.those("running")
                chosen = random.Random(action.seed).sample(running, min(action.count, len(running)))
                for each in chosen:
                    _retrying.update([each.number] * action.retry)
                    model.end(each, "waiting" if action.retry else "done")
                    each.due = model.now + RETRY_AFTER
                self._worker.finish([self._running.pop(each) for each in chosen])
            case Cancel():
                own = [each for each in model.those("waiting") if each.tenant == action.tenant]
                for each in own[: action.count]:
                    Row.objects.get(pk=self._ids[each.number]).cancel()
                    model.end(each, "cancelled")
            case Resize():
                limit, key = _LIMITS[action.limit], action.tenant * LIMITS[action.limit][0]
                limit.set(key, running=action.running) if action.running else limit.unset(key)
                model.resize(action.limit, action.tenant, action.running)
        self._settle()

    def _pass(self, seconds):
        self._clock.advance(seconds)
        self.model.now += seconds

    def _prepare(self, action):
        number, key = len(self.model.jobs), action.tenant if action.is_fair else None
        due = self.model.now + action.delay
        self.model.jobs.append(Job(number, action.kind, action.tenant, key, action.priority, due))
        options = {"fair_key": key, "priority": action.priority, "delay": action.delay}
        prepared = _JOBS[action.kind].using(**options).prepare(action.tenant, number)
        self._ids.append(prepared.id)
        return prepared

    def _settle(self):
        while self._worker.service.housekeeping.do_all():
            pass
        while executions := self._worker.claim():
            for execution in executions:
                each = self.model.jobs[execution.arguments()["number"]]
                self.moves.append(("start", each))
                self.model.start(each)
                self._running[each] = execution
        self.model.rest()


def run(program):
    with FakeClock(datetime(2030, 1, 1, tzinfo=UTC)) as clock:
        trial, breach = _Trial(program.slots, clock), None
        try:
            for action in program.actions:
                trial.act(action)
        except Broken as error:
            breach = str(error)
    empty_the_tables()
    return Verdict(trial.moves, breach)


def shrink(program, verdict):
    return shrinking.by_actions(run, program, verdict)
