"""The replica's handle on a child process. One thread owns it, but any may abort or kill it."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from ...outcome import MAX_TRACEBACK
from . import keeper, memory
from .program import DESCRIPTORS, Program

#: Seconds that a child process gets to exit, so that Sentry and the like can send buffered data.
EXIT_HOOKS = 2.0


class Gone(Exception):
    """The child has ended."""


class Child:
    def __init__(self, program: Program) -> None:
        #: The jobs that the child process can run. It sends their names once it has started.
        self.names: frozenset[str] = frozenset()
        self.idle_since = 0.0
        #: The process's memory just before it last ran a job that has a `max_memory`. The pool
        #: compares it with the present memory to see how much the process has grown.
        self.megabytes_before: float | None = None
        #: The last part of what the process wrote to stderr while starting, or of its crash dump if
        #: it crashed later. It is shown with the error when the process fails.
        self.last_words = b""
        self.status: int | None = None
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = [
                (ours.enter_context(near), theirs.enter_context(far))
                for near, far in (socket.socketpair() for _ in range(3))
            ]
            (channel, self._lifeline, self._words), far_ends = zip(*pairs, strict=True)
            for each in (channel, *far_ends):
                # gevent or setdefaulttimeout() may have made the socket non-blocking.
                os.set_blocking(each.fileno(), True)
            theirs.callback(os.close, stderr := os.dup(2))
            passed = far_ends[0].fileno(), stderr
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(os.getpid()), *program.command],
                stdin=far_ends[1],
                stderr=far_ends[2],
                pass_fds=passed,
                cwd=program.directory,
                env={**program.environment, DESCRIPTORS: " ".join(map(str, passed))},
                # In a session of its own, it gets no Ctrl-C or signal meant for our process group.
                start_new_session=True,
            )
            ours.pop_all()
        self._channel = Connection(channel.detach())
        self._words.setblocking(False)
        self._poll = select.poll()
        for source in (self._channel, self._lifeline, self._words):
            self._poll.register(source.fileno(), select.POLLIN)

    def send(self, message: object) -> None:
        """Send the child process a message. If it has ended, the next `receive` raises."""
        with suppress(OSError):
            if isinstance(message, bytes):
                self._channel.send_bytes(message)
            else:
                self._channel.send(message)

    def receive(self, seconds: float) -> object | None:
        """Return the next message, or None after `seconds`. Raises `Gone` if the process ended."""
        ready = dict(self._poll.poll(max(0, seconds) * 1000))
        if self._channel.fileno() in ready:
            try:
                return self._channel.recv()  # type: ignore[no-any-return]
            except (EOFError, OSError):
                raise Gone from None
        if self._lifeline.fileno() in ready:
            raise Gone
        if ready:
            self._read_words()
        return None

    def _read_words(self) -> None:
        with suppress(OSError):
            while more := self._words.recv(2**16):
                self.last_words = (self.last_words + more)[-MAX_TRACEBACK // 2 :]

    def forget_words(self) -> None:
        self._read_words()
        self.last_words = b""

    def is_silent(self) -> bool:
        """Whether there is nothing to `receive`. An idle process sends only when it is exiting."""
        self._read_words()
        return not self._poll.poll(0)

    def megabytes(self, exact_above: float) -> float:
        return memory.megabytes_below(self._keeper.pid, exact_above)

    def abort(self, reason: str) -> None:
        with suppress(OSError):
            self._lifeline.send(f"{reason}\n".encode())

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def end(self, patience: float = EXIT_HOOKS) -> None:
        """Ask the child to exit, kill it after `patience`, and wait for all its descendants."""
        if self.status is not None:
            return
        self.send(None)
        deadline = time.monotonic() + patience
        with suppress(Gone):
            while (left := deadline - time.monotonic()) > 0:
                self.receive(left)
        self.kill()
        self.status = self._keeper.wait()
        # If the keeper process was itself killed, it has not sent the child's exit status.
        with suppress(OSError, ValueError):
            self.status = int(self._lifeline.recv(16))
        self._read_words()
        for each in (self._channel, self._lifeline, self._words):
            each.close()

    def how_it_ended(self) -> str:
        assert self.status is not None
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {each.value: each.name for each in signal.Signals}
        how = f"was killed by {names.get(-self.status, f'signal {-self.status}')}"
        hint = ", as when the system runs out of memory" if -self.status == signal.SIGKILL else ""
        return how + hint
