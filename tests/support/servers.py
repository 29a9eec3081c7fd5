"""Throwaway servers on loopback, started from the binaries installed on this machine."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

HOST = "127.0.0.1"
DATABASE = "zmsched"
USER = "zmsched"
PATIENCE = 60

# A server has its own session, so it would outlive a test run that is killed. This script
# remembers the last pid it was sent, and cleans up when its input closes, however that comes about.
JANITOR = """
while read -r line; do pid=$line; done
if [ -n "$pid" ]; then kill -s "$1" "$pid"; sleep 2; fi
rm -rf "$2"
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _find(program: str) -> str | None:
    versions = Path("/usr/lib/postgresql").glob("[0-9]*/bin")
    newest_first = sorted(versions, key=lambda path: float(path.parent.name), reverse=True)
    places = [os.environ.get("PATH", os.defpath), *map(str, newest_first), "/usr/sbin"]
    return shutil.which(program, path=os.pathsep.join(places))


def _binary(program: str) -> str:
    path = _find(program)
    if path is None:
        raise FileNotFoundError(f"{program} is not installed.")
    return path


def _unprivileged() -> dict[str, Any]:
    """The arguments that make a subprocess drop root, which most of these servers refuse."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server(ABC):
    """A server whose data and port last from the first `start()` until `close()`."""

    programs: ClassVar[tuple[str, ...]]
    stop_signal: ClassVar[signal.Signals] = signal.SIGTERM
    crash_signal: ClassVar[signal.Signals] = signal.SIGKILL
    directory: Path

    def __init__(self) -> None:
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self._janitor: subprocess.Popen[bytes] | None = None

    @classmethod
    def installed(cls) -> bool:
        return all(_find(program) for program in cls.programs)

    @property
    @abstractmethod
    def url(self) -> str: ...

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the server, and return once it answers."""
        if self._process is not None and self._process.poll() is None:
            return
        if self._janitor is None:
            self._make_directory()
            self._initialize()
        self._process = self._spawn(self._command())
        self._tell_janitor(str(self._process.pid))
        deadline = time.monotonic() + PATIENCE
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.crash()
                raise self._failure("did not start")
            time.sleep(0.02)

    def stop(self) -> None:
        """Shut down cleanly, without waiting for clients to leave."""
        self._end(self.stop_signal)

    def crash(self) -> None:
        """Stop at once, so that the next start has to recover."""
        self._end(self.crash_signal)

    def close(self) -> None:
        """Stop the server and remove its data."""
        self.crash()
        if self._janitor is not None:
            self._janitor.kill()
            self._janitor.communicate()
            self._janitor = None
            shutil.rmtree(self.directory)

    @abstractmethod
    def _initialize(self) -> None:
        """Fill the new directory with what the server needs to start."""

    @abstractmethod
    def _command(self) -> list[str]: ...

    def _answers(self) -> bool:
        return self._exchange(None) is not None

    def _exchange(self, request: bytes | None) -> bytes | None:
        """Connect and, given a request, read the reply. None means that nothing answered."""
        try:
            with socket.create_connection((HOST, self.port), timeout=2) as connection:
                if request is None:
                    return b""
                connection.sendall(request)
                return connection.recv(1024)
        except OSError:
            return None

    def _make_directory(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix=f"zmsched-{type(self).__name__.lower()}-"))
        crash = self.crash_signal.name.removeprefix("SIG")
        self._janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", crash, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._hand_over(self.directory)

    def _tell_janitor(self, pid: str) -> None:
        assert self._janitor is not None
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(f"{pid}\n".encode())

    def _hand_over(self, path: Path) -> None:
        if account := _unprivileged():
            os.chown(path, account["user"], account["group"])

    def _write(self, name: str, *lines: str) -> None:
        path = self.directory / name
        path.write_text("".join(f"{line}\n" for line in lines))
        self._hand_over(path)

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        with (self.directory / "log").open("ab") as log:
            return subprocess.Popen(
                [_binary(command[0]), *command[1:]],
                cwd=self.directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **_unprivileged(),
            )

    def _run(self, command: list[str], stdin: str = "") -> None:
        with self._spawn(command) as process:
            process.communicate(stdin.encode())
        if process.returncode != 0:
            raise self._failure(f"failed in {command[0]}")

    def _end(self, signum: signal.Signals) -> None:
        if self._process is None:
            return
        self._process.send_signal(signum)
        try:
            self._process.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
        self._process = None
        self._tell_janitor("")

    def _failure(self, what: str) -> RuntimeError:
        log = (self.directory / "log").read_text(errors="replace")
        return RuntimeError(f"{type(self).__name__} {what}:\n{log[-4000:]}")


class Postgres(Server):
    programs = ("postgres", "initdb", "pg_isready", "pg_basebackup")
    stop_signal = signal.SIGINT
    # Unlike SIGKILL, this takes the backends down too. It still leaves no checkpoint.
    crash_signal = signal.SIGQUIT

    def __init__(self, durable: bool = False) -> None:
        super().__init__()
        self.durable = durable

    @property
    def url(self) -> str:
        return f"postgres://{USER}@{HOST}:{self.port}/{DATABASE}"

    def take_backup(self) -> None:
        """As a standby that stops following the server now would be."""
        target = ["-h", HOST, "-p", str(self.port), "-U", USER]
        self._run(["pg_basebackup", *target, "-D", "backup", "--checkpoint=fast", "--no-sync"])

    def fail_over(self) -> None:
        """Start the backup in the server's place. What was committed since is forgotten."""
        self.crash()
        shutil.rmtree(self.directory / "data")
        (self.directory / "backup").rename(self.directory / "data")
        self.start()

    def _initialize(self) -> None:
        options = ["--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run(["initdb", "--pgdata=data", f"--username={USER}", *options])
        self._run(
            ["postgres", "--single", "-F", "-D", "data", "-c", "exit_on_error=on", "postgres"],
            stdin=f"CREATE DATABASE {DATABASE}\n",
        )

    def _command(self) -> list[str]:
        return [
            *("postgres", "-D", "data", "-h", HOST, "-p", str(self.port)),
            "--unix_socket_directories=",
            "--max_connections=300",
            f"--fsync={'on' if self.durable else 'off'}",
        ]

    def _answers(self) -> bool:
        target = ["-h", HOST, "-p", str(self.port), "-U", USER, "-d", DATABASE]
        probe = subprocess.run([_binary("pg_isready"), "--quiet", *target], check=False)
        return probe.returncode == 0


class Standby(Postgres):
    """A hot standby that follows a primary, and tells it which rows its own readers still need."""

    def __init__(self, primary: Postgres, slot: str | None = None) -> None:
        super().__init__()
        self._primary, self._slot = primary, slot

    def _initialize(self) -> None:
        source = ["-h", HOST, "-p", str(self._primary.port), "-U", USER]
        slot = ["--create-slot", f"--slot={self._slot}"] if self._slot else []
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run(["pg_basebackup", *source, "-D", "data", *options, *slot])

    def _command(self) -> list[str]:
        feedback = ["--hot_standby_feedback=on", "--wal_receiver_status_interval=1"]
        # A standby refuses to start with a lower limit than its primary's.
        return [*super()._command(), *feedback, "--max_prepared_transactions=10"]


class MariaDB(Server):
    programs = ("mariadbd", "mariadb-install-db")

    def __init__(self, durable: bool = False) -> None:
        super().__init__()
        self.durable = durable

    @property
    def url(self) -> str:
        return f"mysql://{USER}@{HOST}:{self.port}/{DATABASE}"

    def _initialize(self) -> None:
        self._run(["mariadb-install-db", *self._storage(), "--skip-test-db"])
        self._write(
            "init.sql",
            f"CREATE DATABASE IF NOT EXISTS {DATABASE};",
            f"CREATE USER IF NOT EXISTS '{USER}'@'{HOST}';",
            f"GRANT ALL PRIVILEGES ON *.* TO '{USER}'@'{HOST}' WITH GRANT OPTION;",
        )

    def _storage(self) -> list[str]:
        return ["--no-defaults", f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]

    def _command(self) -> list[str]:
        return [
            "mariadbd",
            *self._storage(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            f"--init-file={self.directory}/init.sql",
            "--skip-name-resolve",
            "--character-set-server=utf8mb4",
            "--max-connections=300",
            # 2 still writes at each commit, so `crash()` loses nothing; it only skips the fsync.
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        ]

    def _answers(self) -> bool:
        # The port opens early; the greeting comes only after recovery and the init file.
        return bool(self._exchange(b""))


class PgBouncer(Server):
    """A pooler in transaction mode, in front of every database of the upstream server."""

    programs = ("pgbouncer",)
    # SIGTERM waits for clients in newer versions, and SIGQUIT is unhandled in older ones.
    stop_signal = signal.SIGKILL

    def __init__(self, upstream_url: str) -> None:
        super().__init__()
        self._upstream = urlsplit(upstream_url)

    @property
    def url(self) -> str:
        return f"postgres://{self._upstream.username}@{HOST}:{self.port}{self._upstream.path}"

    def _initialize(self) -> None:
        self._write("users.txt", f'"{self._upstream.username}" "{self._upstream.password or ""}"')
        self._write(
            "pgbouncer.ini",
            "[databases]",
            f"* = host={self._upstream.hostname} port={self._upstream.port or 5432}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = trust",
            "auth_file = users.txt",
            "pool_mode = transaction",
            "max_client_conn = 300",
            "server_login_retry = 1",
        )

    def _command(self) -> list[str]:
        return ["pgbouncer", "pgbouncer.ini"]


class Redis(Server):
    programs = ("redis-server",)

    @property
    def url(self) -> str:
        return f"redis://{HOST}:{self.port}/0"

    def _initialize(self) -> None:
        self._write("redis.conf", f"bind {HOST}", f"port {self.port}")

    def _command(self) -> list[str]:
        return ["redis-server", str(self.directory / "redis.conf")]

    def _answers(self) -> bool:
        return self._exchange(b"PING\r\n") == b"+PONG\r\n"
