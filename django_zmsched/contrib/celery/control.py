"""`app.control`: revoking cancels a job, and the rest needs workers that are not there."""

from typing import Any

from celery.app.control import Control

from ...common.logs import logger
from . import revoking
from .adoption import adoptions

#: Commands about tasks, which a broker carries to its own workers alone.
_ABOUT_TASKS = ("purge", "rate_limit", "time_limit", "revoke_by_stamped_headers")


class JobControl(Control):  # type: ignore[misc]
    def revoke(
        self,
        task_id: Any,
        destination: Any = None,
        terminate: bool = False,
        *args: Any,
        **options: Any,
    ) -> Any:
        ids = task_id if isinstance(task_id, list | tuple | set) else [task_id]
        unknown = [
            each
            for each in ids
            if not revoking.revoke(self.app.backend, str(each), terminate=terminate)
        ]
        if unknown and adoptions[self.app].patterns is not None:
            return super().revoke(unknown, destination, terminate, *args, **options)
        return None

    def broadcast(self, command: str, *args: Any, **options: Any) -> Any:
        self._require_broker(command)
        return super().broadcast(command, *args, **options)

    def purge(self, *args: Any, **options: Any) -> Any:
        self._require_broker("purge")
        return super().purge(*args, **options)

    discard_all = purge

    def _require_broker(self, command: str) -> None:
        if not adoptions[self.app].has_broker:
            raise NotImplementedError(
                f"Celery's remote control ({command}) has no worker to reach, since the app is "
                "adopted by django-zmsched; use the admin, manage.py zmsched, or the Job model"
            )
        if command in _ABOUT_TASKS:
            logger.warning("Celery's remote control (%s) does not reach adopted tasks", command)
