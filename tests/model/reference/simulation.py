"""Plays a program on the model alone, in one of the orders that are allowed."""

import random
from collections import defaultdict
from itertools import count

from ..language import Crash, Freeze, MarkDone, Settle, Step, place
from . import limits, waits
from .model import Model


class Simulation:
    def __init__(self, program, seed=0):
        self.model, chance = Model(program), random.Random(seed)
        #: How the jobs stood at each of the program's `Settle`s.
        self.rests = []
        self._chance, self._numbers, self._met = chance, count(), set()
        # Each job keeps its haste for a while, so that some get far ahead of others.
        self._haste = defaultdict(lambda: chance.random() ** 8)
        for action in program.actions:
            self.act(action)

    def act(self, action):
        if isinstance(action, Settle):
            self._settle()
            self.rests.append(self.model.rest())
        else:
            self.model.act(action)

    def _settle(self):
        model, queue, runs = self.model, self.model.queue, {}
        self._haste.clear()
        while True:
            while queue.owed_clean_ups:
                model.clean_up(queue.owed_clean_ups[0])
            for number in model.owed_callbacks():
                model.call_back(number)
            if stuck := limits.deadlocked(queue):
                model.deadlock(self._chance.choice(stuck).name)
            elif able := [*dict.fromkeys([*runs, *filter(model.can_begin, queue.unfinished())])]:
                [job] = self._chance.choices(able, [self._haste[each] for each in able])
                if job not in runs:
                    runs[job] = next(self._numbers)
                    model.begin(runs[job], job.name)
                elif not self._move(runs[job], job):
                    model.end(runs.pop(job))
            else:
                return

    def _move(self, number, job):
        """Returns whether the run can go on."""
        model = self.model
        # After a branch has raised, its siblings may get a little further.
        if not job.run or (job.run.raised and self._chance.random() < 0.5):
            return False
        tips = [tip for tip in job.main.tips() if tip not in job.run.raised]
        tips = [tip for tip in tips if not tip.waits or waits.ended(model.queue, job, tip.waits)]
        if not tips:
            return False
        tip = self._chance.choice(tips)
        label, op, run = tip.label, tip.op, job.run
        if isinstance(op, Step | MarkDone):
            model.enter(number, label)
            self._meanwhile(number, job, label, op)
            model.leave(number, label)
        else:
            (model.answer if tip.waits else model.reach)(number, label)
        return not (run.void or isinstance(op, MarkDone))

    def _meanwhile(self, number, job, label, op):
        if place(job.script, label) in self._met:
            return
        self._met.add(place(job.script, label))
        for action in op.meanwhile:
            if isinstance(action, Crash | Freeze):
                self.model.lose(number)
            elif isinstance(action, Settle):
                self._settle()
            else:
                self.model.act(action)
