"""Makes a program from a seed."""

from dataclasses import replace

from ..generator.dice import Dice
from ..language import DAY
from . import language as the

FEATURES = ("groups", "keys", "dates", "flaws", "parents", "batches", "mid-call", "crashes", "ages")
FLAWS = (the.FAILS, the.FAILS_ONCE, the.GIVES_UP, the.RAISES, the.RAISES_ONCE, the.ABANDONS)
#: Some of these fall a second short of a wait, a backoff or a `keep`, and some meet it exactly.
SECONDS = (1, 4, 5, 9, 10, 10, 29, 30, 60)


def generate(seed):
    dice = Dice(seed)
    # A program has only some of the features, so that those meet each other more often.
    dice.features = {each for each in FEATURES if dice.chance(0.6)}
    return _Operator(dice).program()


class _Operator:
    def __init__(self, dice):
        self._dice, self._items, self._parents = dice, [], []

    def program(self):
        dice = self._dice
        job = the.Declaration(
            size=dice.choice([1, 2, 3, 4, 4, 5, 8]),
            wait=dice.choice([0, 0, 5, 30]),
            is_grouped=dice.chance(0.7),
            atomic=dice.chance(0.6),
            attempts=dice.choice([1, 2, 3]),
            keep=dice.choice([None, 0, 0, 30, 60, 10 * DAY]),
            dedupe_for=dice.choice([0, 60, DAY, 9 * DAY]),
        )
        actions = self._enqueues()
        for _ in range(dice.randint(5, 14)):
            actions += self._actions()
        ending = [each for _ in range(3) for each in (the.Settle(), the.Pass(30))]
        return the.Program(job, (*actions, *ending, the.Prune(), the.Settle()))

    def _actions(self):
        dice = self._dice
        return dice.pick(
            (3, None, self._enqueues),
            (2, "parents", lambda: [self._parent()]),
            (2, "batches", lambda: [the.Batch(next(dice.values), self._asked_for())]),
            (4, None, lambda: [self._change(self._items[-10:])]),
            (4, None, lambda: [the.Settle()]),
            (4, None, lambda: [the.Pass(dice.choice(SECONDS)), the.Settle()]),
            (2, None, lambda: [the.Pass(dice.choice([0, *SECONDS])), the.Prune()]),
            (1, "ages", lambda: [the.Pass(dice.choice([1, 3, 7]) * DAY), the.Prune()]),
            (2, "flaws", self._replays),
        )

    def _enqueues(self):
        keys = [self._dice.choice("abcd") for _ in range(self._dice.randint(1, 7))]
        return [the.Enqueue(each) for each in self._neighbours(keys)]

    def _asked_for(self):
        """No two parents or batches share a key. The first model covers who then owns a job."""
        count = self._dice.randint(1, 4)
        return tuple(self._neighbours([f"key {next(self._dice.values)}" for _ in range(count)]))

    def _parent(self):
        self._parents.append(n := next(self._dice.values))
        return the.Parent(n, self._asked_for(), self._dice.choice([0, 0, 45, 2 * DAY]))

    def _neighbours(self, keys):
        """Make items that are likely to share a call, and to be changed in the middle of it."""
        items = [self._item(key if self._dice.chance(0.4, "keys") else None) for key in keys]
        self._items += items
        return [replace(each, meanwhile=self._meanwhile(items)) for each in items]

    def _item(self, key):
        dice = self._dice
        flaw = dice.choice(FLAWS) if dice.chance(0.25, "flaws") else None
        return the.Item(
            next(dice.values),
            group=int(dice.chance(0.3, "groups")),
            tenant=int(dice.chance(0.15, "groups")),
            key=key,
            delay=dice.choice(SECONDS) * dice.chance(0.2, "dates"),
            priority=int(dice.chance(0.15, "dates")),
            flaw=the.KILLS if dice.chance(0.02, "crashes") else flaw,
        )

    def _meanwhile(self, items):
        dice, actions = self._dice, []
        while dice.chance(0.15, "mid-call"):
            among = items if dice.chance(0.8) else self._items
            actions.append(the.Prune() if dice.chance(0.1) else self._change(among))
        if dice.chance(0.08, "crashes"):
            actions.append(dice.choice([the.Crash(early=True), the.Crash(), the.Freeze()]))
        return tuple(actions)

    def _change(self, items):
        dice = self._dice
        item, keyed = dice.choice(items), [each.key for each in items if each.key]
        if keyed and dice.chance(0.4):
            self._items.append(new := self._item(dice.choice(keyed)))
            return the.Enqueue(new, replace=dice.chance(0.8))
        if self._parents and dice.chance(0.15):
            return the.Cancel(dice.choice(self._parents))
        move = the.Move(item.n, dice.choice([0, *SECONDS]))
        return dice.choice([the.Cancel(item.n), the.Cancel(item.n), move, move, the.Replay(item.n)])

    def _replays(self):
        flawed = [each.n for each in self._items if each.flaw and self._dice.chance(0.6)]
        return [*[the.Mend()] * self._dice.chance(0.3), *map(the.Replay, flawed)]
