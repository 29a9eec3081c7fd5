"""A TCP proxy on loopback that fails on request, the way networks do."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

HOST = "127.0.0.1"
CHUNK = 65536


@dataclass
class _Trap:
    pattern: bytes
    after: bool
    sprung: threading.Event = field(default_factory=threading.Event)


class _Link:
    """One client's connection, with a thread for each direction."""

    def __init__(
        self,
        client: socket.socket,
        server: socket.socket,
        take_trap: Callable[[bytes, bytes], _Trap | None],
    ) -> None:
        self._client = client
        self._server = server
        self._take_trap = take_trap
        self._cut_at_reply: _Trap | None = None
        self.flowing = threading.Event()
        self.flowing.set()
        self.thread = threading.Thread(target=self._run, daemon=True)
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self) -> None:
        for end in (self._client, self._server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()

    def _run(self) -> None:
        with self._client, self._server:
            replies = threading.Thread(target=self._forward_replies, daemon=True)
            replies.start()
            self._forward_requests()
            replies.join()

    def _receive(self, end: socket.socket) -> bytes:
        try:
            data = end.recv(CHUNK)
        except OSError:
            data = b""
        # A stall holds back the end of the stream too: neither side learns that the other left.
        self.flowing.wait()
        return data

    def _forward_requests(self) -> None:
        earlier = b""
        with suppress(OSError):
            while data := self._receive(self._client):
                trap = self._take_trap(earlier, data)
                if trap and not trap.after:
                    self.cut()
                    trap.sprung.set()
                    return
                if trap:
                    self._cut_at_reply = trap
                self._server.sendall(data)
                earlier = (earlier + data)[-CHUNK:]
            self._server.shutdown(socket.SHUT_WR)

    def _forward_replies(self) -> None:
        with suppress(OSError):
            while data := self._receive(self._server):
                if trap := self._cut_at_reply:
                    self.cut()
                    trap.sprung.set()
                    return
                self._client.sendall(data)
        self.cut()


class Proxy:
    """Forwards connections from its own `port` to another port on loopback."""

    def __init__(self, port: int) -> None:
        self._target = port
        self._refusing = False
        self._links: list[_Link] = []
        self._traps: list[_Trap] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._listener = socket.create_server((HOST, 0))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self.port: int = self._listener.getsockname()[1]

    def __enter__(self) -> Self:
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing.set()
        # Closing a listener does not wake a thread blocked in accept(); a connection does.
        with self._listener, socket.create_connection((HOST, self.port)):
            self._acceptor.join()
        self.cut()
        for link in self._present():
            link.thread.join()

    def cut(self) -> None:
        """Close every present connection."""
        for link in self._present():
            link.cut()

    def stall(self) -> None:
        """Keep present connections open but forward nothing on them. New ones work."""
        for link in self._present():
            link.flowing.clear()

    def resume(self) -> None:
        """Let stalled connections flow again, beginning with what was held back."""
        for link in self._present():
            link.flowing.set()

    def refuse(self, refusing: bool = True) -> None:
        """Close new connections as they arrive. Present ones go on."""
        self._refusing = refusing

    def retarget(self, port: int) -> None:
        """Send new connections to another port."""
        self._target = port

    def cut_on(self, pattern: bytes, *, after: bool) -> threading.Event:
        """Cut the next connection whose client sends `pattern`, and then set the event.

        The server never sees the request unless `after` is true; then the cut comes with the
        first byte of its reply. A statement that the driver has prepared is sent by name, and
        so does not match its text.
        """
        trap = _Trap(pattern, after)
        with self._lock:
            self._traps.append(trap)
        return trap.sprung

    def _present(self) -> list[_Link]:
        with self._lock:
            return list(self._links)

    def _take_trap(self, earlier: bytes, data: bytes) -> _Trap | None:
        with self._lock:
            for trap in self._traps:
                # A pattern may straddle two reads, but must end in this one.
                overlap = earlier[max(0, len(earlier) - len(trap.pattern) + 1) :]
                if trap.pattern in overlap + data:
                    self._traps.remove(trap)
                    return trap
        return None

    def _accept(self) -> None:
        while not self._closing.is_set():
            client, _ = self._listener.accept()
            server = self._connect()
            if server is None:
                client.close()
                continue
            link = _Link(client, server, self._take_trap)
            with self._lock:
                self._links = [*(old for old in self._links if old.thread.is_alive()), link]
                link.thread.start()

    def _connect(self) -> socket.socket | None:
        if self._refusing or self._closing.is_set():
            return None
        try:
            return socket.create_connection((HOST, self._target))
        except OSError:
            return None
