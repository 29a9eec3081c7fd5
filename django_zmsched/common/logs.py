"""Our logger. Record factories, filters and handlers are users' code, so any of them may raise."""

import logging
import threading
from contextlib import suppress
from typing import Any, Protocol

_FIELDS = "zmsched_fields"


def interrupts_main_thread(error: BaseException) -> bool:
    """Ctrl-C is the one error of users' code that we pass on."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and isinstance(error, KeyboardInterrupt)


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """It never raises."""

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
    """Set our fields last. As `extra`, one that a record factory has set too would raise."""
    vars(record).update(vars(record).pop(_FIELDS, None) or ())
    return True


class LoggedJob(Protocol):
    """A job's row or its claim."""

    @property
    def id(self) -> object: ...
    @property
    def name(self) -> str: ...
    @property
    def dedupe_key(self) -> str | None: ...
    @property
    def correlation_id(self) -> str | None: ...


def log_job(level: int, job: LoggedJob, what: str) -> None:
    """Log a line about a job whose handler is not running, so that there is no context."""
    if logger.isEnabledFor(level):
        fields = {"task_name": job.name, "job_id": str(job.id), "dedupe_key": job.dedupe_key}
        fields["correlation_id"] = job.correlation_id or str(job.id)
        logger.log(level, "Job %s %s %s", job.name, job.id, what, extra=fields)


logger = _Logger(logging.getLogger("django_zmsched"))
logger.logger.addFilter(_unpack_fields)
