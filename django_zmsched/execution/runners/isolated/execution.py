"""The child process's side of an isolated job's attempt."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ....common.watchdog import Alarm
from ....declare.jobspec import JobSpec
from ...context import Context
from ...jobs import JobExecution
from . import messages
from .interrupts import Interrupts

#: The child process sends progress to the replica at most once in this many seconds.
_SPACING = 0.1


class ChildExecution(JobExecution):
    #: The replica logs aborts, so this process does not log them a second time.
    logs_abort = False
    _told_at = 0.0
    _to_tell: Alarm | None = None

    def __init__(
        self,
        start: messages.Start,
        spec: JobSpec,
        lease: float,
        interrupts: Interrupts,
        tell: Callable[[object], None],
    ) -> None:
        super().__init__(start.claim, spec, lease, lambda _: None)
        # Use the attempts and timeout that the replica sent. After a deploy, this process may have
        # newer code that declares different ones.
        self.attempts_allowed, self.timeout = start.attempts, start.timeout
        self.payload_json, self.metadata_json = start.payload_json, start.metadata_json
        self._interrupts, self._tell = interrupts, tell
        interrupts.exits = spec.handler.adapter.pool is not None
        self.after_checkpoint = lambda: tell(messages.Checkpointed())

    def call(self, ctx: Context) -> Any:
        """Call the handler. An abort interrupts only it, not its middleware or our commit."""
        if self.handler.is_async:
            return self._await(super().call(ctx))
        try:
            self._interrupts.inside = self.signal
            self.signal.raise_if_aborted()
            return super().call(ctx)
        finally:
            self._interrupts.inside = None

    async def _await(self, handler: Awaitable[Any]) -> Any:
        """Await the handler, and let an abort interrupt it meanwhile.

        An abort cancels the handler. If the handler is blocking the event loop, so that it cannot
        be cancelled, `Aborted` is raised in it instead.
        """
        self._interrupts.inside, self._interrupts.loop = self.signal, asyncio.get_running_loop()
        try:
            return await handler
        finally:
            self._interrupts.inside = self._interrupts.loop = None

    def encrypt_writes(self) -> None:
        super().encrypt_writes()
        self._tell(messages.ReadEncrypted())

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        self._interrupts.cancel(task)

    def start_timer(self) -> None:
        super().start_timer()
        if self.atomic and self.timeout is not None:
            self._tell(messages.TimerStarted())

    def report_progress(self, done: float, total: float | None) -> None:
        super().report_progress(done, total)
        if self._to_tell is None:
            if (wait := self._told_at + _SPACING - time.monotonic()) > 0:
                self._to_tell = Alarm(wait, self._tell_progress)
            else:
                self._tell_progress()

    def _tell_progress(self) -> None:
        self._to_tell, self._told_at = None, time.monotonic()
        if self.progress and not self.ended:
            self._tell(messages.Progressed(self.progress, self.detail_json))
