from collections.abc import Iterator
from uuid import UUID

from ...common.health import Problem, Severity, Streak
from ...execution.runners.slots import Slots
from ...store.jobs import claims


class StartWatch:
    """Reports a health problem when jobs are due but none starts.

    The cause may be that claims keep failing, or that the slots do not start the claimed jobs.
    """

    def __init__(self, slots: Slots, lease: float) -> None:
        self._slots, self._streak, self._started = slots, Streak(lease), 0
        #: `_blocking` has the jobs whose bad rows made a claim fail since the last successful one.
        #: After a successful claim they move to `_passed`, and no longer count as a stall.
        self._blocking: set[UUID] = set()
        self._passed: set[UUID] = set()

    def note_nothing_due(self) -> None:
        self._streak.ended()

    def note_blocked(self, blocked: claims.Blocked) -> None:
        self._look_at_slots()
        self._blocking |= blocked.ids
        if blocked.ids - self._passed:
            self._streak.failed(str(blocked))

    def note_claim(self) -> None:
        if self._blocking:
            self._passed, self._blocking = self._passed | self._blocking, set()
            self._streak.ended()

    def note_offer(self) -> None:
        """Record that jobs were given to the slots.

        Until one of them starts, we assume that the slots are stuck. If that lasts, `problems`
        reports it.
        """
        self._look_at_slots()
        self._streak.failed("the slots do not start them")

    def _look_at_slots(self) -> None:
        if (started := self._slots.started()) != self._started:
            self._started = started
            self._streak.ended()

    def problems(self, reachable_since: float) -> Iterator[Problem]:
        why = self._streak.lasting(reachable_since)
        if why and self._slots.started() == self._started:
            yield Problem(Severity.STALLED, f"jobs are due and none starts: {why}")
