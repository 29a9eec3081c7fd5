"""Chance, which knows the features that its program may use."""

import random
from itertools import count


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
