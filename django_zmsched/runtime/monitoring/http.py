import socket
import socketserver
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from ...common import threads
from ...common.logs import logger
from ...exceptions import InvalidOption
from .status import Status


class Reply(NamedTuple):
    status: HTTPStatus
    text: str
    content_type: str = "text/plain; charset=utf-8"


class Probes:
    def __init__(self) -> None:
        self.status: Callable[[], Status] = lambda: Status(unready=["it is starting"])
        self._started = time.monotonic()

    def answer(self, path: str) -> Reply:
        if path == "/metrics":
            return self._metrics()
        if path not in ("/livez", "/readyz"):
            return Reply(HTTPStatus.NOT_FOUND, "Try /livez, /readyz or /metrics.\n")
        status = self.status()
        faults = status.stalls if path == "/livez" else [*status.stalls, *status.unready]
        if faults:
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, "\n".join([*dict.fromkeys(faults), ""]))
        return Reply(HTTPStatus.OK, "ok\n")

    def _metrics(self) -> Reply:
        try:
            from . import metrics
        except ModuleNotFoundError as error:
            return Reply(HTTPStatus.NOT_IMPLEMENTED, f"{error}\n")
        text = metrics.render(self.status().meter, time.monotonic() - self._started)
        return Reply(HTTPStatus.OK, text, metrics.CONTENT_TYPE)


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 10

    def do_GET(self) -> None:
        reply = self.server.probes.answer(self.path.partition("?")[0].rstrip("/"))
        body = reply.text.encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a line for every probe would drown the log."""


class _Server(socketserver.ThreadingTCPServer):
    """A plain TCP server, since `HTTPServer` would ask DNS for its own name before it listens."""

    daemon_threads = True
    request_queue_size = 64
    # Not on Windows, where this option would let two servers share a port.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, host: str, port: int, probes: Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probes = probes
        super().__init__((host, port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # An OSError means that the client has left.
            logger.exception("An HTTP request could not be answered")


def _bind(address: str, probes: Probes) -> _Server:
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or len(port) > 5 or not 0 < int(port) < 2**16:
        raise InvalidOption(
            f"--http must be HOST:PORT, such as 127.0.0.1:9100 or 0.0.0.0:9100, not {address!r}"
        )
    try:
        return _Server(host.strip("[]"), int(port), probes)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        why = getattr(error, "strerror", None) or error
        raise InvalidOption(f"--http cannot listen on {address}: {why}") from None


@contextmanager
def serving(address: str | None) -> Iterator[Probes]:
    probes = Probes()
    if address is None:
        yield probes
        return
    with _bind(address, probes) as server:
        threads.keep_running("http", lambda: server.serve_forever(0.2))
        try:
            yield probes
        finally:
            server.shutdown()
