"""Migrate under load, replace the replicas, and roll the code back without unmigrating."""

import pickle
import time
from collections import Counter
from pathlib import Path

from django.db import connection

from django_zmsched.models import Job, LimitKey, Replica
from tests.app import celery
from tests.app.models import Effect
from tests.chaos.load import Promises, persist
from tests.chaos.storm import await_the_end, judge, listed
from tests.support.waiting import until

from . import rows, tasks
from .audit import RolloutAudit
from .releases import succeed

#: Only the new release has handlers for these.
NEW_NAMES = ("flow", "flow child", "once", "once isolated", "isolated", "plain limited")
SIDES = ("old", "new")


class Deployment:
    """Two replicas and a caller of one release."""

    def __init__(self, release, number, options, folder):
        self.release, self._record = release, folder / f"promises {number}"
        self.replicas = [release.start() for _ in range(2)]
        for replica in self.replicas:
            own = Replica.objects.filter(name__contains=f":{replica.pid}:")
            until(lambda own=own: persist(own.exists), 120, lambda each=replica: each.output)
        self._caller = release.call("callers", "load", number, options.seed, str(self._record))
        until(lambda: "Calling." in self._caller.output, 120, lambda: self._caller.output)

    def effects(self):
        return persist(Effect.objects.filter(pid__in=[each.pid for each in self.replicas]).count)

    def stop_calling(self, promises):
        assert self._caller.stop() == 0, self._caller.output
        made = pickle.loads(self._record.read_bytes())
        for kind in ("accepted", "cancelled", "moved"):
            getattr(promises, kind).update(getattr(made, kind))

    def stop(self, running=None):
        """The replica that runs the job of this trace is killed, to leave its claims behind."""
        holder = running and int(running.read_text().split()[-1])
        for replica in self.replicas:
            if replica.pid == holder:
                replica.kill()
            else:
                assert replica.stop() == 0, replica.output


def _work(options, *deployments):
    """For a stage's share of the time, and until each has done a share of the work."""
    ends, before = time.monotonic() + options.seconds / 5, [each.effects() for each in deployments]
    while time.monotonic() < ends or any(
        each.effects() < count + 20 for each, count in zip(deployments, before, strict=True)
    ):
        assert time.monotonic() < ends + 60, "The replicas of one release do no work."
        time.sleep(0.25)


def _await_none(jobs):
    unfinished = jobs.filter(finished_at=None).values_list("dedupe_key", "state")
    until(lambda: not persist(unfinished.exists), 120, lambda: list(unfinished[:5]))


def run(options, old, new, broker, starts: Path):
    began, promises = time.monotonic(), Promises()

    def start_celery(release):
        return celery.start_worker(release, broker.url, pool="threads", concurrency=4)

    # No Celery worker runs while a release leaves its rows, so a published job stays so.
    succeed(old.manage("migrate"))
    first = Deployment(old, 0, options, starts)
    succeed(old.call("rows", "leave", "old"))
    _work(options, first)
    succeed(new.manage("migrate"))
    if options.without == "rate-memory":
        persist(lambda: LimitKey.objects.update(starts=[], admitted=[]))
    _work(options, first)

    second, worker = Deployment(new, 1, options, starts), start_celery(new)
    _work(options, first, second)
    first.stop_calling(promises)
    first.stop(starts / "running old")
    tasks.gate("running old").touch()
    succeed(new.call("rows", "take_up", "old"))
    _work(options, second)

    # As the manual says, what only the new release can run ends before the code goes back.
    second.stop_calling(promises)
    _await_none(Job.objects.filter(name__in=NEW_NAMES))
    _await_none(Job.objects.filter(dedupe_key__in=[f"{kind} old" for kind in rows.KINDS]))
    worker.stop()
    succeed(new.call("rows", "leave", "new"))
    succeed(old.manage("migrate"))  # The release step of a deploy runs it again.
    third, worker = Deployment(old, 2, options, starts), start_celery(old)
    _work(options, second, third)
    second.stop(starts / "running new")
    tasks.gate("running new").touch()
    succeed(old.call("rows", "take_up", "new"))
    third.stop_calling(promises)
    await_the_end(endless=["durable", "noted", "hourly"])
    third.stop(), worker.stop()

    promises.accepted.update(f"{kind} {side}" for kind in rows.KINDS for side in SIDES)
    audit = RolloutAudit(promises, starts, SIDES)
    took = time.monotonic() - began
    print(f"\nUpgrade on {connection.display_name}, seed {options.seed}, {took:.0f} s")
    print(f"Jobs:      {len(audit.states):,} with keys: {listed(Counter(audit.states.values()))}")
    shares = ", ".join(f"{each.effects():,}" for each in (first, second, third))
    print(f"Effects:   {shares} by the replicas of 1.0, of this tree, and of 1.0 again")
    return judge(audit.checks())
