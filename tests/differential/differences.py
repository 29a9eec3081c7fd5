"""Every way in which an adopted app is meant to differ, under its heading in the manual.

Anything else must be equal. Each of these must really differ, so none outlives its cause.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import celery

IS_OLD = celery.version_info < (5, 7)


@dataclass
class Value:
    """One thing that a scenario sees, as each side must see it."""

    key: str
    on_celery: Any
    adopted: Any
    #: The side on which it differs, if not on both.
    side: str | None = None
    applies: bool = True

    def settle(self, theirs, ours, side):
        """Check it, and take it out of what is compared."""
        if self.key in theirs and self.applies and self.side in (None, side):
            seen = theirs.pop(self.key), ours.pop(self.key)
            assert seen == (self.on_celery, self.adopted), f"{self.key}: {seen}"


@dataclass
class Events:
    """The events of one delivery, of which `shared` picks what must still be equal."""

    key: str
    shared: Callable[[list], Any]
    side: str | None = None
    applies: bool = True

    def settle(self, theirs, ours, side):
        if self.key in theirs and self.applies and self.side in (None, side):
            assert theirs[self.key] != ours[self.key], f"{self.key} no longer differs"
            for trace in (theirs, ours):
                trace[self.key] = self.shared(trace[self.key])


def without(*names):
    return lambda events: [each for each in events if each[0] not in names]


def first_of_each(events):
    names = [each[0] for each in events]
    return [each for place, each in enumerate(events) if names.index(each[0]) == place]


def up_to_the_call(events):
    return events[: [each[0] for each in events].index("before_start") + 1]


_SET_UP_AGAIN = ["celeryd_init", "worker_init", "celeryd_after_setup"]
_OF_A_CHILD = ["worker_process_init", "worker_process_shutdown"]
DIFFERENCES = {
    "``delay()`` is part of your transaction.": [Value("rollbacks: plain", "SUCCESS", "PENDING")],
    "A child is a new program, and not a fork.": [
        Value("stopping: signals in child", _OF_A_CHILD, _SET_UP_AGAIN + _OF_A_CHILD),
    ],
    "A bare ``runscheduler`` serves every queue.": [
        Value("other_queues: state", "PENDING", "SUCCESS"),
    ],
    "A shutdown waits only ``GRACE`` for a task with ``acks_late``.": [
        Value("stopping: late", "SUCCESS", "PENDING"),
    ],
    "No task vanishes.": [
        Value("crashing: state", "PENDING", "FAILURE"),
        Value("purging: states", ["PENDING"] * 2, ["REVOKED"] * 2),
        Value("unknown: state", "FAILURE", "PENDING"),
        Value("rejecting: refused", "PENDING", "FAILURE", applies=IS_OLD),
        Events("rejecting/refused rejects 0", without("task_failure"), applies=IS_OLD),
    ],
    "A hard time limit is reported once.": [
        Events("time_limits/hard errback", first_of_each),
        Events("time_limits/hard stubborn 0", first_of_each, applies=not IS_OLD),
        Events(
            "time_limits/hard stubborn 0", without("on_failure", "after_return"), applies=IS_OLD
        ),
    ],
    "``rate_limit`` holds across the cluster.": [Value("rates: at once", 1, 2)],
    "``revoke()`` needs a task that has been sent, and takes no ``signal``.": [
        Value("revoking_softly: is a soft limit", True, False),
        Value("revoking_early: state", "REVOKED", "SUCCESS"),
    ],
    "``delivery_info`` names the queue.": [
        Value("queues: by key", "['feeds', 'feed.import']", "['', 'feeds']"),
        Events("queues/by key delivery 0", up_to_the_call),
    ],
    "Remote control only looks, revokes and purges.": [
        Value("inspecting: has totals", True, False),
        Value("inspecting: other commands", None, "raise"),
    ],
    "A message may have 1 MiB.": [Value("large: sent", "SUCCESS", "InvalidPayload")],
    # These three are matters of timing or of logs, which leave no trace that could be compared.
    "There are no events, and logging is Django's.": [],
    "Without a result backend, a chord is a job that waits for its members.": [],
    "Without a result backend, a state on the way is the job's progress.": [],
    "Without a result backend, an abort stands.": [
        Value("aborting_early: saw it", ["SUCCESS", "False"], ["SUCCESS", "True"], side="bare"),
    ],
    "Without a result backend, a task that ignores its result still has a state.": [
        Value("results: ignored state", "PENDING", "SUCCESS", side="bare"),
    ],
    "Without a result backend, a result that cannot be encoded leaves the job done.": [
        Events("results/unstorable unstorable 0", up_to_the_call, side="bare"),
    ],
}
