"""The moves that jobs can make. Each method takes one, or raises `Broken` if it is not allowed."""

from collections import Counter

from ..language import (
    ATTEMPTS,
    MISSING,
    ONCE,
    Call,
    MarkDone,
    Mend,
    OnCancel,
    Prune,
    Race,
    Raise,
    Together,
    effect,
)
from . import actions, limits, waits
from .queue import Queue
from .state import Open, Run, require

#: Each run and each action takes this long, so that one thing is plainly before another.
TICK = 1 / 64


class Model:
    def __init__(self, program):
        self.queue, self.effects = Queue(program), Counter()
        self._runs, self._mended, self._failed_once = {}, set(), set()

    # A run, which the caller knows by a number of its choice.

    def begin(self, number, name):
        self.queue.now += TICK
        job = self.queue.jobs.get(name)
        require(job, f"{name} ran, and there should be no such job")
        require(job.state == "pending", f"{name} ran while it was {job.state}")
        require(job.due <= self.queue.now, f"{name} ran before it was due")
        ahead = limits.in_the_way(self.queue, job)
        require(not ahead, f"{name} ran though its limit puts {ahead} first")
        require(name not in self.queue.owed_clean_ups, f"{name} ran before its clean-ups")
        self.queue.release_key(job)
        job.run = self._runs[number] = Run(job)
        job.state, job.suspended, job.blurred = "running", False, False
        job.holds_line = bool(job.script.line)

    def reach(self, number, label):
        """The handler comes to a wait or a `Raise`. One that it has come to before is no move."""
        run, tip = self._find(number, label)
        if not tip or tip.waits:
            return
        ops = tip.op.waits if isinstance(tip.op, Race) else [tip.op]
        if isinstance(tip.op, Raise):
            if self._fails(run.job, label, tip.op):
                self._raise(run, tip, fatal=tip.op.fails != ONCE)
            else:
                tip.go_on(None)
        elif isinstance(tip.op, OnCancel):
            kept = f"undo {label} of {run.job.arg}"
            run.job.clean_ups[tip.op.name] = None if tip.op.withdraws else kept
            run.job.checkpoint()
            tip.go_on(None)
        elif any(waits.is_refused(self.queue, run.job, op) for op in ops):
            if len(ops) > 1:
                raise Open("one wait of a race was refused")
            self._raise(run, tip, fatal=True)
        else:
            tip.waits = [waits.begin(self.queue, run.job, op) for op in ops]
            run.opened += tip.waits
            run.job.checkpoint(sure=tip is run.job.main)

    def answer(self, number, label):
        """A wait returns, or raises its failure."""
        run, tip = self._find(number, label)
        if not tip or tip in run.raised:
            return
        job = run.job
        require(waits.ended(self.queue, job, tip.waits), f"{job}'s wait {label} ended too soon")
        wait = waits.winner(self.queue, job, tip.waits)
        job.checkpoint()
        try:
            answer = waits.answer(job, wait)
        except waits.Uncaught:
            self._raise(run, tip, fatal=True)
            if not wait.children:
                tip.waits = []  # After a replay, a timeout begins again.
        else:
            tip.go_on([tip.waits.index(wait), answer] if isinstance(tip.op, Race) else answer)

    def enter(self, number, label):
        """A step's function is called, or `mark_done()` has committed."""
        run, tip = self._find(number, label)
        require(not run.void, f"{run.job} began step {label} after it had lost its claim")
        require(tip, f"{run.job} ran step {label} again, or out of turn")
        if isinstance(tip.op, MarkDone):
            self.queue.finish(run.job, "done")
            run.job.result = MISSING
        if isinstance(tip.op, MarkDone) or not tip.op.atomic:
            self.effects[run.job.name, effect(label, tip.seen)] += 1

    def leave(self, number, label):
        """A step's function returns or raises."""
        run, tip = self._find(number, label)
        if not tip:  # The claim is gone, but a step that fails once has had its one time.
            self._failed_once.add((run.job.name, label))
            return
        job, op = run.job, tip.op
        if isinstance(op, MarkDone):
            if not op.raises:
                tip.go_on(None)
        elif not self._fails(job, label, op):
            if op.atomic:
                self.effects[job.name, effect(label, tip.seen)] += 1
            job.checkpoint()
            tip.go_on(f"{label} of {job.arg}")
        elif op.throws and op.catch:
            job.checkpoint()
            tip.go_on("threw")
        else:
            self._raise(run, tip, fatal=op.throws)

    def end(self, number):
        """The run's outcome is stored."""
        run = self._runs[number]
        if run.void:
            return
        job, tips = run.job, run.job.main.tips()
        job.run = None
        if not tips:
            job.result = job.main.seen if job.script.storable else MISSING
            self.queue.finish(job, "done")
        elif run.raised:
            self._fail(run, [wait for tip in tips if tip not in run.raised for wait in tip.waits])
        elif not job.finished:
            idle = [tip.label for tip in tips if not tip.waits]
            require(not idle, f"{job} stopped before {idle}, for no reason")
            job.state, job.suspended, job.doubted = "pending", True, 0

    def lose(self, number):
        """The run's replica is taken for dead. That spends no attempt."""
        run = self._runs[number]
        if not run.void:
            run.job.run = None
            run.job.state = "done" if run.job.finished else "pending"

    # What happens between runs.

    def act(self, action):
        self.queue.now += TICK
        if isinstance(action, Mend):
            return self._mended.add(action.script)
        return None if isinstance(action, Prune) else actions.act(self.queue, action)

    def call_back(self, number):
        batch = self.queue.batches[number]
        require(not batch.called, f"batch {number} called back twice")
        if not batch.callback:
            require(self.queue.is_complete(batch), f"batch {number} called back too soon")
            self.queue.close(batch)
        batch.called = True
        members = [[each.script.name, each.state, each.result] for each in batch.members]
        self.effects[f"batch {number}", effect(batch.callback, members)] += 1

    def clean_up(self, name):
        require(name in self.queue.owed_clean_ups, f"a clean-up of {name} ran for no reason")
        self.queue.owed_clean_ups.remove(name)

    def deadlock(self, name):
        job = self.queue.jobs[name]
        on_a_cycle = job.state == "pending" and limits.on_a_cycle(self.queue, job)
        require(on_a_cycle, f"{name} is dead as deadlocked, and is on no cycle")
        self.queue.finish(job, "dead", "deadlocked")

    def prune(self, names):
        """A parent that goes frees its children, so the order is the model's to find."""
        left = [self.queue.jobs[name] for name in names]
        while left:
            free = [job for job in left if self.queue.may_prune(job)]
            require(free, f"{left} should not have been pruned")
            left = [job for job in left if job not in free]
            for job in free:
                del self.queue.jobs[job.name]

    # What can be asked.

    def can_begin(self, job):
        if job.state != "pending" or job.due > self.queue.now:
            return False
        awake = not job.suspended or waits.ended(self.queue, job, job.waits)
        return bool(awake) and not limits.in_the_way(self.queue, job)

    def owed_callbacks(self):
        return [n for n, each in enumerate(self.queue.batches) if self.queue.is_complete(each)]

    def rest(self):
        """Nothing more happens by itself. Returns how each job stands, and all effects so far."""
        idle = [job for job in self.queue.unfinished() if self.can_begin(job)]
        require(not idle, f"{idle} should have gone on")
        require(not (owed := self.owed_callbacks()), f"batches {owed} should have called back")
        require(not (stuck := limits.deadlocked(self.queue)), f"{stuck} wait for each other")
        jobs = {
            name: (job.arg, job.state, job.reason, job.result)
            for name, job in self.queue.jobs.items()
        }
        return jobs, self.effects + self.queue.cleaned_up

    def _find(self, number, label):
        run = self._runs[number]
        tips = [] if run.void else run.job.main.tips()
        return run, next((tip for tip in tips if tip.label == label), None)

    def _fails(self, job, label, op):
        if op.fails != ONCE:
            return op.fails and job.script.name not in self._mended
        first = (job.name, label) not in self._failed_once
        self._failed_once.add((job.name, label))
        return first

    def _raise(self, run, tip, *, fatal):
        if run.raised and (fatal or run.fatal):
            raise Open("two branches raised in one run, and one of them would give the job up")
        run.raised.append(tip)
        run.fatal = fatal

    def _fail(self, run, siblings):
        """`siblings` are the other branches' waits. The product may not have got to them."""
        job = run.job
        fresh = [wait for wait in siblings if wait in run.opened]
        job.state, job.spent = "pending", job.spent + 1
        job.blurred = bool(fresh or waits.ended(self.queue, job, siblings))
        dies = run.fatal or job.spent >= ATTEMPTS
        may_die = job.blurred if dies else job.spent + job.doubted >= ATTEMPTS
        if may_die or any(isinstance(wait.op, Call) for wait in fresh):
            raise Open("a branch raised while another was beginning or ending a wait")
        if dies and not run.fatal and isinstance(job.main.op, Together):
            raise Open("branches used up the attempts, and beginning a step may give them back")
        if dies:
            job.died_of = [child for wait in run.raised[0].waits for child in wait.children]
            self.queue.finish(job, "dead", "gave-up" if run.fatal else "attempts-exhausted")
