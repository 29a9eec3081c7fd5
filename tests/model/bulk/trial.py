"""Runs one program as real jobs, on a fake clock, and has the model follow each move."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count

from django.db import connection
from django.db.models import Q

from django_zmsched import Failed, GiveUp, batch, bulk_job, job
from django_zmsched.declare import registry
from django_zmsched.execution.observers import Observers
from django_zmsched.models import Job
from django_zmsched.runtime.worker.service import WorkerService
from django_zmsched.store import db, pruning, replicas
from django_zmsched.store.jobs import operations
from django_zmsched.testing import FakeClock
from tests.app.models import Effect
from tests.support.threads import in_thread

from .. import shrinking
from ..reference.state import Broken, require
from ..site import differences
from ..tasks import Planned
from ..trial import MOST_RUNS, Endless, Killed, Verdict, empty_the_tables
from . import language as the
from .reference import Model


class Recorder:
    """Plays the operator and the handlers, and writes down every move."""

    def __init__(self, declared, clock):
        self.moves, self._declared, self._clock = [], declared, clock
        #: By number: each item, each parent's action, and the id of the job that was made for it.
        self._items, self._plans, self._ids = {}, {}, {}
        self._runs, self._met, self._crashed = count(), set(), set()
        self._is_mended = self._has_lost = False
        self._bulk = bulk_job(
            lambda ctx, items: self._call(ctx, items),
            name="model bulk",
            size=declared.size,
            wait=declared.wait,
            group_by="{item[group]}" if declared.is_grouped else None,
            atomic=declared.atomic,
            attempts=declared.attempts,
            backoff=lambda attempt: the.BACKOFF,  # `Fixed` adds jitter.
            keep=declared.keep,
            dedupe_for=declared.dedupe_for,
        )
        self._parent = job(
            lambda ctx, n: self._gather(ctx, n), name="model parent", keep=declared.keep
        )
        self._callback = job(
            lambda ctx, n, which: self._call_back(ctx, n, which), name="model bulk callback"
        )
        self._handlers = registry.load([self._bulk, self._parent, self._callback])

    def saw(self, move, *details):
        self.moves.append((move, *details))

    def _number(self, id):
        return next(n for n, each in self._ids.items() if str(each) == str(id))

    def _rows(self):
        return {self._number(e.pk): e for e in Job.objects.exclude(name=self._callback.name)}

    # The operator.

    def act(self, action):
        if isinstance(action, the.Settle):
            self._settle()
        else:
            self.saw("act", action, self._act(action))

    def _act(self, action):
        """Return what the product answers."""
        match action:
            case the.Pass():
                self._clock.advance(action.seconds)
            case the.Mend():
                self._is_mended = True
            case the.Enqueue(item):
                sent = self._using(item, replace=action.replace or None).enqueue(_payload(item))
                if sent.created:
                    self._ids[item.n] = sent.pk
                return sent.created
            case the.Parent(n):
                self._plans[n], self._ids[n] = action, self._parent.enqueue(n).pk
            case the.Batch(n):
                ends = {end: self._callback.prepare(n, end) for end in ("then", "on_failure")}
                batch(self._prepare(action.items), **ends)
            case the.Prune():
                return self._prune()
            case _ if row := Job.objects.filter(pk=self._ids.get(action.n)).first():
                return _change(row, action)
        return None

    def _using(self, item, **options):
        self._items[item.n] = item
        return self._bulk.using(
            dedupe_key=item.key,
            delay=item.delay or None,
            priority=item.priority,
            metadata={"tenant": item.tenant} if item.tenant else {},
            **options,
        )

    def _prepare(self, items):
        prepared = {item.n: self._using(item).prepare(_payload(item)) for item in items}
        # A parent prepares its children in each run, and only those of the first become jobs.
        self._ids = {n: each.id for n, each in prepared.items()} | self._ids
        return [*prepared.values()]

    def _prune(self):
        before = self._rows()
        # The children of a parent that goes in one pass may stay until the next.
        while sum(pruning.prune()):
            pass
        return sorted(before.keys() - self._rows().keys())

    def _settle(self):
        while True:
            try:
                WorkerService(self._handlers, Observers(self._failed)).run_inline()
                break
            except Killed:
                replicas.reap()
        self._look_for_the_crashed()
        jobs = {n: self._standing(row) for n, row in self._rows().items()}
        effects = Counter(map(int, Effect.objects.values_list("key", flat=True)))
        self.saw("rest", (jobs, effects))

    def _standing(self, row):
        attempts = row.attempts if row.name == self._bulk.name else None
        result = row.result if row.state == "done" else None
        return row.state, row.reason * (row.state == "dead"), attempts, result

    def _failed(self, name, due_at, error):
        if not isinstance(error, Planned | GiveUp):
            self.saw("remark", repr(error))

    def _look_for_the_crashed(self):
        """Such an item dies when it is next claimed, and no handler sees that."""
        if self._has_lost:
            found = set(Job.objects.filter(reason="crashed").values_list("pk", "token"))
            for id, _ in sorted(found - self._crashed):
                self.saw("die_of_crashes", self._number(id))
            self._crashed = found

    # The handlers.

    def _begin_a_run(self):
        if next(self._runs) > MOST_RUNS:
            raise Endless
        self._look_for_the_crashed()

    def _call(self, ctx, payloads):
        self._begin_a_run()
        items = [self._items[each["n"]] for each in payloads]
        pairs = [*zip(items, ctx.items, strict=True)]
        self.saw("begin", [(self._number(c.job_id), item.n, c.attempt) for item, c in pairs])
        flaws = {item.n: self._flaw(item, own.attempt) for item, own in pairs}
        meanwhile = [a for item in items if item.n not in self._met for a in item.meanwhile]
        self._met.update(flaws)
        if the.Crash(early=True) in meanwhile:
            self._crash()

        failing = (the.FAILS, the.FAILS_ONCE, the.GIVES_UP)
        failures = {n: flaw == the.GIVES_UP for n, flaw in flaws.items() if flaw in failing}
        sound = [n for n in flaws if n not in failures]
        Effect.objects.bulk_create(Effect(key=str(n)) for n in sound)
        self.saw("write", sound)
        for action in meanwhile:
            self._interfere(action)

        found = set(flaws.values())
        if the.KILLS in found:
            self._crash()
        if found & {the.RAISES, the.RAISES_ONCE, the.ABANDONS}:
            self.saw("raise_", the.ABANDONS in found)
            raise _error(the.ABANDONS in found)
        self.saw("return_", failures)
        return [_error(failures[n]) if n in failures else the.result_for(n) for n in flaws]

    def _flaw(self, item, attempt):
        has_passed = item.flaw in (the.FAILS_ONCE, the.RAISES_ONCE) and attempt > 1
        return None if self._is_mended or has_passed else item.flaw

    def _interfere(self, action):
        if isinstance(action, the.Crash):
            self._crash()
        act = self._take_back if isinstance(action, the.Freeze) else lambda: self.act(action)
        if not self._declared.atomic:
            act()
        elif connection.vendor != "sqlite":  # There, an atomic handler holds the one write lock.
            in_thread(act).result(60)

    def _lose(self):
        self._has_lost = True
        self.saw("lose")

    def _crash(self):
        self._lose()
        raise Killed

    def _take_back(self):
        self._lose()
        Job.objects.filter(state="running").update(replica="gone")
        replicas.reap()

    def _gather(self, ctx, n):
        self._begin_a_run()
        self.saw("ask", n)
        children = self._prepare(self._plans[n].items)
        try:
            if len(children) == 1:
                results = [ctx.call("children", *children)]
            else:
                results = ctx.gather("children", children, return_exceptions=True)
        except Failed as error:
            results = [error]
        self.saw("answer", n, [None if isinstance(each, Failed) else each for each in results])
        if lingers := self._plans[n].lingers:
            ctx.sleep("linger", lingers)
        self.saw("leave", n)

    def _call_back(self, ctx, n, which):
        self._begin_a_run()
        self.saw("call_back", n, which, ctx.batch.jobs.count())


def _payload(item):
    return {"n": item.n, "group": item.group}


def _error(gives_up):
    return GiveUp("planned") if gives_up else Planned()


def _change(row, action):
    match action:
        case the.Cancel():
            return row.cancel()
        case the.Replay():
            return row.replay()
    return bool(operations.move(Q(pk=row.pk), db.now() + timedelta(seconds=action.seconds)))


def record(program):
    """Return the moves, and leave nothing in the database."""
    with FakeClock(datetime(2030, 1, 1, tzinfo=UTC)) as clock:
        recorder = Recorder(program.job, clock)
        try:
            for action in program.actions:
                recorder.act(action)
        except (Exception, Endless) as error:
            recorder.saw("fault", repr(error))
    empty_the_tables()
    return recorder.moves


def judge(program, moves):
    model = Model(program)
    for n, (move, *details) in enumerate(moves, 1):
        try:
            if move == "rest":
                found = list(differences(model.rest(), *details))
                require(not found, "\n".join(found))
            elif move != "remark":
                require(move != "fault", f"the program ended in {details}")
                getattr(model, move)(*details)
        except Broken as breach:
            return Verdict(moves[:n], breach=str(breach))
    return Verdict(moves)


def run(program):
    return judge(program, record(program))


def shrink(program, verdict):
    def is_whole(smaller):
        return "items=()" not in repr(smaller) and not any(
            isinstance(each, the.Enqueue) and each.replace and not each.item.key
            for each in shrinking.parts(smaller)
        )

    return shrinking.shrink(program, verdict, run=run, is_whole=is_whole)
