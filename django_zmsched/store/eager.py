"""With EAGER, whoever makes a job due also runs it."""

from collections.abc import Callable

from .. import conf

#: Set when the app is ready, since running is for a layer above this one.
runner: Callable[[str | None], object] | None = None


def run(name: str | None = None) -> bool:
    """`name` is that of the job, if there is just one. Returns whether EAGER is on."""
    if runner is None or not conf.settings().eager:
        return False
    runner(name)
    return True
