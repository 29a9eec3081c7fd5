"""`app.control`: revoking cancels a job, and the rest needs workers that are not there."""

from typing import Any

from celery.app.control import Control

from ...store import task_states
from ...store.jobs import operations
from . import current, results
from .adoption import adoptions


class JobControl(Control):  # type: ignore[misc]
    def revoke(self, task_id: Any, *args: Any, **options: Any) -> Any:
        ids = task_id if isinstance(task_id, list | tuple | set) else [task_id]
        unknown = [each for each in ids if not self._cancel(str(each))]
        if unknown and adoptions[self.app].patterns is not None:
            return super().revoke(unknown, *args, **options)
        return None

    @current.outside_event_loop
    def _cancel(self, task_id: str) -> bool:
        """Returns whether it has a job."""
        if operations.cancel(task_states.jobs_of(task_id)) or task_states.newest_job(task_id):
            return True
        results.revoke_unsent(self.app.backend, task_id)
        return False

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
