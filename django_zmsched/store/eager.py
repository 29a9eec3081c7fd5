"""With EAGER, whoever enqueues a job or sends it an event also runs it."""

from collections.abc import Callable, Collection

from .. import conf

#: Set when the app is ready, since running is for a layer above this one.
runner: Callable[[Collection[str]], object] | None = None


def is_on() -> bool:
    return conf.settings().eager


def run(names: Collection[str]) -> None:
    """`names` are those of the jobs that the caller has made due."""
    if runner:
        runner(names)
