"""Writes a program's scripts."""

from dataclasses import replace

from .. import language as op
from ..language import HOUR, ONCE, UNTIL_MENDED, Script, Settle
from .actions import any_action


def sharing_a_dead_child(dice):
    """Two workflows ask for one child, which dies and can come back."""

    def parent(name, key, *others):
        children = ["c", *(each for each in others if dice.chance(0.6))]
        call = op.Call("work", tuple(dice.sample(children, len(children))))
        return Script(name, (call,), key=key, inherits=dice.chance(0.5))

    nap = op.Sleep("nap", HOUR)
    return (
        parent("a", "dedupe", "b", "d"),
        parent("b", dice.choice(["dedupe", None]), "d"),
        Script("c", (op.Step("charge"), op.Raise(UNTIL_MENDED), nap), key="dedupe"),
        Script("d", (nap,), key="dedupe"),
    )


def overtaking_a_branch(dice):
    """Branches use the same names, and the quickest raises, so the next run has another order."""
    charge = op.Step("charge", atomic=dice.chance(0.5))
    bodies = [(op.Step("look", slow=True), charge)] * dice.randint(1, 2)
    bodies.insert(dice.randint(0, len(bodies)), (op.Step("look"), op.Raise(ONCE), charge))
    body = (op.Together(tuple(bodies), patient=True), op.Sleep("nap", dice.choice([0, HOUR])))
    return (Script("a", body, is_async=True, key="dedupe"),)


class Author:
    """A script calls later ones, or now and then an earlier one by its key."""

    def __init__(self, dice):
        self.dice, self._called, self._crashes = dice, set(), 0
        self.heads = [self._head(name) for name in "abcd"[: dice.randint(2, 4)]]

    def scripts(self):
        return tuple(self._script(head) for head in self.heads)

    def _head(self, name):
        dice = self.dice
        key = dice.choice(["dedupe", "dedupe", "coalesce"]) if dice.chance(0.7, "keys") else None
        key = "debounce" if dice.chance(0.4, "debounce") else key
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
            shares=dice.chance(0.6, "tenants"),
            is_fair=dice.chance(0.6, "tenants"),
        )

    def _script(self, head):
        self.head, dice = head, self.dice
        body = self._body(dice.randint(2, 4) if head.name == "a" else dice.randint(1, 3))
        if head.name == "a" and not self._called and dice.chance(0.7, "children"):
            body = (*body[1:], self._call("") or body[0])
        if dice.chance(0.6, "clean-ups"):
            body = (op.OnCancel("undo"), *body)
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
            (2 * (not task), "clean-ups", self._on_cancel),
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

    def _on_cancel(self):
        return op.OnCancel(self.dice.choice(["undo", "refund"]), self.dice.chance(0.35))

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
