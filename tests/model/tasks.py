"""Runs a program's scripts as real jobs.

A program has a folder, since replicas must find it too. What may differ from run to run is a file
there: that a script is mended, or that something has failed its one time.
"""

import asyncio
import pickle
import time
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import product
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import transaction

from django_zmsched import Failed, Fixed, GiveUp, InvalidPayload, Limit, job
from tests.app.models import Effect

from .language import (
    ATTEMPTS,
    MAX_DELAY,
    MISSING,
    ONCE,
    Call,
    MarkDone,
    OnCancel,
    Race,
    Raise,
    Receive,
    Sleep,
    Step,
    Together,
    effect,
    place,
    walk,
)

#: Seconds that a slow step takes. It is enough for a quick one of another branch to overtake it.
SLOW = 0.005
LIMITS = {
    None: None,
    "running": Limit("model running", key="{folder}", running=1),
    "ordered": Limit("model ordered", key="{folder}", ordered=True),
}
SHARED = Limit("model shared", key="{folder}", running=1)


class Planned(Exception):
    """An error that the script asks for."""


class Witness:
    """Is told of each move. This one, for replicas, takes no notice."""

    def begin(self, job_id):
        """Returns a number for the run."""

    def saw(self, move, *details):
        pass

    def meanwhile(self, number, place, actions):
        pass

    def called_back(self, batch):
        pass

    def cleaned_up(self, job_id):
        pass


witness = Witness()


@lru_cache(1000)
def program_in(folder):
    return pickle.loads(Path(folder, "program").read_bytes())


def prepare(folder, name, arg, **options):
    script = program_in(folder).script(name)
    if script.key:
        options[f"{script.key}_key"] = f"{folder} {name}"
    if script.key == "debounce":
        options |= {"delay": options.get("delay") or 0, "max_delay": MAX_DELAY}
    options["fair_key"] = name if script.is_fair else None
    handler = HANDLERS[script.is_async, script.limit, script.shares]
    return handler.using(correlation_id=folder, **options), (folder, name, arg)


def prepared(folder, name, arg):
    handler, arguments = prepare(folder, name, arg)
    return handler.prepare(*arguments)


def result_of(row):
    try:
        return row.result if row.state == "done" else None
    except InvalidPayload:
        return MISSING


def note(folder, who, what):
    Effect.objects.create(key=folder, detail=f"{who}: {what}")


class Handler:
    """What the sync and the async form of a run have in common."""

    def __init__(self, ctx, folder, name, arg):
        self.ctx, self.folder, self.arg = ctx, folder, arg
        self.script = program_in(folder).script(name)
        self.number = witness.begin(str(ctx.job_id))

    def result(self, seen):
        return seen if self.script.storable else {7: object()}

    def fails(self, label, op):
        if op.fails != ONCE:
            return op.fails and not Path(self.folder, f"mended {self.script.name}").exists()
        with suppress(FileExistsError):
            Path(self.folder, f"failed {self.ctx.job_id} {label}").touch(exist_ok=False)
            return True
        return False

    def step_options(self, label, op, seen):
        def plain():
            witness.saw("enter", self.number, label)
            time.sleep(SLOW * op.slow)
            return work()

        async def overlapping():
            witness.saw("enter", self.number, label)
            await asyncio.sleep(SLOW)
            return await sync_to_async(work)()

        def work():
            note(self.folder, self.ctx.job_id, effect(label, seen))
            witness.meanwhile(self.number, place(self.script, label), op.meanwhile)
            witness.saw("leave", self.number, label)
            if self.fails(label, op):
                raise Planned
            return f"{label} of {self.arg}"

        function = overlapping if op.slow and not op.atomic else plain
        return {"function": function, "atomic": op.atomic, "throws": (Planned,) * op.throws}

    def mark_done(self, label, op, seen):
        with transaction.atomic():
            note(self.folder, self.ctx.job_id, effect(label, seen))
            self.ctx.mark_done()
        witness.saw("enter", self.number, label)
        time.sleep(SLOW)
        witness.meanwhile(self.number, place(self.script, label), op.meanwhile)
        witness.saw("leave", self.number, label)
        if op.raises:
            raise Planned

    def maybe_raise(self, label, op):
        witness.saw("reach", self.number, label)
        if self.fails(label, op):
            raise Planned if op.fails == ONCE else GiveUp("not mended")

    def children(self, op):
        inherits = [program_in(self.folder).script(name).inherits for name in op.scripts]
        pairs = zip(op.scripts, inherits, strict=True)
        return [prepared(self.folder, name, self.arg * passed) for name, passed in pairs]

    def clean_up(self, label, op):
        witness.saw("reach", self.number, label)
        kept = clean_up.prepare(self.folder, str(self.ctx.job_id), f"undo {label} of {self.arg}")
        return op.name, None if op.withdraws else kept

    @contextmanager
    def waiting(self, label):
        witness.saw("reach", self.number, label)
        try:
            yield
        except (Failed, TimeoutError):
            witness.saw("answer", self.number, label)
            raise
        witness.saw("answer", self.number, label)


def caught(op, error):
    """The answer for an error that the script catches. Any other is raised again."""
    match op, error:
        case Step(catch=True), Failed():
            return "threw"
        case Receive(catch=True), TimeoutError():
            return "timed out"
        case Call(failure="caught" | "listed"), Failed():
            return f"{error.job.payload['name']} failed"
    raise error


def listed(op, results):
    return [caught(op, each) if isinstance(each, Failed) else each for each in results]


class Sync(Handler):
    def run(self):
        seen, answer = [self.arg], None
        calls = walk(self.script.body, seen)
        with suppress(StopIteration):
            while True:
                label, op = calls.send(answer)
                try:
                    answer = self.do(label, op, seen)
                except (Failed, TimeoutError) as error:
                    answer = caught(op, error)
        return self.result(seen)

    def do(self, label, op, seen):
        match op:
            case Step():
                return self.ctx.step(op.name, **self.step_options(label, op, seen))
            case Raise():
                return self.maybe_raise(label, op)
            case MarkDone():
                return self.mark_done(label, op, seen)
            case OnCancel():
                return self.ctx.on_cancel(*self.clean_up(label, op))
        with self.waiting(label):
            return self.wait(op)

    def wait(self, op):
        match op:
            case Sleep():
                return self.ctx.sleep(op.name, op.seconds)
            case Receive(names=[name]):
                return [name, self.ctx.receive(name, op.timeout)]
            case Receive():
                return [*self.ctx.receive_any(*op.names, timeout=op.timeout)]
            case Call(scripts=[_], failure="raised" | "caught"):
                return [self.ctx.call(op.name, *self.children(op))]
        lists = op.failure == "listed"
        return listed(op, self.ctx.gather(op.name, self.children(op), return_exceptions=lists))


class Async(Handler):
    async def run(self):
        return self.result(await self.branch(self.script.body, [self.arg]))

    async def branch(self, body, seen, prefix=""):
        calls, answer = walk(body, seen, prefix), None
        with suppress(StopIteration):
            while True:
                label, op = calls.send(answer)
                try:
                    answer = await self.do(label, op, seen)
                except (Failed, TimeoutError) as error:
                    answer = caught(op, error)
        return seen

    async def do(self, label, op, seen):
        match op:
            case Step():
                return await self.ctx.astep(op.name, **self.step_options(label, op, seen))
            case Raise():
                return self.maybe_raise(label, op)
            case MarkDone():
                return await sync_to_async(self.mark_done)(label, op, seen)
            case OnCancel():
                return await self.ctx.aon_cancel(*self.clean_up(label, op))
            case Together():
                return await self.together(label, op)
        with self.waiting(label):
            return await (self.race(op) if isinstance(op, Race) else self.wait(op))

    async def wait(self, op):
        match op:
            case Sleep():
                return await self.ctx.asleep(op.name, op.seconds)
            case Receive(names=[name]):
                return [name, await self.ctx.areceive(name, op.timeout)]
            case Receive():
                return [*await self.ctx.areceive_any(*op.names, timeout=op.timeout)]
            case Call(scripts=[_], failure="raised" | "caught"):
                return [await self.ctx.acall(op.name, *self.children(op))]
        lists = op.failure == "listed"
        results = await self.ctx.agather(op.name, self.children(op), return_exceptions=lists)
        return listed(op, results)

    async def race(self, op):
        tasks = [asyncio.create_task(self.wait(each)) for each in op.waits]
        done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        winner = min(done, key=tasks.index)
        return [tasks.index(winner), winner.result()]

    async def together(self, label, op):
        """The order in which the branches end is open, but must be the same in each run."""
        order = []

        async def fork(n, body):
            seen = await self.branch(body, [self.arg], f"{label}.task{n}.")
            order.append(n)
            return seen

        forks = (fork(*each) for each in enumerate(op.bodies))
        answers = await asyncio.gather(*forks, return_exceptions=op.patient)
        for error in (each for each in answers if isinstance(each, BaseException)):
            raise error
        if await self.ctx.astep(f"order {label}", order.copy) != order:
            await sync_to_async(note)(self.folder, self.ctx.job_id, f"{label} in another order")
        return answers


def run_sync(ctx, folder, name, arg):
    return Sync(ctx, folder, name, arg).run()


async def run_async(ctx, folder, name, arg):
    return await (await sync_to_async(Async)(ctx, folder, name, arg)).run()


def _declare(is_async, limit, shares):
    name = f"model {'async' if is_async else 'sync'} {limit or 'free'}{' shared' * shares}"
    limits = [*filter(None, [LIMITS[limit], shares and SHARED])]
    declare = job(name=name, attempts=ATTEMPTS, backoff=Fixed(0), limit=limits)
    return declare(run_async if is_async else run_sync)


HANDLERS = {each: _declare(*each) for each in product((False, True), LIMITS, (False, True))}
# A replica finds jobs among a module's names.
globals().update({each.name: each for each in HANDLERS.values()})


@job(name="model callback", atomic=True)
def callback(ctx, folder, number, which):
    witness.called_back(number)
    members = [[each.payload["name"], each.state, result_of(each)] for each in ctx.batch.jobs]
    note(folder, f"batch {number}", effect(which, members))


@job(name="model clean-up", atomic=True)
def clean_up(folder, workflow, what):
    witness.cleaned_up(workflow)
    note(folder, workflow, what)
