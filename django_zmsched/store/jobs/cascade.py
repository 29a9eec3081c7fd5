"""Carries a cancel, a replacement or a replay on to a job's steps, children and parents.

The caller has locked the job's row.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Exists, F, OuterRef, Q, QuerySet

from ...models import InboxItem, Job, Step
from ...models.jobs import FAILED, UNFINISHED
from ...models.schema import Stamp
from .. import db, requests
from . import awaiting, changes, cleanups, joins, lifecycle

#: Maps the ids of jobs that were changed to the states that they had before.
States = dict[UUID, str]


def _workflows(jobs: Iterable[Job]) -> list[Job]:
    return [job for job in jobs if job.checkpoints]


def _ids(links: QuerySet[InboxItem], column: str = "child_id") -> list[UUID]:
    return sorted(set(links.values_list(column, flat=True)))


def _locked(ids: Sequence[UUID], states: Sequence[str]) -> Iterator[list[Job]]:
    for some in db.slices(ids):
        jobs = changes.jobs().filter(pk__in=some, state__in=states)
        yield list(jobs.select_for_update().order_by("pk"))


def cancel_children(jobs: Iterable[Job], now: datetime, *, frees_the_dead: bool = False) -> States:
    """Cancel the jobs' unfinished descendants, except those that another caller also enqueued."""
    parents, cancelled = _workflows(jobs), {}
    seen = set(parents)
    for parent in parents:
        owned = _ids(db.rows(InboxItem).filter(job_id=parent.id, owned=True))
        for locked in _locked(owned, [*UNFINISHED, "dead"]):
            # Look for other callers only after locking the children, so that we also see one who
            # was enqueueing the same child just then.
            shared = joins.shared({child.id: parent.id for child in locked})
            own = [child for child in locked if child.id not in shared and child not in seen]
            unfinished = [child for child in own if not child.finished]
            for child in unfinished:
                cancelled[child.id] = child.state
                lifecycle.orphan(child, now)
            changes.save(unfinished, now)
            if frees_the_dead:
                dead = [child.id for child in own if child.state == "dead"]
                db.rows(Job).filter(pk__in=dead).update(orphaned_token=F("token"))
            parents += _workflows(own)
            seen.update(_workflows(own))
    return cancelled


def descendants(parents: Iterable[UUID]) -> Iterator[Job]:
    """Yield the unfinished jobs that cancelling these would cancel too. This locks nothing."""
    level, seen = list(parents), set[UUID]()
    while level:
        owned = db.rows(InboxItem).filter(owned=True).values_list("child_id", "job_id")
        owner_of = {id: by for some in db.slices(level) for id, by in owned.filter(job_id__in=some)}
        level = []
        for ids in db.slices([id for id in owner_of if id and id not in seen]):
            shared = joins.shared({id: owner_of[id] for id in ids})
            found = db.rows(Job).filter(pk__in={*ids} - shared, state__in=[*UNFINISHED, "dead"])
            children = list(found.only("state", "checkpoints"))
            seen.update(child.id for child in children)
            level += [child.id for child in _workflows(children)]
            yield from (child for child in children if not child.finished)


def start_over(job: Job, now: datetime) -> None:
    """Drop a workflow's progress. The caller has to save `checkpoints` and `options_json` too."""
    options = job.options
    if job.checkpoints:
        cleanups.enqueue([job.id], now)
        if cleanups.await_unfinished(job.id, now):
            options, job.due_at = options._replace(after_cleanups=True), max(job.due_at, now)
    # Dead children are marked as orphans too, like the cancelled ones. If the restarted workflow
    # enqueues them again, they are then revived.
    cancel_children([job], now, frees_the_dead=True)
    db.rows(Step).filter(job_id=job.id).delete()
    kept = Q(state="joined") | Q(state="awaited", name=cleanups.AWAITED.name)
    db.rows(InboxItem).filter(job_id=job.id).exclude(kept).delete()
    job.checkpoints = job.waits_json = None
    # What it does from here on is new work, which needs new idempotency keys.
    job.options_json = options._replace(revision=options.revision + 1).encode()


def forget(ids: Sequence[UUID]) -> None:
    db.rows(Step).filter(job_id__in=ids).delete()
    db.rows(InboxItem).filter(job_id__in=ids).delete()


def revive(jobs: Sequence[Job], now: datetime) -> States:
    """After these jobs were replayed, replay the children and parents that failed with them."""
    revived, parents = [job.id for job in jobs], _workflows(jobs)
    relatives: States = {}
    for parent in parents:
        for replayed in _replay_children(parent, now):
            relatives |= {child.id: state for child, state in replayed.items()}
            parents += _workflows(replayed)
        forget_failure(parent)
    revived += relatives
    while revived:
        level, revived = revived, []
        for some in db.slices(level):
            revived += _tell_parents(some, now)
            joins.note_waiting(some)
        relatives |= dict.fromkeys(revived, "dead")
    return relatives


def forget_failure(job: Job) -> None:
    """Clear the failure of the step that killed the workflow, so that its next run retries it.

    A step that waits for child jobs is marked unfinished again. Most other steps are deleted.
    """
    fatal = db.rows(Step).filter(job_id=job.id, fatal=True)
    reopened = {"fatal": None, "finished_at": None, "error_type": None, "error_text": None}
    fatal.filter(kind__in=["call", "gather"]).update(**reopened)
    # A step that ran in an asyncio task is marked unfinished instead of deleted. Its row records
    # which task it belongs to. Without that, another task's step of the same name could get its
    # idempotency key in the next run.
    fatal.filter(kind="step", branch__gt="").update(kind="begun", **reopened)
    fatal.delete()


def _replay_children(parent: Job, now: datetime) -> Iterator[dict[Job, str]]:
    """Replay the children whose failure ended this parent, and those cancelled along with it.

    Yields them some at a time, each with the state that it had.
    """
    calls = db.rows(Step).filter(Q(fatal=True) | Q(finished_at=None), job_id=parent.id)
    owned = set(_ids(db.rows(InboxItem).filter(job_id=parent.id, owned=True)))
    for call in calls.filter(kind__in=["call", "gather"]):
        links = call.children.exclude(state="done")
        # If this step's failure killed the parent, replay all its failed children that the parent
        # owns. Otherwise the parent may no longer need them, so replay only those that were
        # cancelled along with it. Release 1.1, whose steps have no `turn`, did not record which
        # those were, so its steps are treated like the first case.
        wanted = owned if call.fatal or call.turn is None else ()
        for locked in _locked(_ids(links), [*UNFINISHED, *FAILED]):
            shared, replayed = joins.shared({child.id: parent.id for child in locked}), {}
            for child in locked:
                if is_orphan := lifecycle.is_orphan(child):
                    joins.forget(child.id)
                    links.filter(child_id=child.id).update(owned=True)
                if is_orphan or (child.finished and child.id in wanted and child.id not in shared):
                    replayed[child] = child.state
                    lifecycle.replay(child, now)
                    child.awaited_at = now
            undone = cleanups.were_enqueued([child.id for child in _workflows(replayed)])
            for child in (child for child in replayed if child.id in undone):
                start_over(child, now)
            changes.save([*replayed], now, also=["checkpoints", "options_json"])
            joins.note(locked, parent.id.hex)
            yield replayed


def _tell_parents(ids: Sequence[UUID], now: datetime) -> list[UUID]:
    """Make the parents of these replayed jobs wait for them again.

    A parent that is dead because one of these jobs failed is replayed too. Returns the ids of those
    parents.
    """
    links = db.rows(InboxItem).filter(child_id__in=ids).exclude(state="member")
    if not (linked := _ids(links)):
        return []
    db.rows(Job).filter(pk__in=linked).update(awaited_at=now, stamp=Stamp())
    call = db.rows(Step).filter(**{each: OuterRef(each) for each in ("job_id", "name", "use")})
    failed, replayed = links.filter(state__in=FAILED), []
    # A parent that has already received a child's failure may be about to be marked dead. Lock it,
    # so that either we find it dead and replay it, or its worker finds that the child has been
    # replayed.
    answered = _ids(failed.filter(Exists(call.exclude(finished_at=None))), "job_id")
    for locked in _locked(answered, [*UNFINISHED, "dead"]):
        of_these = set(_ids(failed.filter(Exists(call.filter(fatal=True))), "job_id"))
        dead = [job for job in locked if job.state == "dead" and job.id in of_these]
        for parent in dead:
            lifecycle.replay(parent, now)
            forget_failure(parent)
        changes.save(dead, now)
        replayed += [parent.id for parent in dead]
    reopened = list(failed.filter(Exists(call.filter(finished_at=None))).values_list("pk"))
    for some in db.slices(reopened):
        db.rows(InboxItem).filter(pk__in=[pk for (pk,) in some]).update(**awaiting.AGAIN)
    requests.deadlock_check_of_parents(linked, now)
    return replayed
