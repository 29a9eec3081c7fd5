"""Moves, cancels and replays jobs, in the caller's transaction, waiting for any locks."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from ... import encryption, payloads
from ...common import current, values
from ...declare.prepared import check_expiry
from ...exceptions import InvalidOption
from ...models import Job, PausedQueue
from ...models.jobs import UNFINISHED
from .. import db, encrypting, wakeups
from ..workflows import inbox
from . import cascade, changes, joins, keys, lifecycle, wait_ends
from .cascade import States
from .key_dates import AWAITS_KEY

#: Matches jobs that are in `ctx.sleep`, alone or together with other waits. It does not match a job
#: that only waits for an event named "sleep".
_SLEEPS = Q(waits_for__startswith="sleep:") | Q(
    Q(waits_json__startswith='[["sleep", ') | Q(waits_json__contains='], ["sleep", '),
    waits_for__startswith="any:",
)
_MAY_HURRY = Q(Q(waits_for=None) | _SLEEPS, ~AWAITS_KEY, state="pending", stage="later")
#: For each action that an operator can take, the jobs to which it applies.
APPLIES = {
    "run": _MAY_HURRY | Q(state="published"),
    "move": Q(state__in=UNFINISHED),
    "cancel": Q(state__in=UNFINISHED),
    "replay": Q(state="dead", finished_at__isnull=False),
}


@dataclass
class Changed:
    """The jobs that an action has changed, with the state that each had. `len` counts them all."""

    asked: States
    #: The children and parents to which the action was carried on.
    relatives: States
    #: The jobs that were not moved, because they expire before the new date.
    expiring: Set[Job] = frozenset()

    def __len__(self) -> int:
        return len(self.asked) + len(self.relatives)


def find(names: Iterable[str], dedupe_key: str) -> Job | None:
    job = next(iter(db.rows(Job).filter(keys.holder(names, dedupe_key))), None)
    if job and job.finished and keys.lapsed(job.finished_at, job.dedupe_seconds, db.now()):
        return None
    return job


def move(which: Q, due_at: datetime, *, leaves_expiring: bool = False) -> Changed:
    """Give the matching jobs a new due time.

    If a job would expire before that time, this raises `InvalidOption`. With `leaves_expiring`,
    such a job is reported instead, and is not moved.
    """
    expiring = set()

    def change(job: Job, now: datetime) -> None:
        try:
            check_expiry(lifecycle.expires_of(job), due_at)
        except InvalidOption:
            if not leaves_expiring:
                raise
            expiring.add(job)
        else:
            move = partial(lifecycle.move, now=now, due_at=due_at)
            wait_ends.follow(job, now, move, only_sleeps=False)

    return replace(change_matching(which & APPLIES["move"], change), expiring=expiring)


def cancel(which: Q) -> Changed:
    def change(job: Job, now: datetime) -> None:
        if job.finished:
            lifecycle.note_request(job, now, "cancel-too-late", state=job.state)
        else:
            lifecycle.cancel(job, now)

    def then(jobs: list[Job], now: datetime) -> States:
        return cascade.cancel_children((job for job in jobs if job.state == "cancelled"), now)

    return change_matching(which & ~Q(state="cancelled"), change, then)


def cancellable_members(batch_id: UUID) -> Q:
    """Match the batch's unfinished jobs, except those that another caller also enqueued."""
    shared = joins.by_others(batch_id).filter(job_id=OuterRef("pk"))
    return Q(~Exists(shared), batch_id=batch_id) & APPLIES["cancel"]


def replay(which: Q) -> Changed:
    return change_matching(which & APPLIES["replay"], lifecycle.replay, cascade.revive)


def hurry(which: Q) -> Changed:
    def change(job: Job, now: datetime) -> None:
        if job.waits_for and job.state == "pending":
            wait_ends.follow(job, now, partial(lifecycle.hurry, now=now), only_sleeps=True)
        else:
            lifecycle.hurry(job, now)

    return change_matching(which & APPLIES["run"], change)


def send(which: Q, name: str, value: object, dedupe_key: str | None) -> set[str]:
    """Send an event to the unfinished jobs that match, and return their names."""
    name = values.name(name, "the event's name")
    text = payloads.escaped(payloads.encode(value, "the value"))
    dedupe_key = values.optional(values.key)(dedupe_key, "dedupe_key")
    found = encrypting.secrecy(db.rows(Job).filter(which, finished_at=None))
    for id, _, is_secret in found:
        inbox.put(id, name, encryption.encrypt(text) if is_secret else text, dedupe_key)
    return {job_name for _, job_name, _ in found}


@db.transactional
def send_on_request(which: Q, name: str, value: object, dedupe_key: str | None) -> set[str]:
    """Send an event for an operator, and write into the job's history who that was.

    `send` records nothing, since that takes the job's lock until the caller commits.
    """

    def note(job: Job, now: datetime) -> None:
        lifecycle.note(job, now, "sent", by=current.actor.get(), name=name.strip())

    change_matching(which & Q(finished_at=None), note)
    return send(which, name, value, dedupe_key)


def in_batches(action: Callable[[Q], Changed], which: Q) -> Iterator[Changed]:
    """Call `action` on all the matching jobs, a batch at a time, each in its own transaction."""
    matching = db.rows(Job).filter(which).order_by("pk").values_list("pk", flat=True)
    # Stop at the newest job that matches now, or a busy queue would keep this going for ever.
    if newest := matching.last():
        rest = matching = matching.filter(pk__lte=newest)
        while ids := list(rest[: db.BATCH]):
            yield action(which & Q(pk__in=ids))
            rest = matching.filter(pk__gt=ids[-1])


@db.transactional
def change_matching(
    which: Q,
    change: Callable[[Job, datetime], None],
    then: Callable[[list[Job], datetime], States] | None = None,
) -> Changed:
    """Lock the matching jobs, `change` and save each, and call `then` in the same transaction.

    `then` returns the relatives that it has changed.
    """
    # A handler's `mark_done()` locks the row too, so one of us waits and sees the other's change.
    locked = list(changes.jobs().filter(which).select_for_update().order_by("pk"))
    now, asked = db.now(), {}
    for job in locked:
        state, token = job.state, job.token
        change(job, now)
        if job.token != token:  # Otherwise it has only had a note added to its history.
            asked[job.id] = state
    changes.save(locked, now)
    return Changed(asked, then(locked, now) if then else {})


def pause_queue(name: str) -> bool:
    if db.rows(PausedQueue).filter(name=name).exists():
        return False
    paused = PausedQueue(name=name, paused_at=db.now())
    db.rows(PausedQueue).bulk_create([paused], ignore_conflicts=True)
    return True


def resume_queue(name: str) -> bool:
    resumed, _ = db.rows(PausedQueue).filter(name=name).delete()
    wakeups.announce()
    return bool(resumed)
