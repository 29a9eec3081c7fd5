"""The state of one run of a workflow's handler: its checkpoints, and what has stopped it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

from django.db import Error
from django.db.transaction import TransactionManagementError

from ... import compat, encryption
from ...exceptions import GiveUp, LeaseLost, Waiting
from ...models import Step
from ...store import db, faults
from ...store.limits import starts
from ...store.records import Awaited, Call, Checkpoint, Claim, StepWrite, Wait
from ...store.workflows import checkpoints, children, sizes
from .history import Ambiguous, History
from .tasks import Branch, inside

if TYPE_CHECKING:
    from ..jobs import JobExecution

MOST_CALLS = 10_000
#: The most bytes of JSON that a run holds: steps' results, received events and children's results.
MOST_BYTES = 256 * 2**20
_TOO_LARGE = (
    "{0} would take this job past its limit of {1:g} MiB for the results of its steps and children "
    "and the events that it has received; keep large data in a table or a file and pass its key, "
    "or go on in a new job"
)
_SWALLOWED = (
    "The handler went on after this error in {!r}, so a later run could take another way. "
    "To catch a step's error, list it in throws=, and catch Failed."
)
_AMBIGUOUS = (
    "an earlier run made the call {0!r} in another task, and nothing tells whether this is the "
    "same call; name each call after its item, as in f'{0}:{{item}}', and start the same tasks in "
    "the same order in every run"
)
SHUFFLED = (
    "as_completed() starts the tasks of a generator or a set in another order in every run, so "
    "this run cannot repeat the last; give it a list"
)
UNDER_TIMEOUT = (
    "{!r} has to wait under one of asyncio's timeouts, which would not outlast this run; "
    "give areceive() its own timeout=, or race the wait against asleep()"
)


class Workflow:
    def __init__(self, execution: "JobExecution") -> None:
        self.execution, self.history = execution, History()
        #: All the job's checkpoints so far, by name and by which use of that name it is (1, 2...).
        self._points: dict[tuple[str, int], Checkpoint] = {}
        is_ordered = any(limit.ordered for limit in execution.spec.limits)
        #: Whether the job keeps the others of its line out until it has finished.
        self.is_ordered = is_ordered or bool(execution.claim.debounce_key)
        self.is_loaded = not (execution.claim.checkpoints or self.is_ordered)
        self.endings: dict[tuple[str, int], list[children.Ending]] | None = None
        #: The bytes of the results in `_points`, and of those that were last read into `endings`.
        self._step_bytes = self._child_bytes = 0
        #: Checkpoints are written one at a time, because each write checks and increases the count
        #: of checkpoints in the job's row.
        self.writing = threading.RLock()
        #: Steps take this lock before they use the job's one thread. If they all queued in the
        #: thread itself, the writing of checkpoints would have to wait behind them.
        self.thread = asyncio.Lock()
        #: The steps and waits that this run has finished, in order. When the handler has several
        #: asyncio tasks, `Branches` takes them from here and gives each task its result.
        self.finished: deque[tuple[Call, int]] = deque()
        #: The error that stopped this run, and the step or wait in which it happened. Any step or
        #: wait that the handler tries after that raises the same error.
        self.stop: tuple[BaseException, Call] | None = None
        #: The error in `stop`, if this library raised it rather than the user's step function.
        self.halted_with: BaseException | None = None
        #: The step whose function this run has called most recently.
        self.last_step: Call | None = None
        self.wait: Wait | None = None
        #: Whether the handler is under an asyncio timeout. If so, we refuse to suspend the job,
        #: because the timeout would not carry over to the next run.
        self.is_under_timeout = False
        #: The database errors that an outage caused while we read or wrote checkpoints. If one of
        #: them ends the run, it does not count as a failed attempt.
        self.unrecorded: list[BaseException] = []
        #: Maps `id(error)` to its step or wait. Holding the error keeps its id from being reused.
        self._raised: dict[int, tuple[BaseException, Call]] = {}

    def admit(self, kind: str, name: str) -> None:
        """Raise if no step or wait may begin: the run is stopped, aborted, or inside a step."""
        self.raise_if_stopped()
        self.execution.signal.raise_if_aborted()
        if outer := self.present_step():
            why = f"{kind}({name!r}) is inside the step {outer.name!r}, which a later run skips"
            self.halt(outer, RuntimeError(why))

    def identify(self, kind: str, name: str, branch: Branch | None, *, settled: bool) -> Call:
        """Return the `Call` that identifies this step or wait among the job's uses of `name`.

        Raises `Ambiguous` if we cannot tell whether an earlier run has stored it.
        """
        call = self.history.identify(kind, name, branch, settled=settled)
        if (record := self.history.records.get(call[:2])) is None:
            if len(self._points) >= MOST_CALLS:
                why = f"a job makes at most {MOST_CALLS:,} calls; go on in a new job"
                self.halt(call, GiveUp(why))
        elif record.kind != kind:
            why = f"{name!r} was a {record.kind} and is now a {kind}; give it another name"
            self.halt(call, RuntimeError(why))
        return call

    def identify_alone(self, kind: str, name: str, branch: Branch | None = None) -> Call:
        """Call `identify` for a handler in which no other task could use the name first.

        If the step or wait is still ambiguous, fail the job.
        """
        try:
            return self.identify(kind, name, branch, settled=True)
        except Ambiguous:
            self.refuse_ambiguous(kind, name, branch)

    def refuse_ambiguous(self, kind: str, name: str, branch: Branch | None) -> NoReturn:
        why = SHUFFLED if branch and branch.is_shuffled else _AMBIGUOUS.format(name)
        self.refuse(kind, name, why)

    def present_step(self) -> Call | None:
        step = inside.get()
        return step[1] if step and step[0] is self else None

    def load(self, call: Call) -> None:
        with self.writing, self.halting(call), self.noting_outages():
            if not self.is_loaded:
                if self.is_ordered:
                    starts.hold_line(self.execution.claim)
                try:
                    room = encryption.most_stored(MOST_BYTES, MOST_CALLS)
                    records = checkpoints.read(self.execution.claim, room)
                except sizes.TooLarge:
                    self._refuse_size(call, "loading its checkpoints")
                self.history = History(records)
                self._points = {
                    each[:2]: self._decrypted_point(call, each.point) for each in records
                }
                self._step_bytes = sum(map(_size, self._points.values()))
                self.is_loaded = True

    def endings_of(self, call: Call) -> list[children.Ending]:
        """Return the outcomes so far of this call's children. One query reads every call's."""
        if (endings := self.endings) is None:
            try:
                room = encryption.most_stored(MOST_BYTES - self._step_bytes, 2 * children.MOST)
                endings = children.endings(self.execution.claim, room)
            except sizes.TooLarge:
                self._refuse_size(call, "loading its children's results")
            for some in endings.values():
                some[:] = [self._decrypted_ending(call, each) for each in some]
            self.endings = endings
            self._child_bytes = sum(each.size for each in chain(*endings.values()))
        return endings.get(call[:2], [])

    def decrypted(self, call: Call, text: str | None) -> str | None:
        """Return stored JSON in plain, or stop the run if it cannot be decrypted."""
        execution = self.execution
        if not (text and (execution.claim.is_encrypted or encryption.is_encrypted(text))):
            return text
        try:
            plain = encryption.decrypt_json(text)
        except encryption.Unreadable as error:
            self.halt(call, error)
        # A plain workflow has read an encrypted child's data, and may repeat it in its own error.
        if not execution.claim.is_encrypted:
            with self.writing:
                execution.encrypt_writes()
        return plain

    def _decrypted_point(self, call: Call, point: Checkpoint) -> Checkpoint:
        result = self.decrypted(call, point.result_json)
        return Checkpoint(result, point.error_type, self._error(call, point.error_text), *point[3:])

    def _decrypted_ending(self, call: Call, ending: children.Ending) -> children.Ending:
        value, error = self.decrypted(call, ending.value_json), self._error(call, ending.error_text)
        return children.Ending(ending.state, value, ending.error_type, error, ending.child_id)

    def _error(self, call: Call, text: str | None) -> str | None:
        return self.decrypted(call, text) if encryption.is_encrypted(text) else text

    def _refuse_size(self, call: Call, what: str) -> NoReturn:
        error = GiveUp(_TOO_LARGE.format(what, MOST_BYTES / 2**20))
        error.__suppress_context__ = True
        self.halt(call, error)

    def find(self, call: Call) -> Checkpoint | None:
        return self._points.get(call[:2])

    def has_finished(self, call: Call) -> bool:
        point = self._points.get(call[:2])
        return point is not None and point.finished

    def failed_step(self) -> str:
        """Name the step that has stopped this run or is still under way, or return ""."""
        call = self.stop[1] if self.stop else self.last_step
        if call is None or call.kind != "step" or self.has_finished(call):
            return ""
        return str(Step(name=call.name, use=call.use or 1))

    def of_call(self, call: Call, error: Exception) -> Exception:
        self._raised[id(error)] = error, call
        return error

    def call_behind(self, error: BaseException) -> Call | None:
        """Return the step or wait whose stored failure is `error`, or is the cause of `error`."""
        behind = error.__cause__ or (error.__context__ if isinstance(error, GiveUp) else None)
        found = self._raised.get(id(error)) or self._raised.get(id(behind))
        return found[1] if found else None

    def raise_if_stopped(self) -> None:
        if self.stop:
            error, call = self.stop
            note = _SWALLOWED.format(call.name)
            if not self.wait and note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise error

    def halt(self, call: Call, error: BaseException) -> NoReturn:
        if not self.stop:
            self.stop, self.halted_with = (error, call), error
        raise error

    def refuse(self, kind: str, name: str, why: str) -> NoReturn:
        """Fail the job with no retry, since a later run could not repeat this step or wait."""
        self.halt(Call(name, 0, kind), GiveUp(why))

    def has_stopped_in(self, call: Call) -> bool:
        return self.stop is not None and self.stop[1] == call

    @contextmanager
    def halting(self, call: Call) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.stop = self.stop or (error, call)
            raise

    def unwind(self, waits: Sequence[tuple[Call, Sequence[str]]]) -> NoReturn:
        """Suspend the job until one of `waits` ends. Each is paired with the events it awaits."""
        first = waits[0][0]
        if self.execution.marker_sent:
            self.halt(first, RuntimeError(f"{first.name!r} cannot wait after mark_done()"))
        if self.is_under_timeout:
            self.halt(first, GiveUp(UNDER_TIMEOUT.format(first.name)))
        if not self.stop:
            ends = filter(None, (self._points[call[:2]].until for call, _ in waits))
            calls = [Awaited(call.kind, call.name, call.use, events) for call, events in waits]
            self.wait = Wait(calls, min(ends, default=None))
        self.halt(first, Waiting(first.name))

    def refuse_transaction(self, call: Call) -> None:
        if compat.open_blocks(db.connection()) > self.execution.callers_blocks:
            why = (
                f"{call.kind}({call.name!r}) is inside a transaction, so its checkpoint could not "
                "commit; put atomic=True on the job's steps, and not on the job"
            )
            self.halt(call, TransactionManagementError(why))

    @contextmanager
    def noting_outages(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if faults.is_outage(error):
                self.unrecorded.append(error)
            raise

    def save(self, call: Call, point: Checkpoint, **how: Any) -> Checkpoint:
        """Store a checkpoint, or raise `LeaseLost` if the job is not ours any more."""
        execution = self.execution
        execution.signal.raise_if_aborted()
        if self._step_bytes + self._child_bytes + _size(point) > MOST_BYTES:
            self._refuse_size(call, f"storing the result of {call.name!r}")
        write = StepWrite(execution.claim, call, point, execution.lease, not self.find(call), **how)
        try:
            with self.noting_outages():
                return db.retried(checkpoints.save)(write)
        except LeaseLost:
            execution.note_fenced_out()
            raise

    def note_written(self, call: Call, point: Checkpoint) -> None:
        self._points[call[:2]] = point
        self._step_bytes += _size(point)
        self.execution.note_checkpoint(claim := self.execution.claim.advanced())
        if point.finished:
            self.finished.append((call, claim.checkpoints or 0))

    def write(
        self,
        call: Call,
        point: Checkpoint,
        now: datetime,
        first: Callable[[Claim], Checkpoint | None] | None = None,
    ) -> None:
        """Store that a step or wait has begun, or that a wait has ended.

        `first` runs before, in the same transaction. A checkpoint that it returns replaces `point`.
        """
        with self.writing:
            self.note_written(call, self.save(call, point, now=now, first=first))


def _size(point: Checkpoint) -> int:
    """Return the bytes of a checkpoint's result. It is stored in ASCII, so that is its length."""
    return len(point.result_json or "")
