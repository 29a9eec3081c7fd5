"""Chooses what the operator does."""

from contextlib import suppress

from .. import language as op
from ..language import DAY, HOUR, Program, Settle
from ..reference.simulation import Simulation
from ..reference.state import Open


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
        (
            2 + 6 * (script.key == "debounce"),
            None,
            lambda: op.Enqueue(name, dice.randrange(2), delay=delay),
        ),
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
        self._try([op.Enqueue("a")], settle=0.8)
        for _ in range(dice.randint(2, 5)):
            self._try(self._help() if dice.chance(0.45) else self._meddle(), settle=0.65)
        for _ in range(3):
            self._try(self._help(), settle=0.6)
        if not self.actions:  # Its first run may already leave the promises, but does get that far.
            self.actions = (op.Enqueue("a"),)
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
        if dice.chance(0.15, "tenants"):
            return [op.Resize(dice.choice([2, 2, None]))]
        pairs = [(job, child) for job in queue.jobs.values() for child in job.awaited]
        if pairs and dice.chance(0.6):
            return self._come_between(*dice.choice(pairs))
        live = [job.script for job in queue.jobs.values() if job.state != "done"]
        script = dice.choice(live if live and dice.chance(0.75) else self.scripts)
        return [any_action(dice, self.scripts, script)]

    def _come_between(self, parent, child):
        """Something that tries who owns a child, or what its parent makes of its end."""
        dice, above, below = self.dice, parent.script.name, child.script.name
        ask = dice.choice([op.Enqueue(below, child.arg), op.Batch((below,), dice.randrange(2))])
        end = op.Cancel(above)
        if parent.script.key == "dedupe" and dice.chance(0.5):
            end = op.Enqueue(above, 1 - parent.arg, replace=True)
        if child.state == "dead":
            return [op.Mend(below), op.Replay(below)] if dice.chance(0.8) else [end]
        if child.script.key:
            return dice.choice([[ask, end], [end, ask], [end], [op.Cancel(below)]])
        return [dice.choice([end, op.Cancel(below)])]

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
