"""The replicas, and what is done to them."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack

from django_zmsched.models import Job, Replica
from django_zmsched.store.jobs import operations
from tests.model import guards
from tests.support.proxy import Proxy
from tests.support.threads import in_thread
from tests.support.waiting import until

from .load import persist
from .reruns import CELERY, EVERYONE, Touches
from .tasks import gate, once, starts_of

LEASE, POLL = 3, 0.25
WEIGHTS = {"SIGKILL": 4, "SIGSTOP": 3, "SIGTERM": 3, "cut": 4, "stall": 3, "database restart": 1}
RELAY_WEIGHTS = {"Celery worker killed": 1, "broker restart": 1}

#: Logging as some projects have it. The factory sets one of our fields, and the filter may raise.
UNRULY_LOGGING = """
import logging, random
plain = logging.getLogRecordFactory()
def factory(*args, **kwargs):
    record = plain(*args, **kwargs)
    record.correlation_id = "-"
    return record
logging.setLogRecordFactory(factory)
logging.getLogger("django_zmsched").addFilter(lambda record: 1 / random.randrange(3))
"""

#: It refuses a name that is gone, where an assignment would leave the guard in place.
_PATCH = """
from unittest import mock
patch = lambda owner, name, value: mock.patch.object(owner, name, value).start()
"""
_WEAKEN_FENCE = """
from django_zmsched.store.engines import sql
from django_zmsched.store.engines.postgres import workflows
from django_zmsched.store.jobs import results
# The statements of a checkpoint took their copies of the fence at import.
for owner, name in [(workflows, "_ADD_STEP"), (sql, "ADVANCE"), (sql, "FENCE")]:
    assert sql.FENCE in getattr(owner, name), name
    patch(owner, name, getattr(owner, name).replace(sql.FENCE, {fence!r}))
mark_done = results.mark_done
patch(results, "mark_done", lambda *given, again, last: mark_done(*given, again=True, last=last))
"""
_SNIPPETS = {
    "fence": _WEAKEN_FENCE.format(fence="id = %s AND 0 < %s AND 0 < %s::bigint")
    + """
from django_zmsched.execution.jobs import JobExecution
# Its look at the signal would hide most of what the fence stops.
patch(JobExecution, "guard_commit", lambda self: (self.result_json(), self.mark_done()))
""",
    "claim-id": _WEAKEN_FENCE.format(fence="id = %s AND token = %s AND 0 < %s::bigint"),
    "start-record": """
from django_zmsched.store.jobs import claims
patch(claims, "record_start", lambda claim, rerun: True)
""",
    "containment": """
from django_zmsched.runtime.worker import pipeline
del pipeline.Dead
""",
    "health": """
from django_zmsched.runtime.worker.service import WorkerService
from django_zmsched.runtime.worker.writer import Writer
patch(Writer, "poll", lambda self: 1 / 0)
patch(WorkerService, "problems", lambda self: iter(()))
""",
    "cursor": """
from django_zmsched.store import db
from django_zmsched.store.schedules import cursors
rows = lambda seen: db.rows(cursors.Schedule).filter(pk__in=[each.id for each in seen])
patch(cursors, "take", lambda seen, now, most: list(rows(seen)))
""",
    "reaper": """
from django_zmsched.store import replicas
patch(replicas, "reap", lambda: False)
""",
    "plain-step": """
import random
from django_zmsched.store.workflows import checkpoints
save = checkpoints.save
is_plain = lambda write: write.call.kind == "step" and write.point.finished and not write.atomic
is_lost = lambda write: is_plain(write) and random.random() < 0.2
patch(checkpoints, "save", lambda write: write.point if is_lost(write) else save(write))
""",
    "batch-search": """
from django_zmsched.store import batches
patch(batches, "notice_unlinked", lambda now, below: (0, None))
""",
}
#: Python that takes one guard out of a replica, to show that the audit would notice.
SABOTAGE = {
    **{guard: _PATCH + snippet for guard, snippet in _SNIPPETS.items()},
    **{
        guard: f"from tests.model import guards; patches = guards.without({guard!r})"
        for guard in guards.GUARDS
    },
}


class Seat:
    """A place for one replica, with its own way to the database."""

    def __init__(self, number, start, proxy, pids):
        self._pids = pids
        self.number, self._start, self.proxy = number, start, proxy
        self.free = threading.Lock()
        self.restart()

    def restart(self):
        self.process = self._start(self)
        self._pids.add(self.process.pid)

    def name(self):
        own = Replica.objects.filter(name__contains=f":{self.process.pid}:")
        return persist(lambda: own.values_list("name", flat=True).first())


class Faults(ExitStack):
    def __init__(self, start, replicas, server, seed, relay=None):
        super().__init__()
        self._server, self._relay, self._chance = server, relay, random.Random(seed)
        self._server_free, self._relay_free = threading.Lock(), threading.Lock()
        self.touches = Touches(margin=LEASE)
        self.seats = [
            Seat(n, start, server and self.enter_context(Proxy(server.port)), self.touches.replicas)
            for n in range(replicas)
        ]
        self.injected = Counter()
        self.unclean_exits = []
        #: When a replica was killed, whether all else was calm, and the ids of what it held.
        self.kills = []
        #: The stretches of time whose commits the database has forgotten.
        self.forgotten = []
        self._threads = []
        for seat in self.seats:
            until(seat.name, timeout=60)

    def calm_kill(self, turn):
        """Kill a replica that has work while nothing else is wrong, and let that play out."""
        if turn:
            seat = self.seats[turn % len(self.seats)]
            name = until(seat.name)
            until(lambda: Job.objects.filter(state="running", replica=name).exists())
        else:
            seat = self._await_a_run_of_once()
        with self.touches.touching(seat.process.pid):
            self._kill(seat, calm=True)
        self.injected["SIGKILL"] += 1
        time.sleep(LEASE + 4 * POLL)

    def _await_a_run_of_once(self):
        """The seat that has begun one. By chance alone, a short run may kill none."""
        seats = {until(seat.name): seat for seat in self.seats}
        running = Job.objects.filter(state="running", name=once.name, replica__in=seats)
        holders = running.order_by("-pk").values_list("dedupe_key", "replica")
        [name, *_] = until(lambda: [name for key, name in holders.all() if starts_of(key).exists()])
        return seats[name]

    def inject(self):
        weights = WEIGHTS if self._server else dict.fromkeys(["SIGKILL", "SIGSTOP", "SIGTERM"], 1)
        weights = weights | (RELAY_WEIGHTS if self._relay else {})
        [kind] = self._chance.choices(list(weights), list(weights.values()))
        seat, ends_in_a_cut = self._chance.choice(self.seats), self._chance.random() < 0.5
        lock, act = {
            "SIGKILL": (seat.free, lambda: self._kill(seat)),
            "SIGSTOP": (seat.free, lambda: self._freeze(seat)),
            "SIGTERM": (seat.free, lambda: self._terminate(seat)),
            "cut": (seat.free, lambda: seat.proxy.cut()),
            "stall": (seat.free, lambda: self._stall(seat, ends_in_a_cut)),
            "database restart": (self._server_free, lambda: _restart(self._server)),
            "Celery worker killed": (self._relay_free, lambda: self._relay.kill_worker()),
            "broker restart": (self._relay_free, lambda: _restart(self._relay.broker)),
        }[kind]
        # Faults of different replicas overlap; those of one follow each other.
        lock.acquire()
        self.injected[kind] += 1
        self._threads.append(in_thread(self.touches.touching(self._victim(kind, lock, seat))(act)))
        self._threads[-1].add_done_callback(lambda _: lock.release())

    def _victim(self, kind, lock, seat):
        """On SQLite, a replica that stands still may hold the one write lock."""
        if lock is self._server_free or (kind == "SIGSTOP" and not self._server):
            return EVERYONE
        return CELERY if lock is self._relay_free else seat.process.pid

    def fail_over(self, load):
        """To a standby that has missed the last seconds, and with them the claims of slow jobs."""
        queue = f"failover {len(self.forgotten)}"
        with self._server_free, load.paused, self.touches.touching(EVERYONE):
            persist(lambda: operations.pause_queue(queue))
            load.enqueue_for_a_failover(queue)
            began = time.time()
            self._server.take_backup()
            persist(lambda: operations.resume_queue(queue))
            _await_claims(queue)
            self._server.fail_over()
            self.forgotten.append((began, time.time()))
            persist(lambda: operations.resume_queue(queue))
            # Once their tokens are given out again, only the claim's id stops the first runs.
            _await_claims(queue)
            gate(queue).touch()
        self.injected["failover"] += 1

    def settle(self):
        for thread in self._threads:
            thread.result(300)

    def _kill(self, seat, calm=False):
        name = until(seat.name, timeout=120)
        killed_at = time.time()
        seat.process.kill()
        held = Job.objects.filter(state="running", replica=name).exclude(started_at=None)
        self.kills.append(
            (killed_at, calm, name, persist(lambda: list(held.values_list("pk", flat=True))))
        )
        seat.restart()

    def _freeze(self, seat):
        until(seat.name, timeout=120)
        seat.process.signal(signal.SIGSTOP)
        time.sleep(LEASE + 1)
        seat.process.signal(signal.SIGCONT)

    def _terminate(self, seat):
        until(seat.name, timeout=120)
        if status := seat.process.stop():
            self.unclean_exits.append(status)
        seat.restart()

    def _stall(self, seat, ends_in_a_cut):
        seat.proxy.stall()
        time.sleep(LEASE + 1)
        # Resumed, a statement that was long given up on reaches the server after all.
        seat.proxy.cut() if ends_in_a_cut else seat.proxy.resume()


def _await_claims(queue):
    """Of one job at least. The rest get a lease, since other faults may keep them waiting."""
    jobs = Job.objects.filter(queue=queue)
    until(lambda: persist(jobs.filter(state="running").exists), timeout=120)
    deadline = time.monotonic() + LEASE
    until(lambda: not persist(jobs.filter(state="pending").exists) or time.monotonic() > deadline)


def _restart(server):
    server.crash()
    server.start()
