"""Rows of every kind, which one release leaves and the other takes up. `side` names the first."""

from datetime import UTC, datetime

from django.core.management import call_command

from django_zmsched import batch
from django_zmsched.models import Job
from tests.chaos.load import persist
from tests.chaos.tasks import EVENTS, atomic, callback, flow, gate
from tests.support.waiting import until

from .tasks import PER_HOUR, held, hourly, mended, noted, parent

HALF = PER_HOUR // 2
FAR = datetime(2100, 1, 1, tzinfo=UTC)
#: Those that must end as done, by what they are left as.
KINDS = {
    "keyed": "done",
    "dead": "dead",
    "running": "running",
    "published": "published",
    "dated": "pending",
    "member": "pending",
    "flow": "waiting",
    "parent": "waiting",
    "child": "pending",
}


def _enqueue(task, key, *args, **options):
    return persist(lambda: task.using(dedupe_key=key, **options).enqueue(*args))


def _coalesce(side):
    key = f"coalesced {side}"
    return persist(lambda: noted.using(coalesce_key=key, queue=side).enqueue(key))


def _await(job):
    persist(lambda: job.wait(60))


def _state(key):
    job = persist(lambda: Job.objects.get(dedupe_key=key))
    return "waiting" if job.state == "pending" and job.waits_for else job.state


def _send(side, n):
    persist(lambda: flow.send(f"flow {side}", "event", n, dedupe_key=str(n)))


def leave(side):
    persist(lambda: call_command("zmsched", "pause", "--queue", side))
    for n in range(HALF):
        _await(_enqueue(hourly, f"hourly {side} {n}", side))
    _enqueue(atomic, f"keyed {side}")
    _enqueue(mended, f"dead {side}")
    _enqueue(held, f"running {side}")
    _enqueue(atomic, f"published {side}", queue="relayed", priority=1)
    _enqueue(atomic, f"dated {side}", due_at=FAR)
    _enqueue(flow, f"flow {side}")
    _send(side, 0)
    _enqueue(parent, f"parent {side}", side)
    _coalesce(side)
    member = atomic.using(dedupe_key=f"member {side}", queue=side)
    persist(lambda: batch([member.prepare()], then=callback.prepare()))
    persist(lambda: noted.schedule(side, cron="* * * * * *", payload={"key": f"stored {side}"}))
    for kind, state in KINDS.items():
        key = f"{kind} {side}"
        until(lambda key=key, state=state: _state(key) == state, 60, key.__str__)


def take_up(side):
    rated = [_enqueue(hourly, f"hourly {side} {n}", side) for n in range(HALF, PER_HOUR + HALF)]
    assert not _enqueue(atomic, f"keyed {side}").created
    coalesced = _coalesce(side)
    assert not coalesced.created
    gate(f"dead {side}").touch()
    dead = persist(lambda: Job.objects.get(dedupe_key=f"dead {side}"))
    assert "not yet" in dead.error and persist(dead.replay)
    assert persist(lambda: Job.objects.get(dedupe_key=f"dated {side}")).due_at == FAR
    assert persist(lambda: atomic.move(f"dated {side}", due_at=datetime.now(UTC)))
    for n in range(EVENTS):  # The first is a repeat.
        _send(side, n)
    persist(lambda: call_command("zmsched", "resume", "--queue", side))
    for job in (coalesced, *rated[:HALF]):
        _await(job)
