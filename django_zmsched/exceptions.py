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
    """The run no longer owns its lease or its claim."""

    def __init__(self, message: str = "the run no longer holds its lease") -> None:
        super().__init__("lease-lost", message)


class Retry(Exception):
    """Spend this attempt and try again, `after` a duration or else by the job's backoff."""

    def __init__(self, *args: object, after: timedelta | float | None = None) -> None:
        super().__init__(*args)
        # Retry(60) means a delay, as Snooze(60) does. Anything else is a message.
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
    """A workflow's step raised one of its `throws`, or its child `job` is dead or cancelled."""

    def __init__(self, error_type: str, error_message: str, job: Any = None) -> None:
        super().__init__(error_type, error_message)
        self.error_type, self.error_message, self.job = error_type, error_message, job

    def __str__(self) -> str:
        return f"{self.error_type}: {self.error_message}" + (f" ({self.job})" if self.job else "")


class Waiting(BaseException):
    """Unwinds a handler whose job has to wait. A handler must not swallow it."""


class ProcessDied(Exception):
    """An isolated job's process ended while the job was running."""


class MemoryExceeded(ProcessDied):
    """An isolated job's processes were killed, for using more than its `max_memory`."""
