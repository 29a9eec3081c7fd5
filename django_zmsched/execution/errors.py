"""Inspects a handler's error, which may be one exception or a group, as from a `TaskGroup`."""

from collections.abc import Callable, Iterator

from ..exceptions import GiveUp, InvalidOption, InvalidPayload, Retry, Snooze, Waiting

_OURS = (GiveUp, InvalidOption, InvalidPayload)


def is_listed(error: BaseException, throws: tuple[type[BaseException], ...]) -> bool:
    """Whether the error is one of the exception classes in `throws`.

    Our own errors (`_OURS`) count only if `throws` names one of our classes. Naming a base class,
    such as ValueError, does not cover them.
    """
    if isinstance(error, _OURS):
        throws = tuple(kind for kind in throws if issubclass(kind, _OURS))
    return isinstance(error, throws)


def members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from members(inner)
    else:
        yield error


def gravest(
    error: BaseException,
    is_retried: Callable[[BaseException], bool] = lambda error: True,
    throws: tuple[type[BaseException], ...] = (),
) -> BaseException:
    """Return the most serious error in a group, or `error` itself if it is not a group."""

    def gravity(member: BaseException) -> int:
        if isinstance(member, Waiting):
            return -1
        if isinstance(member, Snooze | Retry):
            return int(isinstance(member, Retry))
        if throws and is_listed(member, throws):
            return 2
        return 5 if isinstance(member, GiveUp) else 3 if is_retried(member) else 4

    return max(members(error), key=gravity)


def asks_to_run_again(error: BaseException) -> bool:
    """Whether the error only asks for another run, as `Retry`, `Snooze` and `Waiting` do."""
    return isinstance(gravest(error), Retry | Snooze | Waiting)
