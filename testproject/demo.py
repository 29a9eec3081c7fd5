"""`make demo`: the admin and three replicas on one SQLite file, until Ctrl-C."""

import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import django
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

MANAGE = Path(__file__).with_name("manage.py")
HOST = "127.0.0.1"
_printing = threading.Lock()


def say(text: str) -> None:
    with _printing:
        print(text, flush=True)


class QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """The pages refresh themselves, and their requests would bury the replicas' lines."""


class Replica:
    def __init__(self, number: int) -> None:
        self._label = f"replica {number}"
        # In a session of its own, or Ctrl-C and our signal would be two, and skip the grace.
        self.process = subprocess.Popen(
            [sys.executable, "-u", MANAGE, "runscheduler"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._label_output)
        self._reader.start()

    def _label_output(self) -> None:
        with self.process as process:
            say(f"[{self._label}] started as process {process.pid}")
            for line in process.stdout:
                say(f"[{self._label}] {line.rstrip()}")
        say(f"[{self._label}] ended with status {process.returncode}")

    def wait(self) -> None:
        self._reader.join()


def create_login() -> str:
    password = secrets.token_hex(4)
    rights = {"is_staff": True, "is_superuser": True}
    user, _ = get_user_model().objects.update_or_create(username="admin", defaults=rights)
    user.set_password(password)
    user.save()
    return f"admin / {password}"


def serve(port: int) -> ThreadedWSGIServer:
    from django.contrib.staticfiles.handlers import StaticFilesHandler

    try:
        server = ThreadedWSGIServer((HOST, port), QuietHandler)
    except OSError:
        say(f"Port {port} is taken, so the admin is on another.")
        server = ThreadedWSGIServer((HOST, 0), QuietHandler)
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "testproject.showcase.settings"
    django.setup()
    from .showcase.seed import seed

    call_command("migrate", verbosity=0)
    login = create_login()
    seed()
    server = serve(int(os.environ.get("DEMO_PORT", 8000)))
    say(f"\nAdmin: http://{HOST}:{server.server_port}/admin/django_zmsched/")
    say(f"Login: {login}")
    say("One shop has 100 pages to import. Watch the small shops' pages take turns with them.")
    say("Some jobs fail on purpose, so that the admin has something to show. Ctrl-C ends it all.\n")

    replicas: list[Replica] = []
    stopped: SimpleQueue[int] = SimpleQueue()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: stopped.put(number))
    with ExitStack() as cleanup:
        for number in (1, 2, 3):
            replicas.append(replica := Replica(number))
            cleanup.callback(replica.wait)
        for replica in replicas:
            cleanup.callback(replica.process.terminate)
        stopped.get()
        say("\nStopping the replicas.")
    say("The demo has ended.")


if __name__ == "__main__":
    main()
