"""Jobs that run in processes of their own. Only processes that name this module know them."""

import asyncio
import ctypes
import io
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.db import connection

from django_zmsched import Aborted, Fixed, Retry, Snooze, job
from django_zmsched.execution.runners.isolated.interrupts import Interrupts

from .models import Effect
from .tasks import note, record, trace, wait_for_file

LONG_QUERY = {
    "postgresql": "SELECT pg_sleep(600) AS endless",
    "mysql": "SELECT SLEEP(600) AS endless",
    "sqlite": "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
}
# A child and a grandchild, and a daemon that leaves the group and outlives its parent.
FAMILY = """
sh -c 'echo $$ >> family; sleep 600 & echo $! >> family; wait' &
setsid -f sh -c 'trap "" TERM; echo $$ >> family; exec sleep 600'
wait
"""
_ballast = []


def isolated(name, **options):
    return job(name=name, isolated=True, **{"attempts": 1, "backoff": Fixed(0), **options})


@contextmanager
def watched(folder):
    trace(folder, "started")
    try:
        yield
    except Aborted as error:
        trace(folder, f"aborted-{error.reason}")
        raise
    finally:
        note("finally")


def query():
    with connection.cursor() as cursor:
        cursor.execute(LONG_QUERY[connection.vendor])


def query_for_ever():
    while True:
        with suppress(Exception):
            query()


def _sleep_in_pool(folder):
    trace(folder, "family")
    time.sleep(600)


def use_pool(folder):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(_sleep_in_pool, [folder] * 3)


@isolated("does", kill_after=1.5)
def does(ctx, folder, what):
    with watched(folder):
        {
            "sleep": lambda: time.sleep(600),
            "signal": lambda: ctx.signal.wait(600),
            "lock": lambda: threading.Event().wait(),
            "python": lambda: any(False for _ in iter(int, 1)),
            "c": lambda: sum(range(10**15)),  # It holds the GIL, and looks at no signal.
            "query": query,
            "queries": query_for_ever,
            "subprocess": lambda: subprocess.run(["sh", "-c", FAMILY], cwd=folder),
            "pool": lambda: use_pool(folder),
            "gate": lambda: wait_for_file(folder, "go"),
        }[what]()


@isolated("awaits", kill_after=5)
async def awaits(folder, blocking=False):
    trace(folder, "started")
    try:
        time.sleep(600 * blocking)
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0.5)  # Where a second interruption would strike.
        await Effect.objects.acreate(key="finally")


@isolated("tidies", kill_after=20)
def tidies():
    """Its child is slow to cancel queries, as on a busy machine."""
    insist = Interrupts._insist
    Interrupts._insist = lambda self: (time.sleep(0.3), insist(self))
    try:
        while True:
            time.sleep(0.01)
    finally:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(1)")
        note("finally")


@isolated("dies", attempts=2)
def dies(ctx, how):
    if ctx.attempt == 1:
        {
            "segfault": lambda: ctypes.string_at(0),
            "exit": lambda: os._exit(3),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "term": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(600)),
        }[how]()


@isolated("leaks", max_memory=250)
def leaks(megabytes, in_subprocess=False):
    if in_subprocess:
        hog = f"import time; kept = b'x' * {megabytes} * 2**20; time.sleep(600)"
        subprocess.run([sys.executable, "-c", hog])
    for _ in range(megabytes // 10):
        _ballast.append(b"x" * 10 * 2**20)
        time.sleep(0.002)
    return os.getpid()


@isolated("prints")
def prints(megabytes):
    for stream in (sys.stdout, sys.stderr):
        stream.write(("#" * 1023 + "\n") * 1024 * megabytes)
    return "x" * 200_000


@isolated("sees")
def sees(ctx):
    logging.getLogger(__name__).warning("logged by %s", ctx.name)
    found = signal.signal(signal.SIGALRM, lambda *_: None) is signal.SIG_DFL
    record.enqueue("enqueued")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    leads = os.getpgrp() == os.getpid()
    return [ctx.correlation_id, ctx.metadata, found, leads, sys.stdin.read()]


@isolated("reports", atomic=True)
def reports(ctx, folder):
    note("atomic")
    ctx.progress(1, 2)
    trace(folder, "started")
    wait_for_file(folder, "go")


@isolated("where")
def where(ctx):
    return os.getpid()


@isolated("where.async")
async def where_async():
    return (await Effect.objects.acreate(key="async")).pid


@isolated("reads.setting")
def reads_setting(name):
    return getattr(settings, name), record.using(delay=5).enqueue("later").due_at


@isolated("raises")
def raises():
    raise KeyError("missing")


def _once(ctx, folder, fails=False):
    trace(folder, "started")
    if fails and ctx.attempt == 1:
        raise ValueError
    wait_for_file(folder, "go")


once = job(name="once", rerun=False, backoff=Fixed(0))(_once)
once_isolated = job(name="once.isolated", rerun=False, isolated=True, kill_after=0)(_once)


@isolated("spoils")
def spoils(how, fails=False):
    {
        "stdout": lambda: sys.stdout.close(),
        "stderr": lambda: sys.stderr.close(),
        "stdin": lambda: sys.stdin.close(),
        "both": lambda: (sys.stdout.close(), sys.stderr.close()),
        "replaced": lambda: setattr(sys, "stdout", None),
        "rewrapped": lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.detach())),
        "ascii": lambda: sys.stdout.reconfigure(encoding="ascii"),
        "descriptors": lambda: os.closerange(0, 3),
        "redirected": lambda: os.dup2(os.open(os.devnull, os.O_RDONLY), 1),
        "umask": lambda: os.umask(0o777),
        "mask": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
    }[how]()
    if fails:
        raise KeyError("its own")


@isolated("speaks")
def speaks(word):
    for stream in (sys.stdout, sys.stderr):
        stream.write(f"\N{CHECK MARK} {word}\n")
    return [
        sys.stdin.read(),
        os.umask(0o22) == 0o777,
        len(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    ]


@isolated("ends", attempts=2, throws=LookupError)
def ends(ctx, folder, how):
    trace(folder, "started")
    if len(Path(folder, "started").read_text().split()) == 1:
        raise {
            "error": ValueError,
            "retry": Retry(after=0),
            "snooze": Snooze(after=0),
            "throws": LookupError,
        }[how]
