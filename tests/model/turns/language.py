"""The jobs and the actions of a program, and how one is made from a seed."""

import random

from ..language import Part, part

#: For each limit: whether it has a key for each tenant, how many run, and how many start a minute.
LIMITS = {"tenant": (True, 2, None), "api": (False, 3, None), "meter": (False, None, 5)}
#: The limits of each kind of job. Two have none, so that a key has jobs of several names.
KINDS = {
    "free": (),
    "other": (),
    "own": ("tenant",),
    "call": ("api",),
    "both": ("tenant", "api"),
    "metered": ("tenant", "meter"),
    "all": ("tenant", "api", "meter"),
    "paged": ("api",),
}
#: Each job of this kind also has a limit key of its own. So a tenant has as many lines as jobs.
PAGED = "paged"


@part
class Enqueue(Part):
    kind: str
    tenant: str
    count: int
    is_fair: bool = True
    priority: int = 0
    delay: int = 0


@part
class End(Part):
    """Ends some of the running jobs, chosen by `seed`. With `retry`, each is due again later."""

    count: int
    seed: int
    retry: bool = False


@part
class Cancel(Part):
    """Cancels the first waiting jobs of a tenant."""

    tenant: str
    count: int


@part
class Resize(Part):
    limit: str
    tenant: str
    running: int | None


@part
class Pass(Part):
    seconds: int


@part
class Program(Part):
    slots: int
    actions: tuple

    def __str__(self):
        return "\n".join([f"{self.slots} slots", *map(repr, self.actions)])


def generate(seed):
    dice = random.Random(seed)
    shapes = [["free", "other"], ["call"], [PAGED], dice.sample([*KINDS], 3), [*KINDS]]
    kinds, tenants = shapes[seed % 5], "abcdefgh"[: dice.randint(2, 8)]
    fairness, priorities = dice.choice([1, 0.8, 0.8, 0]), dice.choice([[0], [0], [0, 0, 0, 1, -1]])

    def enqueue():
        count, delay = dice.choice([1, 1, 2, 5, 12]), dice.choice([0, 0, 0, 0, 45])
        is_fair, priority = dice.random() < fairness, dice.choice(priorities)
        return Enqueue(dice.choice(kinds), dice.choice(tenants), count, is_fair, priority, delay)

    makers = {
        enqueue: 4,
        lambda: End(dice.choice([1, 1, 1, 2, 6]), dice.randrange(999), dice.random() < 0.15): 10,
        lambda: Cancel(dice.choice(tenants), dice.randint(1, 3)): 1,
        lambda: Pass(dice.choice([20, 70])): 2,
        lambda: Resize(dice.choice([*LIMITS]), dice.choice(tenants), dice.choice([1, 4, None])): 1,
    }
    actions = [enqueue] * 3 + dice.choices([*makers], [*makers.values()], k=35)
    return Program(dice.choice([1, 2, 5, 30]), tuple(make() for make in actions))
