"""Jobs that real processes can discover."""

import os
import re
import threading
import time
from pathlib import Path

from django.db import transaction

from django_zmsched import Fixed, job

from .models import Effect


def note(key, detail=""):
    Effect.objects.create(key=key, detail=str(detail))


def trace(folder, word):
    """A mark that no rollback removes, and that needs no database."""
    with Path(folder, word).open("a") as marks:
        marks.write(f"{os.getpid()}\n")


def wait_for_file(folder, word, signal=None):
    while not Path(folder, word).exists() and not (signal and signal.aborted):
        time.sleep(0.01)


@job(name="record")
def record(key, detail=""):
    note(key, detail)
    return key


@job(name="record.atomic", atomic=True, backoff=Fixed(0.2))
def record_atomic(key, detail=""):
    note(key, detail)


@job(name="fail", attempts=2, backoff=Fixed(60))
def fail(message="boom"):
    raise ValueError(message)


@job(name="gated")
def gated(ctx, folder, obedient=False):
    """Runs until a file named `go` appears or, if obedient, until its signal aborts."""
    trace(folder, "started")
    wait_for_file(folder, "go", ctx.signal if obedient else None)
    trace(folder, "ended")


@job(name="gated.atomic", atomic=True)
def gated_atomic(folder):
    note("gated")
    trace(folder, "started")
    wait_for_file(folder, "go")


@job(name="marks.early")
def marks_early(ctx, folder):
    """Holds its own row's lock, if it is frozen after `started`."""
    with transaction.atomic():
        note("marked")
        ctx.mark_done()
        trace(folder, "started")
        wait_for_file(folder, "go")


@job(name="marks.late")
def marks_late(ctx, folder):
    """Does not look at its signal. Its connection opens only after `go`."""
    trace(folder, "started")
    wait_for_file(folder, "go")
    try:
        with transaction.atomic():
            note("marked")
            ctx.mark_done()
    finally:
        trace(folder, "ended")


@job(name="smiles")
def smiles():
    return "\N{GRINNING FACE}"


smiles_atomically = job(name="smiles.atomic", atomic=True)(lambda: smiles())


@job(name="frowns", attempts=1)
def frowns():
    raise ValueError("\N{SLIGHTLY FROWNING FACE}")


@job(name="reports.progress", atomic=True)
def reports_progress(ctx, folder):
    note("reporting")
    ctx.progress(1, 2)
    wait_for_file(folder, "go")


@job(name="long")
def long(folder, seconds):
    trace(folder, "started")
    time.sleep(seconds / 2)
    trace(folder, "computing")
    deadline = time.monotonic() + seconds / 2
    while time.monotonic() < deadline:
        sum(range(1000))


@job(name="poison")
def poison():
    os._exit(1)


@job(name="stuck", timeout=0.2, attempts=1)
def stuck():
    threading.Event().wait()


@job(name="stuck.in_c", timeout=0.2, attempts=1)
def stuck_in_c():
    re.match(r"(a+)+$", "a" * 64 + "!")


_ballast = []


@job(name="grow")
def grow(megabytes):
    _ballast.append(b"x" * megabytes * 2**20)
    note("grown")
