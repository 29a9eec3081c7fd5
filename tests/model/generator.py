"""Makes a program from a seed."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import count

from . import language as op
from .language import DAY, HOUR, ONCE, UNTIL_MENDED, Program, Script, Settle
from .reference.simulation import Simulation
from .reference.state import Open

FEATURES = (
    *("async", "keys", "limits", "failures", "waits", "children"),
    *("batches", "endings", "mid-run", "cycles", "ages"),
)
#: On replicas the clock is real, and nothing can be timed to the middle of a run.
ON_REPLICAS = frozenset(FEATURES) - {"mid-run", "ages"}


def generate(seed, *, for_replicas=False):
    dice = Dice(seed)
    # A program has only some of the features, so that those meet each other more often.
    features = {each for each in FEATURES if dice.chance(0.85 if each == "children" else 0.55)}
    dice.features = features & ON_REPLICAS if for_replicas else features
    return Operator(dice, Author(dice).scripts(), for_replicas).program()


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.features, self.values = set(), count(1)

    def chance(self, odds, feature=None):
        return (feature is None or feature in self.features) and self.random() < odds

    def pick(self, *choices):
        """Each choice is a weight, the feature that it needs, and a function that makes it."""
        able = [each for each in choices if each[1] is None or each[1] in self.features]
        [(_, _, make)] = self.choices(able, [weight for weight, _, _ in able])
        return make()


class Author:
    """Writes the scripts. A script calls later ones, or now and then an earlier one by its key."""

    def __init__(self, dice):
        self.dice, self._called, self._crashes = dice, set(), 0
        self.heads = [self._head(name) for name in "abcde"[: dice.randint(2, 5)]]

    def scripts(self):
        return tuple(self._script(head) for head in self.heads)

    def _head(self, name):
        dice = self.dice
        key = dice.choice(["dedupe", "dedupe", "coalesce"]) if dice.chance(0.7, "keys") else None
        limit = (
            dice.choice(["ordered", "ordered", "running"]) if dice.chance(0.5, "limits") else None
        )
        return Script(
            name,
            is_async=dice.chance(0.6, "async"),
            key="dedupe" if name == "a" else key,
            limit=limit,
            inherits=dice.chance(0.5),
            storable=not dice.chance(0.15, "endings"),
        )

    def _script(self, head):
        self.head, dice = head, self.dice
        body = self._body(dice.randint(2, 4) if head.name == "a" else dice.randint(1, 3))
        if dice.chance(0.3, "endings"):
            meanwhile = self._meanwhile(0.7, may_freeze=False)
            body += (op.MarkDone(dice.chance(0.25), meanwhile),)
        return replace(head, body=body)

    def _body(self, length, depth=0, task=""):
        """`task` tells apart the events of branches, since it is open which would get one."""
        return tuple(self._op(depth, task) for _ in range(length))

    def _op(self, depth, task):
        dice, nests = self.dice, depth < 2
        forks = self.head.is_async * nests

        def body():
            return self._body(dice.randint(1, 2), depth + 1, task)

        return dice.pick(
            (4, None, lambda: self._step(task)),
            (1.5, "failures", lambda: op.Raise(ONCE if task else self._failure())),
            (1.5, "waits", self._sleep),
            (2.5, "waits", lambda: self._receive(task)),
            (5 / (depth + 1), "children", lambda: self._call(task) or self._step(task)),
            (0.7 * nests, None, lambda: op.Loop(2, body())),
            (0.7 * nests, None, lambda: op.If(body(), body())),
            (4 * forks / (4 * depth + 1), None, lambda: self._together(depth, task)),
            (2 * forks, "waits", lambda: self._race(task)),
        )

    def _failure(self):
        return self.dice.choice([ONCE, UNTIL_MENDED, UNTIL_MENDED])

    def _step(self, task):
        dice = self.dice
        step = op.Step(dice.choice(["look", "charge"]), atomic=dice.chance(0.4))
        if dice.chance(0.3, "failures"):
            throws = dice.chance(0.5)
            catch = throws and (bool(task) or dice.chance(0.5))
            fails = ONCE if task and not throws else self._failure()
            step = replace(step, fails=fails, throws=throws, catch=catch)
        if task:
            return replace(step, slow=dice.chance(0.4))
        if step.atomic:  # Whatever else happened in it would be part of its transaction.
            return replace(step, meanwhile=self._crash() if dice.chance(0.2, "mid-run") else ())
        return replace(step, meanwhile=self._meanwhile(0.6))

    def _sleep(self):
        return op.Sleep("nap", self.dice.choice([0, HOUR, HOUR, 5 * HOUR]))

    def _receive(self, task):
        dice = self.dice
        names = dice.sample([f"x{task}", f"y{task}"], 2 if dice.chance(0.3) else 1)
        timeout = dice.choice([None, 2 * HOUR])
        return op.Receive(tuple(names), timeout, not (timeout and dice.chance(0.3, "failures")))

    def _call(self, task):
        dice, scripts = self.dice, []
        for _ in range(dice.choice([1, 1, 2, 3])):
            if able := [each.name for each in self.heads if self._may_call(each)]:
                scripts.append(dice.choice(able))
                self._called.add(scripts[-1])
        failure = dice.choice(["raised"] * (1 if task else 4) + ["caught", "listed"])
        return op.Call("work", tuple(scripts), failure) if scripts else None

    def _may_call(self, child):
        if child.limit == self.head.limit == "ordered" and not self.dice.chance(0.1):
            return False
        if child.name <= self.head.name:
            is_other = child.key == "dedupe" and child is not self.head
            return is_other and self.dice.chance(0.15, "cycles")
        # Jobs of one script are told apart by their order, which is open between branches.
        return child.key or child.name not in self._called

    def _together(self, depth, task):
        dice = self.dice
        tasks = [f"{task}{n}" for n in range(dice.choice([2, 2, 3]))]
        if dice.chance(0.6):
            bodies = (self._body(dice.randint(1, 3 - depth), depth + 1, each) for each in tasks)
            return op.Together(tuple(bodies))
        # Steps alone, whose names are most likely to be mixed up.
        bodies = [[self._step(each), self._step(each)] for each in tasks]
        stumbles = not any(step.fails for body in bodies for step in body) and dice.chance(0.7)
        if stumbles:
            dice.choice(bodies).insert(1, op.Raise(ONCE))
        return op.Together(tuple(map(tuple, bodies)), stumbles and not task and dice.chance(0.5))

    def _race(self, task):
        dice = self.dice
        waits = [op.Receive((f"{name}{task}",)) for name in "xy"]
        waits += [op.Sleep("nap", dice.choice([HOUR, 5 * HOUR]))]
        if dice.chance(0.3, "children") and (call := self._call(task)):
            waits.append(replace(call, failure="listed"))
        return op.Race(tuple(dice.sample(waits, dice.choice([2, 2, 3]))))

    def _crash(self, kind=op.Crash):
        """Few, since a job that is lost again and again is rightly dead."""
        if self._crashes == 2 or (self.head.is_async and kind is op.Crash):
            return ()
        self._crashes += 1
        return (kind(),)

    def _meanwhile(self, odds, *, may_freeze=True):
        dice = self.dice
        if not dice.chance(odds, "mid-run"):
            return ()
        if dice.chance(0.25):
            return self._crash()
        if may_freeze and dice.chance(0.2):
            actions = self._crash(op.Freeze)
        else:
            targets = [dice.choice([self.head, *self.heads]) for _ in range(dice.randint(0, 2))]
            actions = tuple(any_action(dice, self.heads, each) for each in targets)
        # A second worker cannot run inside the event loop of the first.
        return actions + (Settle(),) * (not self.head.is_async and dice.chance(0.6))


def any_action(dice, scripts, script):
    name, keyed = script.name, script.key == "dedupe"
    delay = dice.choice([0, 0, 0, 3 * HOUR])

    def batch():
        members = dice.choices([each.name for each in scripts], k=dice.randint(0, 3))
        return op.Batch(tuple(members), dice.randrange(2))

    return dice.pick(
        (1, "waits", lambda: op.Send(name, dice.choice("xy"), next(dice.values))),
        (2, None, lambda: op.Move(name, dice.choice([0, 3 * HOUR]))),
        (2, None, lambda: op.Cancel(name)),
        (0.5, None, lambda: op.Replay(name)),
        (1, None, lambda: op.RunNow(name)),
        (2, None, lambda: op.Enqueue(name, dice.randrange(2), delay=delay)),
        (3 * keyed, None, lambda: op.Enqueue(name, dice.randrange(2), replace=True, delay=delay)),
        (3, "batches", batch),
    )


class Operator:
    """Chooses actions with an eye on the model, so that most of them meet a job that they fit."""

    def __init__(self, dice, scripts, for_replicas):
        self.dice, self.scripts, self.for_replicas = dice, scripts, for_replicas
        self.actions, self.simulation = (), Simulation(Program(scripts))

    def program(self):
        dice = self.dice
        self._try([op.Enqueue("a")], settle=0.7)
        for _ in range(dice.randint(2, 5)):
            self._try(self._help() if dice.chance(0.45) else self._meddle(), settle=0.65)
        for _ in range(3):
            self._try(self._help(), settle=0.6)
        if self.actions[-1:] != (Settle(),):
            self.actions += (Settle(),)
        return Program(self.scripts, self.actions)

    def _try(self, actions, settle):
        """Actions that lead to where nothing is promised are left out."""
        if actions and (self.for_replicas or self.dice.chance(settle)):
            actions = [*actions, Settle()]
        with suppress(Open):
            for action in actions:
                self.simulation.act(action)
            self.actions += tuple(actions)
            return
        self.simulation = Simulation(Program(self.scripts, self.actions))

    def _meddle(self):
        dice, queue = self.dice, self.simulation.model.queue
        if dice.chance(0.2, "ages"):
            return [op.Pass(dice.choice([8, 100]) * DAY), op.Prune()]
        live = [job.script for job in queue.jobs.values() if job.state != "done"]
        script = dice.choice(live if live and dice.chance(0.75) else self.scripts)
        return [any_action(dice, self.scripts, script)]

    def _help(self):
        """Something that lets a job go on."""
        queue = self.simulation.model.queue
        newest = filter(None, (queue.newest(each.name) for each in self.scripts))
        remedies = [each for job in newest for each in self._remedies(queue, job)]
        return self.dice.choice(remedies) if remedies else []

    def _remedies(self, queue, job):
        dice, name = self.dice, job.script.name
        mend = [op.Mend(each.name) for each in self.scripts if dice.chance(0.85)]
        if job.state == "dead":
            yield [*mend, op.Replay(name)]
        if job.state in ("dead", "cancelled") and job.script.key == "dedupe":
            yield [*mend, op.Enqueue(name, dice.choice([job.arg, 1 - job.arg]), replace=True)]
        if job.finished:
            return
        for wait in job.waits:
            for event in getattr(wait.op, "names", ()):
                yield [op.Send(name, event, next(dice.values), twice=dice.chance(0.2))]
        if job.due > queue.now or any(wait.ends_at for wait in job.waits):
            passing = [] if self.for_replicas else [op.Pass(1.3 * HOUR), op.Pass(5.7 * HOUR)] * 2
            yield [dice.choice([op.Move(name, 0), op.RunNow(name), *passing])]
