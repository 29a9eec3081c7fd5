"""Migrate under load, replace the replicas, and roll the code back without unmigrating."""

import pickle
import time
from collections import Counter
from pathlib import Path

from django.db import connection

from django_zmsched.models import Batch, InboxItem, Job, LimitKey, Replica
from tests.app import celery
from tests.app.models import Effect
from tests.chaos.faults import SABOTAGE
from tests.chaos.load import Promises, persist
from tests.chaos.storm import await_the_end, judge, listed
from tests.chaos.tasks import gate
from tests.support.waiting import until

from . import rows, spans
from .audit import RolloutAudit
from .releases import OLD_RELEASE, succeed

SIDES = ("old", "new")
#: Seconds past the end of a stage's work, for its batches to call back.
PATIENCE = 30


class Deployment:
    """Two replicas and a caller of one release."""

    def __init__(self, release, number, options, folder, sabotage=""):
        self.release, self._record = release, folder / f"promises {number}"
        prelude = sabotage and f"import django; django.setup()\n{sabotage}"
        self.replicas = [release.start(prelude=prelude) for _ in range(2)]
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
        for kind in ("accepted", "cancelled", "moved", "damaged"):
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
    ends = time.monotonic() + options.seconds / len(spans.STAGES)
    before = [each.effects() for each in deployments]
    while time.monotonic() < ends or any(
        each.effects() < count + 20 for each, count in zip(deployments, before, strict=True)
    ):
        assert time.monotonic() < ends + 60, "The replicas of one release do no work."
        time.sleep(0.25)


def _await_none(jobs):
    unfinished = jobs.filter(finished_at=None).values_list("dedupe_key", "state")
    until(lambda: not persist(unfinished.exists), 120, lambda: list(unfinished[:5]))


def _mistimed(stage):
    """The batches that have called back too soon, or have not though their stage is over."""
    ended = spans.STAGES[: spans.STAGES.index(stage) + 1]
    batches = persist(lambda: dict(spans.members().values_list("batch_id", "dedupe_key")))
    names = {f"batch {id}": key for id, key in batches.items()}
    due = {name for name, key in names.items() if spans.last_stage(key) in ended}
    calls = Effect.objects.filter(key__in=names).values_list("key", flat=True)
    deadline = time.monotonic() + PATIENCE
    while due - (called := persist(lambda: set(calls.all()))) and time.monotonic() < deadline:
        time.sleep(0.25)
    return [(stage, names[name]) for name in sorted(due ^ called)]


def _await_a_dropped_notice():
    """Without one, the run would not show that such a batch is found again."""
    ours = InboxItem.objects.filter(job_id__in=spans.members().values("batch_id"))
    dropped = ours.filter(state="done", notice_at=None)
    until(lambda: persist(dropped.exists), 60, lambda: list(ours.values("state", "notice_at")))


def run(options, old, new, broker, starts: Path):
    began, promises, mistimed = time.monotonic(), Promises(), []

    def go_through(stage, sides, *deployments):
        """`sides` are the releases that have web processes in this stage."""
        releases = {side: {"old": old, "new": new}[side] for side in sides}
        for caller in [each.call("spans", "begin", side, stage) for side, each in releases.items()]:
            succeed(caller)
        succeed(deployments[-1].release.call("spans", "advance"))
        _work(options, *deployments)
        _await_none(spans.members().exclude(due_at=rows.FAR))
        mistimed.extend(_mistimed(stage))
        print(f"{time.monotonic() - began:4.0f} s: the stage {stage!r} is over")

    def start_celery(release):
        return celery.start_worker(release, broker.url, pool="threads", concurrency=4)

    # No Celery worker runs while a release leaves its rows, so a published job stays so.
    succeed(old.manage("migrate"))
    first = Deployment(old, 0, options, starts)
    succeed(old.call("rows", "leave", "old"))
    go_through("old", ["old"], first)
    succeed(new.manage("migrate"))
    if options.without == "rate-memory":
        persist(lambda: LimitKey.objects.update(starts=[], admitted=[]))
    go_through("migrated", SIDES, first)
    _await_a_dropped_notice()

    second = Deployment(new, 1, options, starts, SABOTAGE.get(options.without, ""))
    worker = start_celery(new)
    go_through("mixed", SIDES, first, second)
    first.stop_calling(promises)
    first.stop(starts / "running old")
    gate("running old").touch()
    succeed(new.call("rows", "take_up", "old"))
    go_through("new", ["new"], second)

    _await_none(Job.objects.filter(dedupe_key__in=[f"{kind} old" for kind in rows.KINDS]))
    worker.stop()
    succeed(new.call("rows", "leave", "new"))
    succeed(old.manage("migrate"))  # The release step of a deploy runs it again.
    third, worker = Deployment(old, 2, options, starts), start_celery(old)
    go_through("mixed again", SIDES, second, third)
    second.stop_calling(promises)
    second.stop(starts / "running new")
    gate("running new").touch()
    succeed(old.call("rows", "take_up", "new"))
    go_through("old again", [], third)
    third.stop_calling(promises)
    await_the_end(endless=["durable", "noted", "hourly"])
    third.stop(), worker.stop()

    promises.accepted.update(f"{kind} {side}" for kind in rows.KINDS for side in SIDES)
    promises.accepted.update(spans.members().values_list("dedupe_key", flat=True))
    audit = RolloutAudit(promises, starts, SIDES, mistimed)
    took = time.monotonic() - began
    print(f"\nUpgrade on {connection.display_name}, seed {options.seed}, {took:.0f} s")
    print(f"Jobs:      {len(audit.states):,} with keys: {listed(Counter(audit.states.values()))}")
    shares = ", ".join(f"{each.effects():,}" for each in (first, second, third))
    print(f"Effects:   {shares} by the replicas of {OLD_RELEASE}, of this tree, and rolled back")
    lasting = spans.members().values("batch_id").distinct().count()
    print(f"Batches:   {Batch.objects.count():,}, with {lasting} that outlast a stage")
    return judge(audit.checks())
