"""Makes a program from a seed."""

from .actions import Operator
from .dice import Dice
from .scripts import Author, overtaking_a_branch, sharing_a_dead_child

COMMON = ("children", "keys", "waits", "failures")
FEATURES = (*COMMON, "async", "limits", "batches", "endings", "mid-run", "cycles", "ages")
FEATURES += ("clean-ups", "tenants", "debounce")
#: On replicas the clock is real, and nothing can be timed to the middle of a run.
ON_REPLICAS = frozenset(FEATURES) - {"mid-run", "ages", "debounce"}
#: Of every twenty seeds, these get a shape that chance seldom makes.
RARE = {0: sharing_a_dead_child, 5: overtaking_a_branch, 10: sharing_a_dead_child}


def generate(seed, *, for_replicas=False):
    dice = Dice(seed)
    # A program has only some of the features, so that those meet each other more often.
    features = {each for each in FEATURES if dice.chance(0.8 if each in COMMON else 0.5)}
    dice.features = features & ON_REPLICAS if for_replicas else features
    scripts = RARE[seed % 20](dice) if seed % 20 in RARE else Author(dice).scripts()
    return Operator(dice, scripts, for_replicas).program()
