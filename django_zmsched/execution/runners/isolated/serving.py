"""The main loop of a child process: it runs isolated jobs from its replica, one by one."""

import asyncio
import contextvars
import faulthandler
import os
import pickle
import select
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from django.db import connections

from .... import clock, compat
from ....common import processes, threads
from ....declare import adapters, middleware, registry
from ....store import wakeups
from ....store.transitions import Retried
from ... import attempt, errors
from ...calls import call_async, call_sync
from ...context import abort, on_abort
from ...observers import Observers
from ...outcome import UNSTARTED
from ..resources import Resources
from . import memory, messages, streams
from .execution import ChildExecution
from .interrupts import SIGNAL, Interrupts

#: A handler is likely to take these signals over, so they are restored before the next job.
_RESTORED = (
    *(signal.SIGALRM, signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, SIGNAL),
)


class _Terminated(BaseException):
    pass


def serve(channel: Connection, stderr: int) -> None:
    _Server(channel).serve(stderr)


class _Server:
    """Receives jobs from the replica, and acts as their `Runner` in this child process."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._setup: messages.Setup = channel.recv()
        find = registry.discover if self._setup.modules else partial(registry.load, None)
        self._jobs = dict(registry.after_set_up(find(), isolated=True).jobs)
        for name, module in self._setup.modules.items():
            self._jobs[name] = registry.Registry([import_module(module)]).job_named(name)
        middleware.hooks()
        for library in adapters.libraries:
            library.worker_starts()
        self._interrupts = Interrupts()
        connections.close_all()  # Importing the project's modules may have connected.
        self._resources = Resources("job", self._setup.lease)
        self._resources.install()
        self._clean, self._directory = contextvars.copy_context(), os.getcwd()
        #: The lock is reentrant, since a signal handler sends messages too.
        self._sending = threading.RLock()
        self._current: ChildExecution | None = None
        #: The reason for which the replica aborted the current job. It is kept here because aborts
        #: use another socket, and so can arrive before the job itself.
        self._reason: str | None = None
        self._waiting = self._terminated = self._is_spoilt = False
        self._jobs_run = 0

    def serve(self, stderr: int) -> None:
        threads.keep_running("orders", self._obey, processes.take_stdin())
        wakeups.local.add(lambda only_ready: self._tell(messages.Announced(only_ready)))
        with processes.handling([signal.SIGTERM], self._on_sigterm):
            self._handlers = {number: signal.getsignal(number) for number in _RESTORED}
            _hand_over_stderr(stderr)
            self._streams = streams.state()
            self._blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            self._umask = os.umask(0o077)  # The mask can only be read by setting it.
            os.umask(self._umask)
            self._channel.send(messages.Ready(messages.VERSION, frozenset(self._jobs)))
            try:
                while run := self._next():
                    self._channel.send(ended := self._run(run))
                    if not ended.stays:
                        self._interrupts.cancel_queries()
                        break
            except _Terminated:
                # We got SIGTERM between jobs. The replica may have just sent us one, so report it
                # as not started, which costs the job no attempt.
                self._channel.send(messages.Ended(UNSTARTED, stays=False))
            except (EOFError, ConnectionError):
                self._perish()
        for library in adapters.libraries:
            library.worker_stops()
        self._resources.close()

    def _next(self) -> messages.Start | None:
        self._waiting = True
        if self._terminated:
            raise _Terminated
        if not self._channel.poll(Resources.IDLE_SECONDS):
            self._resources.close()  # The process stays, since it is slow to start.
        run: messages.Start | None = self._channel.recv()
        self._waiting = False
        return run

    def _on_sigterm(self, *_: object) -> None:
        """Exit if no job is running. Otherwise only tell the replica about the signal.

        The signal may be part of the replica's shutdown, which gives running jobs time to finish.
        """
        self._terminated = True
        if self._waiting:
            self._waiting = False
            raise _Terminated
        self._tell(messages.Terminated())

    def _tell(self, message: object) -> None:
        """Send the replica a message, but only during a job, since nobody listens in between."""
        if os.getpid() == self._pid:
            with self._sending, suppress(OSError):
                if self._current:
                    self._channel.send(message)

    def _obey(self, orders: int) -> None:
        while select.select([orders], [], []) and (said := os.read(orders, 1024)):
            self._reason = self._reason or said.decode().split()[0]
            self._abort_current()
        self._perish()

    def _abort_current(self) -> None:
        if self._reason and (execution := self._current):
            if self._reason == "timeout":
                execution.time_out()
            abort(execution.signal, self._reason)

    def _perish(self) -> None:
        """Kill this process and its group, since the replica has gone or has finished with us.

        We cannot leave that to the keeper process, which may have been killed.
        """
        self._interrupts.end_queries()
        os.killpg(0, signal.SIGKILL)

    def _run(self, start: messages.Start) -> messages.Ended:
        spec = self._jobs[start.name]
        execution = ChildExecution(start, spec, self._setup.lease, self._interrupts, self._tell)
        self._context = self._clean.copy()
        if start.now:
            self._context.run(clock.given.set, clock.Stopped(start.now))
        self._current = execution
        self._abort_current()
        ended = self._attempt(execution)
        self._jobs_run += execution.began is not None
        if self._is_spoilt or self._is_used_up(execution, ended):
            ended = ended._replace(stays=False)
        # Reporting the failure may have run queries, so reset the connections again.
        if execution.error is not None:
            self._resources.after_handler(None)
        with self._sending:
            self._current = None
        return ended

    def _is_used_up(self, execution: ChildExecution, ended: messages.Ended) -> bool:
        error, pool = execution.error, execution.handler.adapter.pool
        if pool is None:
            # Exit after a job fails. The job may have damaged this process, or may have failed
            # because an earlier job did.
            on_purpose = error is not None and errors.asks_to_run_again(error)
            return ended.outcome.kind == "raised" and not on_purpose
        jobs, kilobytes = pool.jobs_per_child, pool.kilobytes_per_child
        return bool(
            isinstance(error, SystemExit | MemoryError)
            or (jobs and self._jobs_run >= jobs)
            or (kilobytes and memory.resident(self._pid) * 1024 > kilobytes)
        )

    def start(self, execution: ChildExecution) -> bool:
        return self._resources.prepare(execution)

    def call(self, execution: ChildExecution) -> None:
        on_abort(execution.signal, self._interrupts.request)
        if execution.handler.is_async:
            task = self._loop.create_task(self._call_async(execution), context=self._context)
            while not task.done():
                # A task that an earlier handler left running may raise the first two of these, and
                # the handler may cancel our task. In each case, go on until our task is done.
                with suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                    self._loop.run_until_complete(task)
        else:
            self._context.run(call_sync, execution)

    def clean_up(self, execution: ChildExecution) -> None:
        if os.getpid() != self._pid:  # We are a fork that the handler made, and must not report.
            os._exit(0)
        self._is_spoilt = streams.state() != self._streams
        self._restore()
        execution.error = self._resources.after_handler(execution.error)

    async def _call_async(self, execution: ChildExecution) -> None:
        self._sync_calls.adopt_task()
        for alias, session in self._resources.sessions.items():
            connections[alias] = session.connection
        await call_async(execution)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    @cached_property
    def _sync_calls(self) -> compat.SyncCalls:
        return compat.SyncCalls(ThreadPoolExecutor(1, initializer=self._resources.install))

    def _restore(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        os.umask(self._umask)
        with suppress(OSError):
            os.chdir(self._directory)
        with suppress(Exception):
            sys.stdout.flush()

    def _attempt(self, execution: ChildExecution) -> messages.Ended:
        """Make the attempt, and report a failure here, where the error still has its traceback."""
        failures: list[BaseException] = []
        keeping = Observers(lambda name, at, error: failures.append(error))
        observers = keeping if self._setup.passes_errors else Observers()
        fate = attempt.run(execution, self, observers).fate
        # Send the retry delay that we chose, so that the replica stores the one that we logged.
        delay = fate.delay if isinstance(fate, Retried) else execution.outcome.delay
        return messages.Ended(
            replace(execution.outcome, delay=delay),
            # Exit after an abort: `Aborted` can be raised at any line, and may corrupt any state.
            stays=not (execution.signal.aborted or self._terminated),
            lacks_connection=execution.lacks_connection,
            timed_out=execution.interruption is not None,
            error=_pickled(failures[0]) if failures else None,
        )


def _pickled(error: BaseException) -> bytes:
    try:
        return pickle.dumps(error)
    except Exception:
        return pickle.dumps(RuntimeError(type(error).__qualname__))


def _hand_over_stderr(replicas: int) -> None:
    """From now on, send this process's stderr to the replica's stderr, the descriptor `replicas`.

    Until now stderr was a socket that the replica reads. Only crash dumps still go there.
    """
    sys.stderr.flush()
    # Omit the C stack: only the end of a crash dump is kept, and the Python frames matter more.
    python_only = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(os.dup(2), all_threads=False, **python_only)
    os.dup2(replicas, 2)
    os.close(replicas)
    stdout: Any = sys.stdout
    with suppress(AttributeError):
        stdout.reconfigure(line_buffering=True)  # A kill would lose buffered output.
