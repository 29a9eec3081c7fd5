import random
from collections.abc import Callable
from dataclasses import dataclass

from ..common import values
from ..common.values import Duration
from ..exceptions import InvalidOption

Backoff = Callable[[int], Duration]


def _jittered(seconds: float) -> float:
    return seconds * random.uniform(0.75, 1.25)


@dataclass(frozen=True)
class Exponential:
    """Wait `base` after the first attempt, doubling each time up to `cap`, give or take 25%."""

    base: Duration = 15
    cap: Duration = 3600

    def __call__(self, attempt: int) -> float:
        base, cap = values.seconds(self.base, "base"), values.seconds(self.cap, "cap")
        return min(cap, _jittered(min(cap, base * 2.0 ** min(attempt - 1, 64))))


@dataclass(frozen=True, init=False)
class Fixed:
    """Wait each of `delays` in turn, give or take 25%. The last one repeats."""

    delays: tuple[Duration, ...]

    def __init__(self, *delays: Duration) -> None:
        object.__setattr__(self, "delays", delays)

    def __call__(self, attempt: int) -> float:
        if not self.delays:
            raise InvalidOption("Fixed() needs at least one delay")
        delay = self.delays[min(attempt, len(self.delays)) - 1]
        return _jittered(values.span(delay, "a delay of Fixed()").total_seconds())


def read(value: object, what: str) -> Backoff:
    if not callable(value) or isinstance(value, type):
        raise values.refuse(what, "Exponential(), Fixed(...) or a function of the attempt", value)
    # Call the backoff once to validate its delays. Its constructor does not, so that a bad delay is
    # reported by `manage.py check` instead of breaking an import.
    if isinstance(value, Exponential):
        value(1)
    elif isinstance(value, Fixed):
        for attempt in range(len(value.delays) + 1):
            value(attempt + 1)
    return value
