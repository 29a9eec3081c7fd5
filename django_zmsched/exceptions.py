from datetime import timedelta
from typing import Any


class InvalidSchedule(ValueError):
    """A cron expression or a time zone cannot be read."""


class InvalidPayload(ValueError):
    """A job's arguments cannot be stored, or do not fit its handler."""


class InvalidOption(ValueError, TypeError):
    """An option is unknown, or its value cannot be used."""


class Aborted(Exception):
    """The run was told to stop; `reason` says why."""

    def __init__(self, reason: str, message: str = "") -> None:
        super().__init__(message or f"the run was aborted: {reason}")
        self.reason = reason


class LeaseLost(Aborted):
    """The run has lost its lease, or its hold on the job, so another replica may take over."""

    def __init__(self, message: str = "the run no longer holds its lease") -> None:
        super().__init__("lease-lost", message)


class Retry(Exception):
    """Raise this to use up an attempt and retry, `after` a delay or else the job's backoff."""

    def __init__(self, *args: object, after: timedelta | float | None = None) -> None:
        super().__init__(*args)
        # A number or timedelta as first argument, as in Retry(60), is the delay, not a message.
        delays = (each for each in args[:1] if isinstance(each, timedelta | int | float))
        self.after = next(delays, None) if after is None else after


class Snooze(Exception):
    """Run again `after` a duration, without spending an attempt."""

    def __init__(self, after: timedelta | float) -> None:
        super().__init__(after)
        self.after = after


class GiveUp(Exception):
    """End the job as dead, whatever attempts it has left."""


class Failed(GiveUp):
    """A workflow step raised an error listed in `throws`, or a child job is dead or cancelled."""

    def __init__(self, error_type: str, error_message: str, job: Any = None) -> None:
        super().__init__(error_type, error_message)
        self.error_type, self.error_message, self.job = error_type, error_message, job

    def __str__(self) -> str:
        return f"{self.error_type}: {self.error_message}" + (f" ({self.job})" if self.job else "")


class Waiting(BaseException):
    """Raised to exit a handler while its job sleeps or waits. Handlers must not swallow it."""


class ProcessDied(Exception):
    """An isolated job's process ended while the job was running."""


class MemoryExceeded(ProcessDied):
    """An isolated job's processes were killed, for using more than its `max_memory`."""
