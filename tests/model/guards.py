"""Patches that each take one fix out of the product, to show that the model would notice."""

from contextlib import ExitStack, suppress
from unittest import mock


def without(guard):
    """The fix is out until the result is closed. A replica never closes it."""
    patches = ExitStack()
    for patch in GUARDS[guard]():
        patches.enter_context(patch)
    return patches


def _checkpoint():
    """A step is told that it has committed, though its job's row was locked or taken from it."""
    from django_zmsched import LeaseLost
    from django_zmsched.models import Job
    from django_zmsched.store import db
    from django_zmsched.store.workflows import checkpoints

    save = checkpoints.save

    def save_if_free(write):
        if write.atomic or write.call.kind != "step" or not write.point.finished:
            return save(write)
        with db.write():
            is_free = list(db.lock_available(Job.objects.filter(pk=write.claim.id)).values("pk"))
        with suppress(LeaseLost):
            return is_free and save(write)

    yield mock.patch.object(checkpoints, "save", save_if_free)


def _branch():
    """The uses of a name go to whichever branch asks first."""
    from django_zmsched.execution.workflows.history import History

    identify = History.identify

    def by_order_alone(self, kind, name, branch, *, settled):
        return identify(self, kind, name, None, settled=settled)

    yield mock.patch.object(History, "identify", by_order_alone)


def _revival():
    """A parent goes by how each child first ended."""
    from django_zmsched.store.jobs import cascade
    from django_zmsched.store.workflows import children

    yield mock.patch.object(cascade, "_tell_parents", return_value=[])
    yield mock.patch.object(children, "revived", return_value=[])


def _bulk_fence():
    """An atomic call commits, though one of its items was cancelled, moved or taken back."""
    from django_zmsched.store.jobs import results

    def mark_those_left(done, others, lease):
        results.complete(done)
        return True

    yield mock.patch.object(results, "mark_all_done", mark_those_left)


def _halving():
    """A call that raises is blamed on all its items."""
    from django_zmsched.execution import attempt, decision

    def as_if_alone(outcome, backoff, among):
        return decision.decide(outcome, backoff, is_last=False)

    yield mock.patch.object(attempt, "decide_for_several", as_if_alone)


def _waiting():
    """A call begins as soon as it has one item."""
    from django_zmsched.runtime.worker import gathering

    form = gathering._form
    yield mock.patch.object(gathering, "_form", lambda all, size, _, now: form(all, size, 0, now))


def _need():
    """A job is pruned, though a parent or a batch still needs it."""
    from django_zmsched.store import pruning

    yield mock.patch.object(pruning, "_unneeded", list)


def _stamp():
    """A job that is changed through its loaded row is not stamped. Only bookmarks miss it."""
    from django_zmsched.store.vendors.base import Vendor

    yield mock.patch.object(Vendor, "_stamping", return_value=[])


def _undoing():
    """A workflow whose clean-ups were enqueued goes on where it was, if it is revived."""
    from django_zmsched.store.jobs import cleanups

    yield mock.patch.object(cleanups, "were_enqueued", return_value=set())


def _overtaking():
    """A workflow that starts over does not wait for its clean-ups."""
    from django_zmsched.store.jobs import cleanups

    yield mock.patch.object(cleanups, "await_unfinished", return_value=False)


def _debounce():
    """The jobs of one debounce key may overlap, and overtake each other."""
    from django_zmsched.declare import jobspec

    yield mock.patch.object(jobspec, "debounce_limit", return_value=None)


def _users():
    """A limit key counts only the jobs of its own line."""
    from django_zmsched.store.engines.portable import Engine

    yield mock.patch.object(Engine, "users", return_value=[])


def _ring():
    """Each claim begins again at the first fair key."""
    from django_zmsched.runtime.worker.turns import Turns

    def forget(self, level):
        self._last[level] = ""
        return ""

    yield mock.patch.object(Turns, "_last_of", forget)


def _marks():
    """A line that a shared key has no room for is not marked, so nothing brings it back."""
    from django_zmsched.store.engines.portable import Engine
    from django_zmsched.store.engines.postgres import PostgresEngine

    for engine in (Engine, PostgresEngine):
        yield mock.patch.object(engine, "blocked", return_value=[])


def _teams():
    """Each line of a fair key has a turn of its own."""
    from django_zmsched.store.limits import parking

    yield mock.patch.object(parking, "may_have_siblings", return_value=False)


def _line():
    """An instant that comes during the last job is skipped, though its schedule is to wait."""
    from django_zmsched.declare.definition import Definition

    yield mock.patch.object(Definition, "overlap_in_force", "skip")


def _end():
    """Instants are counted and caught up past a schedule's end."""
    from django_zmsched.triggers.timing import Timing

    yield mock.patch.object(
        Timing, "_between", lambda self, *span, **keep: self.trigger.between(*span, **keep)
    )


GUARDS = {
    "checkpoint": _checkpoint,
    "branch": _branch,
    "revival": _revival,
    "bulk-fence": _bulk_fence,
    "halving": _halving,
    "waiting": _waiting,
    "need": _need,
    "stamp": _stamp,
    "undoing": _undoing,
    "overtaking": _overtaking,
    "debounce": _debounce,
    "users": _users,
    "ring": _ring,
    "marks": _marks,
    "teams": _teams,
    "line": _line,
    "end": _end,
}
