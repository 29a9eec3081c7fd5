"""Provides our logger, which survives errors in users' record factories, filters and handlers."""

import logging
import threading
from contextlib import suppress
from typing import Any, Protocol

_FIELDS = "zmsched_fields"


def interrupts_main_thread(error: BaseException) -> bool:
    """Whether this is Ctrl-C in the main thread, which must be re-raised instead of swallowed."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and isinstance(error, KeyboardInterrupt)


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """A logger that writes to stderr, instead of raising, when logging itself fails."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        fields = options.pop("extra", None)
        try:
            self.logger.log(level, msg, *args, **options, extra={_FIELDS: fields}, stacklevel=2)
        except BaseException as error:
            if interrupts_main_thread(error):
                raise
            cause = options.get("exc_info")
            cause = error.__context__ if cause is True else cause
            exc_info = (type(cause), cause, cause.__traceback__) if cause else None
            note = f"{msg} (logging this raised {type(error).__name__})"
            with suppress(Exception):
                record = logging.LogRecord(self.name, level, "", 0, note, args, exc_info)
                logging.StreamHandler().handle(record)


def _unpack_fields(record: logging.LogRecord) -> bool:
    """Copy our fields onto a log record. Passing them as `extra` would raise on a name clash."""
    vars(record).update(vars(record).pop(_FIELDS, None) or ())
    return True


class LoggedJob(Protocol):
    """The fields that `log_job` reads. Both a `Job` and a worker's claim on a job have them."""

    @property
    def id(self) -> object: ...
    @property
    def name(self) -> str: ...
    @property
    def dedupe_key(self) -> str | None: ...
    @property
    def correlation_id(self) -> str | None: ...


def log_job(level: int, job: LoggedJob, what: str) -> None:
    """Log a line about a job whose handler is not running, with the job's ids as extra fields."""
    if logger.isEnabledFor(level):
        fields = {"task_name": job.name, "job_id": str(job.id), "dedupe_key": job.dedupe_key}
        fields["correlation_id"] = job.correlation_id or str(job.id)
        logger.log(level, "Job %s %s %s", job.name, job.id, what, extra=fields)


logger = _Logger(logging.getLogger("django_zmsched"))
# It goes first, so that the project's own filters see our fields too.
logger.logger.filters.insert(0, _unpack_fields)
