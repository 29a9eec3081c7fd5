"""One run of a handler that keeps checkpoints."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from django.db import Error
from django.db.transaction import TransactionManagementError

from ... import compat, payloads
from ...common import values
from ...exceptions import Failed, GiveUp, LeaseLost, Waiting
from ...store import db, faults
from ...store.records import Call, Checkpoint, Claim, Wait
from ...store.workflows import checkpoints, children

if TYPE_CHECKING:
    from ..jobs import JobExecution

MOST_CALLS = 10_000
_SWALLOWED = (
    "The handler went on after this error in {!r}, so a later run could take another way. "
    "To catch a step's error, list it in throws=, and catch Failed."
)
_inside: ContextVar[tuple["Workflow", Call] | None] = ContextVar("zmsched_step", default=None)


class Workflow:
    def __init__(self, execution: "JobExecution") -> None:
        self.execution = execution
        self._points: dict[tuple[str, int], tuple[str, Checkpoint]] = {}
        self.is_loaded = not execution.claim.checkpoints
        self._uses: dict[str, int] = {}
        self.endings: dict[tuple[str, int], list[children.Ending]] | None = None
        #: Each write needs the claim as the one before has left it.
        self.writing = threading.RLock()
        #: What has stopped this run, and in which call. Every later call raises it again.
        self.stop: tuple[BaseException, Call] | None = None
        #: That error, if it is ours and not a step's.
        self.halted_with: BaseException | None = None
        self.wait: Wait | None = None
        #: The error with which a checkpoint failed, if waiting is the cure.
        self.unrecorded: Error | None = None
        #: The stored failures that were raised. The errors are kept so that their ids stay theirs.
        self._raised: dict[int, tuple[BaseException, Call]] = {}

    # Finding a call's checkpoint.

    def begin(self, kind: str, name: str) -> Call:
        name = values.name(name, "the name")
        self.raise_if_stopped()
        self.execution.signal.raise_if_aborted()
        self._uses[name] = use = self._uses.get(name, 0) + 1
        call = Call(name, use, kind)
        if outer := self.present_step():
            why = f"{kind}({name!r}) is inside the step {outer.name!r}, which a later run skips"
            self.halt(call, RuntimeError(why))
        return call

    def enter(self, call: Call) -> Token[Any]:
        return _inside.set((self, call))

    def leave(self, entered: Token[Any]) -> None:
        _inside.reset(entered)

    def present_step(self) -> Call | None:
        inside = _inside.get()
        return inside[1] if inside and inside[0] is self else None

    def load(self) -> None:
        with self.writing, self.noting_outages():
            if not self.is_loaded:
                self._points, self.is_loaded = checkpoints.read(self.execution.claim), True

    def is_in_memory(self, call: Call) -> bool:
        kind, point = self._points.get(call[:2], ("", None))
        return bool(point and point.finished and kind not in ("call", "gather"))

    def find(self, call: Call) -> Checkpoint | None:
        if not self.is_loaded:
            with self.halting(call):
                self.load()
        if (found := self._points.get(call[:2])) is None:
            if len(self._points) >= MOST_CALLS:
                why = f"a job makes at most {MOST_CALLS:,} calls; go on in a new job"
                self.halt(call, GiveUp(why))
            return None
        if found[0] != call.kind:
            why = f"{call.name!r} was a {found[0]} and is now a {call.kind}; give it another name"
            self.halt(call, RuntimeError(why))
        return found[1]

    def answer(self, call: Call, point: Checkpoint) -> Any:
        """From the stored text, so that the first run gets what a later one will."""
        if point.error_type is None:
            return point.result_json and payloads.decode(point.result_json)
        text = point.error_text or ""
        error = TimeoutError(text) if call.kind == "receive" else Failed(point.error_type, text)
        raise self.of_call(call, error)

    def of_call(self, call: Call, error: Exception) -> Exception:
        self._raised[id(error)] = error, call
        return error

    def call_behind(self, error: BaseException) -> Call | None:
        """The call whose stored failure this error is, or was raised for."""
        behind = error.__cause__ or (error.__context__ if isinstance(error, GiveUp) else None)
        found = self._raised.get(id(error)) or self._raised.get(id(behind))
        return found[1] if found else None

    # Stopping the run.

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

    @contextmanager
    def halting(self, call: Call) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.stop = self.stop or (error, call)
            raise

    def unwind(self, call: Call, until: datetime | None) -> NoReturn:
        if self.execution.marker_sent:
            self.halt(call, RuntimeError(f"{call.name!r} cannot wait after mark_done()"))
        if not self.stop:
            self.wait = Wait(f"{call.kind}:{call.name}", until)
        self.halt(call, Waiting(call.name))

    def refuse_transaction(self, call: Call) -> None:
        if compat.open_blocks(db.connection()) > self.execution.callers_blocks:
            why = (
                f"{call.kind}({call.name!r}) is inside a transaction, so its checkpoint could not "
                "commit; put atomic=True on the job's steps, and not on the job"
            )
            self.halt(call, TransactionManagementError(why))

    # Writing.

    @contextmanager
    def noting_outages(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if faults.is_outage(error):
                self.unrecorded = error
            raise

    def fenced(self, write: Callable[[Claim], object]) -> None:
        self.execution.signal.raise_if_aborted()
        try:
            with self.noting_outages():
                write(self.execution.claim)
        except LeaseLost:
            self.execution.note_fenced_out()
            raise

    def written(self, call: Call, point: Checkpoint) -> Checkpoint:
        self._points[call[:2]] = call.kind, point
        self.execution.note_checkpoint(checkpoints.advanced(self.execution.claim))
        return point

    def write(
        self,
        call: Call,
        point: Checkpoint,
        now: datetime,
        also: Callable[[Claim], object] = lambda claim: None,
    ) -> Checkpoint:
        """Begin or finish a wait."""

        @db.transactional
        def write_fenced(claim: Claim) -> None:
            checkpoints.fence(claim, self.execution.lease)
            save = checkpoints.finish if call[:2] in self._points else checkpoints.add
            save(claim, call, point, now)
            also(claim)

        with self.writing:
            self.fenced(write_fenced)
            return self.written(call, point)
