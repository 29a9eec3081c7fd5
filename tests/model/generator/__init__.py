"""Makes a program from a seed."""

from .actions import Operator
from .dice import Dice
from .scripts import Author, sharing_a_dead_child

COMMON = ("children", "keys", "waits", "failures")
FEATURES = (*COMMON, "async", "limits", "batches", "endings", "mid-run", "cycles", "ages")
#: On replicas the clock is real, and nothing can be timed to the middle of a run.
ON_REPLICAS = frozenset(FEATURES) - {"mid-run", "ages"}


def generate(seed, *, for_replicas=False):
    dice = Dice(seed)
    # A program has only some of the features, so that those meet each other more often.
    features = {each for each in FEATURES if dice.chance(0.8 if each in COMMON else 0.5)}
    dice.features = features & ON_REPLICAS if for_replicas else features
    scripts = Author(dice).scripts() if seed % 10 or for_replicas else sharing_a_dead_child(dice)
    return Operator(dice, scripts, for_replicas).program()
