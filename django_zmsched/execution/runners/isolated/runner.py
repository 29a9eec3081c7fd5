"""The replica's side of an isolated job: it sends the job to a child process, and watches it."""

import logging
import math
import pickle
import time
from contextlib import suppress
from dataclasses import replace

from django.db import Error

from .... import clock
from ....common.logs import log_job
from ....common.watchdog import Alarm
from ....exceptions import MemoryExceeded, ProcessDied
from ....store import connections, wakeups
from ....store.jobs.lifecycle import START_WITHIN
from ....store.limits import starts
from ....store.records import Failure
from ...context import on_abort
from ...jobs import JobExecution
from ...outcome import Outcome, failure_of, storable
from . import messages
from .child import EXIT_HOOKS, Child, Gone
from .pool import CannotStart, Pool

#: Seconds between checks of a running job's timeout and memory.
_LOOK = 0.05
#: If a job's process gets SIGTERM, we wait this many seconds to see whether the replica is shutting
#: down too. If it is not, we kill the process.
_SAME_SIGNAL = 2.0


class IsolatedExecution(JobExecution):
    """An isolated job as the replica sees it. `ChildExecution` calls the handler in the child."""

    isolated = True

    def __init__(self, job: JobExecution, pool: Pool) -> None:
        super().__init__(job.claim, job.spec, job.lease, job.report_interruption)
        self.process_runner = ProcessRunner(pool)
        own = self.options.kill_after
        self.kill_after = job.spec.kill_after if own is None else own


class ProcessRunner:
    """Runs one isolated job. `start` borrows a child process, and `call` runs the job in it."""

    _child: Child

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def start(self, execution: IsolatedExecution) -> bool:
        try:
            child = self._child_for(execution)
        except CannotStart as error:
            cause = Failure(storable(str(error))[:500], storable(error.output), "")
            execution.reported = Outcome("unstarted", cause=cause)
            return False
        if child:
            self._child = child
        return child is not None

    def call(self, execution: IsolatedExecution) -> None:
        _InChild(execution, self._child, self._pool).see_through()

    def clean_up(self, execution: IsolatedExecution) -> None:
        """Do nothing, since the child process cleans up after the handler itself."""

    def _child_for(self, execution: IsolatedExecution) -> Child | None:
        """Return a child process that is ready, or None if the job must not begin any more.

        We hold on to the job while a process starts, so that the job keeps its place in the queue.
        """
        pool, spec = self._pool, execution.spec
        child = pool.borrow_idle(spec)
        if child and time.monotonic() - execution.offered_at < START_WITHIN:
            return child
        if child is None and execution.claim.limit_key:
            # Starting a process is slow, so a rate limit must not count the job as started yet.
            # An error here is ignored, since `_confirm` records the real start.
            with suppress(Error), connections.brief(pool.lease):
                starts.postpone([execution.claim])
        if not (child := child or pool.borrow_new(spec, lambda: execution.signal.aborted)):
            return None
        confirmed = False
        try:
            stands = self._confirm(execution)
            confirmed = stands and not (pool.closing or execution.signal.aborted)
        finally:
            if not confirmed:
                pool.give_back(child)
        return child if confirmed else None

    def _confirm(self, execution: IsolatedExecution) -> bool:
        """Record that the job starts now, and return whether it may.

        A database error gives False: the job is requeued, and the process is kept for its next try.
        """
        with suppress(Error), connections.brief(self._pool.lease):
            if now := starts.confirm(execution.claim):
                execution.claim = execution.claim._replace(started_at=now)
                return True
        return False


class _InChild:
    """Watches one job in a child process, and enforces its timeout and memory limit."""

    def __init__(self, execution: IsolatedExecution, child: Child, pool: Pool) -> None:
        self._execution, self._child, self._pool = execution, child, pool
        self._clock = clock.current()
        self._times_out_at: float | None = None
        self._terminated_at = math.inf
        self._measured_at = execution.began = time.monotonic()
        self._kill: Alarm | None = None

    def see_through(self) -> None:
        execution, child, stays, patience = self._execution, self._child, False, 0.0
        now = None if self._clock is clock.SYSTEM else self._clock.now()
        try:
            on_abort(execution.signal, self._abort)
            if execution.signal.aborted:
                self._abort()
            if not execution.atomic:
                self._start_timer()
            policy = execution.attempts_allowed, execution.timeout
            texts = execution.payload_json, execution.metadata_json
            child.send(messages.Start(execution.claim, *texts, execution.name, *policy, now))
            ended = self._await_end()
            self._take(ended)
            stays, patience = ended.stays, EXIT_HOOKS
        except Gone:
            self._pool.end(child, 0)
            self._die(ProcessDied(f"its process {child.how_it_ended()}"))
        except ProcessDied as death:
            self._pool.end(child, 0)
            self._die(death)
        finally:
            on_abort(execution.signal, None)
            # Do not reuse the process after an abort, which could arrive late and hit its next job.
            if stays and not execution.signal.aborted:
                self._pool.give_back(child)
            else:
                self._pool.end(child, patience)
            if self._kill:
                self._kill.cancel()
        execution.ended = execution.began and time.monotonic()

    def _abort(self) -> None:
        """Tell the child process to abort, and schedule its kill. Any thread may call this."""
        if self._kill is None:
            self._kill = Alarm(self._execution.kill_after, self._kill_at_last)
            self._child.abort(str(self._execution.signal.reason))

    def _kill_at_last(self) -> None:
        self._execution.killed = self._execution.reported is None
        self._child.kill()

    def _start_timer(self) -> None:
        if self._execution.timeout is not None:
            self._times_out_at = clock.elapsed(self._clock) + self._execution.timeout

    def _await_end(self) -> messages.Ended:
        while True:
            match message := self._child.receive(_LOOK):
                case messages.Ended():
                    return message
                case messages.Progressed(progress, detail_json):
                    self._execution.progress, self._execution.detail_json = progress, detail_json
                case messages.Checkpointed():
                    self._execution.note_checkpoint(self._execution.claim.advanced())
                case messages.ReadEncrypted():
                    self._execution.encrypt_writes()
                case messages.Announced(only_ready):
                    wakeups.tell_local(only_ready)
                case messages.TimerStarted():
                    self._start_timer()
                case messages.Terminated():
                    self._terminated_at = min(self._terminated_at, time.monotonic())
            if message is None or time.monotonic() - self._measured_at > _LOOK:
                self._enforce_limits()

    def _enforce_limits(self) -> None:
        execution, most = self._execution, self._execution.spec.max_memory
        now = self._measured_at = time.monotonic()
        overdue = self._times_out_at and clock.elapsed(self._clock) >= self._times_out_at
        # Do not declare a timeout while there is an unread message from the child, since that
        # message may say that the job ended in time.
        if overdue and self._child.is_silent():
            self._times_out_at = None
            execution.time_out()
        if most and (used := self._child.megabytes(most)) > most:
            raise MemoryExceeded(
                f"its processes used {used:,.0f} MB, and were killed, since max_memory is {most:,}"
            )
        if now - self._terminated_at > _SAME_SIGNAL and not self._pool.closing:
            raise ProcessDied("its process was ended by SIGTERM")

    def _take(self, ended: messages.Ended) -> None:
        execution = self._execution
        if ended.timed_out and not execution.timed_out_at:
            execution.time_out()
        execution.reported, execution.lacks_connection = ended.outcome, ended.lacks_connection
        if ended.outcome.kind == "unstarted":
            execution.began = None
        if ended.error and (failure := ended.outcome.failure):
            execution.error = RuntimeError(failure.kind)
            with suppress(Exception):  # If it cannot be unpickled, the RuntimeError stays.
                execution.error = pickle.loads(ended.error)
            BaseException.add_note(execution.error, f"In its own process:\n{failure.traceback}")

    def _die(self, death: ProcessDied) -> None:
        execution = self._execution
        if execution.killed:
            what = f"was killed, since it still ran {execution.kill_after:g} s after its abort"
            log_job(logging.WARNING, execution.claim, what)
        if execution.signal.aborted:
            return
        if words := self._child.last_words.decode(errors="replace").strip():
            death.add_note(words)
        execution.error = death = death.with_traceback(None)
        assert execution.began is not None
        if execution.handler.adapter.outlives_process:
            outcome = Outcome("setback", cause=failure_of(death))
        else:
            outcome = Outcome("died", failure=failure_of(death))
        execution.reported = replace(
            outcome,
            progress_json=execution.progress_json(),
            detail_json=execution.detail_json,
            seconds=time.monotonic() - execution.began,
        )
