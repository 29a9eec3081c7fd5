"""What a program is made of, and how a seed makes one."""

import random
from dataclasses import dataclass

TOLERANCE = 30


@dataclass(frozen=True)
class Action:
    #: "pass" so many seconds, "tick", "finish" the jobs, "pause", "resume", "save" again,
    #: "restart" the replica, "run" now, or move the "end" to so many seconds from now.
    kind: str
    seconds: int = 0


@dataclass(frozen=True)
class Program:
    is_rule: bool
    #: The minutes from one instant to the next. They count from the start of the hour.
    minutes: int
    starts_at: int
    ends_at: int | None
    overlap: str | None
    catch_up: str
    actions: tuple[Action, ...]


def generate(seed):
    dice = random.Random(seed)
    minutes = dice.choice([1, 1, 2])
    starts_at = 60 * minutes * dice.choice([-500, 1, 3])
    ends_at = dice.choice([None, 60 * dice.randint(9, 30)])
    kinds = {"pass": 9, "tick": 9, "finish": 4, "pause": 1, "resume": 3}
    kinds |= {"save": 1, "restart": 1, "run": 1, "end": 1}
    lengths = {"pass": [10, 20, 60, 60, 130, 400], "end": [0, 300, 1200]}
    actions = tuple(
        Action(kind, dice.choice(lengths.get(kind, [0])))
        for kind in dice.choices(list(kinds), list(kinds.values()), k=40)
    )
    overlap = dice.choice([None, "skip", "wait", "allow"])
    catch_up = dice.choice(["none", "latest", "all"])
    return Program(dice.random() < 0.7, minutes, starts_at, ends_at, overlap, catch_up, actions)
