"""Our logger. Record factories, filters and handlers are users' code, so any of them may raise."""

import logging
import sys
import threading
from contextlib import suppress
from typing import Any


def interrupts_main_thread(error: BaseException) -> bool:
    """Ctrl-C is the one error of users' code that we pass on."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and isinstance(error, KeyboardInterrupt)


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """It never raises."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if not self.isEnabledFor(level):
            return
        cause = options.get("exc_info")
        cause = sys.exception() if cause is True else cause
        exc_info = None if cause is None else (type(cause), cause, cause.__traceback__)
        path, line, function, _ = self.logger.findCaller(stacklevel=2)
        try:
            record = self.logger.makeRecord(
                self.name, level, path, line, msg, args, exc_info, function
            )
            # `extra=` would raise KeyError for an attribute that a record factory has set.
            vars(record).update(options.get("extra", ()))
            self.logger.handle(record)
        except BaseException as error:
            if interrupts_main_thread(error):
                raise
            note = f"{msg} (logging this raised {type(error).__name__})"
            with suppress(Exception):
                record = logging.LogRecord(self.name, level, path, line, note, args, exc_info)
                logging.StreamHandler().handle(record)


logger = _Logger(logging.getLogger("django_zmsched"))
