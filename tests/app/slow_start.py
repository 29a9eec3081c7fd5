"""A project whose children are slow to load. Only processes that name this module know it."""

import os
import time
from pathlib import Path

from django_zmsched import Fixed, Limit, job

from .tasks import note, trace, wait_for_file

FOLDER = os.environ["SLOW_FOLDER"]

if os.getpgrp() == os.getpid():  # Only a child leads its group.
    trace(FOLDER, "loading")
    time.sleep(float(os.environ["SLOW_SECONDS"]))
    while Path(FOLDER, "hold").exists():
        time.sleep(0.01)


def _starts(word="", fails=False, gated=False):
    note("start", f"{word} {time.time()}")
    if gated:
        wait_for_file(FOLDER, "go")
    if fails:
        raise ValueError


def _declare(name, limit=None, isolated=True):
    return job(name=name, isolated=isolated, attempts=1, backoff=Fixed(0), limit=limit)(_starts)


free = _declare("free")
hourly = _declare("hourly", Limit("hourly", rate="1/h"))
spaced = _declare("spaced", Limit("spaced", rate="1/2s"))
ordered = _declare("ordered", Limit("ordered", ordered=True))
in_thread = _declare("in.thread", isolated=False)
hourly_in_thread = _declare("hourly.in.thread", Limit("in.thread", rate="1/h"), isolated=False)
