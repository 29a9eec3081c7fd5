"""A worker without threads or transports: one job at a time, on the caller's connection."""

from ... import compat
from ...execution.runners.inline import Inline
from ...store import db
from ...store.jobs import endings
from ..heartbeat import Heartbeat
from .claimer import Claimer
from .housekeeping import Housekeeping
from .pipeline import Pipeline


def run_until_idle(
    heartbeat: Heartbeat,
    housekeeping: Housekeeping,
    claimer: Claimer,
    pipeline: Pipeline,
    most: float,
) -> int:
    """Returns how many handlers it called."""
    called, [crew] = 0, pipeline.crews
    while called < most:
        hooks = len(compat.commit_hooks(db.connection()))
        heartbeat.poll()
        changed = housekeeping.do_all()
        claimed, was_idle = claimer.claimed, pipeline.idle
        claimer.poll()
        while execution := crew.backlog.take():
            crew.work(execution, Inline())
            called += execution.began is not None
            if isinstance(execution.error, KeyboardInterrupt):
                raise execution.error
        pipeline.writer.flush()
        endings.announce_uncommitted(hooks)
        if was_idle and not changed and claimer.claimed == claimed:
            break
    return called
