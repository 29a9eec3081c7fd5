"""Implements Celery's `app.control` on our tables. Models are imported late, after set-up."""

from collections.abc import Callable, Mapping
from typing import Any

from celery.app.control import Control

from ...common.logs import logger
from . import internals, takeover
from .adoption import Adoption

#: These commands reach only real Celery workers, so we warn that adopted tasks are unaffected.
_ABOUT_TASKS = ("rate_limit", "time_limit", "revoke_by_stamped_headers")


class JobControl(Control):  # type: ignore[misc]
    def __init__(self, adoption: Adoption) -> None:
        super().__init__(adoption.app)
        self._adoption = adoption

    def broadcast(
        self,
        command: str,
        arguments: Mapping[str, Any] | None = None,
        destination: Any = None,
        connection: Any = None,
        reply: bool = False,
        timeout: float = 1.0,
        limit: int | None = None,
        callback: Callable[[Any], object] | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """Answer a control command for our replicas, and pass it on to any real Celery workers."""
        takeover.set_django_up()
        from . import inspecting

        adoption, arguments = self._adoption, dict(arguments or {})
        needs_broker, replies = adoption.has_broker, []
        if command in ("revoke", "terminate"):
            arguments["task_id"] = self._revoke(arguments, terminate=command == "terminate")
            needs_broker = bool(arguments["task_id"]) and adoption.patterns is not None
            replies = [] if needs_broker else [{inspecting.TABLES: {"ok": "revoked"}}]
        elif command in inspecting.ANSWERS:
            replies = inspecting.replies(adoption, command, arguments, destination)[:limit]
        else:
            self._require_broker(command)
        for each in replies if reply and callback else ():
            callback(each)  # type: ignore[misc]
        if needs_broker and (limit is None or len(replies) < limit):
            left = limit and limit - len(replies)
            rest = destination, connection, reply, timeout, left, callback, *others
            replies += super().broadcast(command, arguments, *rest, **options) or ()
        return replies if reply else None

    def _revoke(self, arguments: Mapping[str, Any], *, terminate: bool) -> list[Any]:
        """Revoke the tasks, and return the ids that have no job and so may be on a broker."""
        from . import revoking

        given, terminate = arguments["task_id"], terminate or bool(arguments.get("terminate"))
        ids = given if isinstance(given, list | tuple | set) else [given]
        return [
            each for each in ids if not revoking.revoke(self.app, str(each), terminate=terminate)
        ]

    def purge(self, connection: Any = None) -> int:
        on_broker = super().purge(connection) if self._adoption.has_broker else 0
        return int(on_broker + sum(map(self._cancel_waiting, internals.purged_queues(self.app))))

    discard_all = purge

    def purge_queue(self, queue: str) -> int:
        on_broker = internals.purge_on_broker(self.app, queue) if self._adoption.has_broker else 0
        return on_broker + self._cancel_waiting(queue)

    def _cancel_waiting(self, queue: str) -> int:
        takeover.set_django_up()
        from . import inspecting

        return inspecting.purge(self._adoption, queue)

    def _require_broker(self, command: str) -> None:
        if not self._adoption.has_broker:
            raise NotImplementedError(
                f"Celery's remote control ({command}) has no worker to reach, since the app is "
                "adopted by django-zmsched; use the admin, manage.py zmsched, or the Job model"
            )
        if command in _ABOUT_TASKS:
            logger.warning("Celery's remote control (%s) does not reach adopted tasks", command)
