"""Sends the `job_finished` signal, once the transaction that finished the job has committed."""

from collections.abc import Iterable
from uuid import UUID

from ... import compat, signals
from ...common.logs import interrupts_main_thread, logger
from .. import db

#: An ending is a job's id, name, state and reason.
Ending = tuple[UUID | str, str, str, str]


class _Announcement(list[Ending]):
    def __call__(self) -> None:
        endings, self[:] = self[:], []
        for id, name, state, reason in endings:
            try:
                with db.savepoint_if_needed():
                    signals.job_finished.send_robust(
                        sender=None, job_id=UUID(str(id)), name=name, state=state, reason=reason
                    )
            except BaseException as error:
                if interrupts_main_thread(error):
                    raise
                logger.exception("A receiver of job_finished raised")


def announce(endings: Iterable[Ending]) -> None:
    if signals.job_finished.receivers and (announcement := _Announcement(endings)):
        db.connection().on_commit(announcement)


def announce_uncommitted(since: int) -> None:
    """For tests: send the signals that are waiting for a commit, without committing.

    The connection's first `since` on-commit hooks are left alone.
    """
    for hook in compat.commit_hooks(db.connection())[since:]:
        if isinstance(hook, _Announcement):
            hook()
