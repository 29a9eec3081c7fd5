"""Holds an old snapshot open for a part of the storm, so that replicas work by bookmarks."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from django.db import Error, connection

from django_zmsched.store.bookmarks import indexes, looks
from tests.support.threads import in_thread

#: A replica runs this first. It changes nothing in how the replica chooses to scan.
PRELUDE = "from tests.chaos import snapshot; snapshot.report_looks()\n"
#: The snapshot stays open for up to this many more seconds, until every seat has used bookmarks.
OVERTIME = 30


def _log():
    return Path(os.environ["CHAOS_STARTS"], "looks")


def report_looks():
    """Write a line whenever this replica looks for jobs to claim by going on from its bookmarks."""
    go_on = looks.Bookmarks._go_on

    def go_on_and_report(self, only):
        went_on = go_on(self, only)
        if went_on and self._shelf is indexes.FOR_CLAIMS:
            with _log().open("a") as log:
                log.write(f"{os.environ['CHAOS_SEAT']} {os.getpid()} {time.time()}\n")
        return went_on

    looks.Bookmarks._go_on = go_on_and_report


def _looks():
    lines = _log().read_text().split("\n")[:-1] if _log().exists() else []
    return [(int(seat), int(pid), float(at)) for seat, pid, at in map(str.split, lines)]


class OldSnapshot:
    """It is open from a quarter of the load's `seconds` to three quarters, as a backup would be."""

    def __init__(self, seats, seconds):
        self._seats = seats
        #: When the snapshot was opened. A restart or a failover ends it, and it is opened again.
        self._opened = []
        self._held_for = 0
        self._thread = in_thread(self._run, seconds)

    def wait(self):
        self._thread.result()

    def _run(self, seconds):
        time.sleep(seconds / 4)
        began = time.monotonic()
        end = began + seconds / 2
        while not self._is_over(end):
            with suppress(Error):
                self._hold(end)
            connection.close()
        self._held_for = time.monotonic() - began

    def _hold(self, end):
        with connection.cursor() as cursor:
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            self._opened.append(time.time())
            while not self._is_over(end):
                cursor.execute("SELECT 1")  # This raises if the server has gone.

    def _is_over(self, end):
        time.sleep(0.1)
        late = time.monotonic() - end
        return late > OVERTIME or (late > 0 and not self.breaches())

    def breaches(self):
        """Return the seats that have not used bookmarks since the snapshot was last opened."""
        if not self._opened:
            return ["no snapshot was opened"]
        seen = {seat for seat, _, at in _looks() if at > self._opened[-1]}
        return [f"seat {seat.number}" for seat in self._seats if seat.number not in seen]

    def summary(self):
        by_process = Counter(pid for _, pid, _ in _looks())
        return (
            f"open for {self._held_for:.0f} s in {len(self._opened)} transactions; "
            f"{len(by_process)} processes made {by_process.total():,} looks by bookmarks"
        )
