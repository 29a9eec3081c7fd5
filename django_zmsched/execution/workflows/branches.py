"""Orders the steps and waits of an async handler with several tasks, so that all runs go alike.

One background task, the "conductor", hands out results one at a time in their stored order, and
lets all tasks react to each. Nothing new begins until the stored results are used up. So a race has
the same winner in every run, and its loser is cancelled before it could run again or take an event.
The job is suspended only when no task can go on, and resumes when any of their waits ends.
"""

import asyncio
import contextvars
import heapq
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from ... import conf
from ...common.logs import log_job
from ...exceptions import GiveUp
from ...store.records import Call
from . import bystanders, internals, tasks
from .history import Ambiguous
from .run import SHUFFLED, UNDER_TIMEOUT, Workflow
from .steps import StepAction
from .tasks import Branch, Family, Task
from .waits import Children, WaitAction, at_the_database

#: After this many event loop iterations, we expect the news that a task has ended to have reached
#: whatever awaits it, even through nested `gather()` calls.
_TURNS = 8
#: The most rounds, of `_TURNS` iterations each, for which we wait for all tasks to block. There has
#: to be a limit, since a task may never block.
_MOST_ROUNDS = 100
_BUSY = (
    "{0!r} has to wait, and another task has been busy outside any step for {1:g} s; put that work "
    "in astep(), sleep with asleep(), and cancel tasks that never end before the wait"
)
_CUT_OFF = (
    "the step {!r} was cancelled by a timeout or the like, which a later run may not repeat; put "
    "the timeout inside the step's function, and list TimeoutError in throws="
)
_OTHER_FACTORY = (
    "the event loop's task factory makes tasks that asyncio.wait() would return in another order "
    "in every run; have it call the factory that it replaces, or use asyncio.gather()"
)


@dataclass(eq=False)
class _Ask:
    """A step or a wait that one of the handler's asyncio tasks is awaiting."""

    name: str
    action: StepAction | WaitAction
    task: Task
    branch: Branch
    future: "asyncio.Future[Any]"
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    #: `call.use` says which use of this name it is (1, 2...), and is 0 until that is known.
    call: Call = field(init=False)
    has_begun = is_under_timeout = False

    def __post_init__(self) -> None:
        self.call = Call(self.name, 0, self.action.kind)


class Branches:
    def __init__(self, run: Workflow, family: Family) -> None:
        self._run, self._family, self._loop = run, family, asyncio.get_running_loop()
        #: Each step or wait moves through the next four collections in order. One that has been
        #: cancelled may be left behind in any of them.
        self._unidentified: list[_Ask] = []
        self._unbegun: list[_Ask] = []
        self._begun: dict[Call, _Ask] = {}
        self._answered: list[tuple[tuple[int, int], _Ask]] = []
        self._asking: dict[Task, _Ask] = {}
        self._steps: dict[_Ask, Task] = {}
        #: `_over` holds the waits that had ended at the last database check, earliest first.
        #: `_look_at` is the monotonic time of the next check.
        self._over: deque[_Ask] = deque()
        self._look_at = 0.0
        self._conductor: Task | None = None
        self._changed = asyncio.Event()
        self._bystanders = bystanders.Bystanders(family, self._asking)
        #: `_reacting` is whether tasks may still be acting on the last result that we gave out.
        #: `_failing` is whether one of the handler's tasks has just failed.
        self._reacting = self._failing = False
        #: `_races` is whether the handler has used `asyncio.wait()` or `as_completed()`.
        #: `_is_held_up` is whether we are waiting for a busy task that may begin a step or wait.
        self._races = self._is_held_up = False
        #: Set when something outside the workflow, such as an asyncio timeout, cancels a step or
        #: wait. The next step or wait raises this error, because a later run might not time out and
        #: would then take a different path through the handler.
        self._doom: Exception | None = None
        #: The error, such as `Waiting`, for which `_unwind` is cancelling the handler's tasks.
        self._unwinding: BaseException | None = None
        self._has_ended = False
        family.on_end, run.execution.wind_up = self._note_end, self._wind_up

    @property
    def is_idle(self) -> bool:
        return not (self._steps or self._conductor or self._doom)

    # The following methods run in the handler's own asyncio tasks.

    async def ask(
        self, name: str, action: StepAction | WaitAction, task: Task, branch: Branch
    ) -> Any:
        if self._has_ended or (self._unwinding and branch.parent):
            raise asyncio.CancelledError
        self._run.admit(action.kind, name)
        ask = _Ask(name, action, task, branch, self._loop.create_future())
        if self._doom:
            self._run.halt(ask.call, self._doom)
        branch.note_call()
        self._asking[task] = ask
        self._unidentified.append(ask)
        self._note_change()
        # Bypass create_task(), which would track our background task as one of the handler's.
        self._conductor = self._conductor or asyncio.Task(self._conduct())
        try:
            return await ask.future
        except asyncio.CancelledError:
            self._withdraw(ask)
            raise
        finally:
            del self._asking[task]
            self._note_change()

    def _withdraw(self, ask: _Ask) -> None:
        """Stop a step or wait whose task was cancelled.

        If the task was cancelled because another task failed, let the step or wait go on.
        """
        if self._has_ended or self._unwinding or self._failing or not ask.has_begun:
            return
        if step := self._steps.get(ask):
            step.cancel()
        if not self._reacting and isinstance(ask.action, StepAction):
            self._doom = RuntimeError(_CUT_OFF.format(ask.name))
        elif not self._reacting and ask.is_under_timeout:
            self._doom = GiveUp(UNDER_TIMEOUT.format(ask.name))

    def _note_end(self, task: Task) -> None:
        if self._conductor and not task.cancelled() and task.exception():
            self._failing = True
        self._changed.set()

    def _note_change(self) -> None:
        self._bystanders.note_change()
        self._changed.set()

    async def _wind_up(self, error: BaseException | None) -> None:
        """When the handler ends, let running steps finish, and cancel other steps and waits."""
        self._has_ended = True
        self._changed.set()
        for ask in self._asking.values():
            if ask.future.cancel() and error is None and not self._run.find(ask.call):
                what = f"has returned without awaiting {ask.name!r}, which never began"
                log_job(logging.WARNING, self._run.execution.claim, what)
        try:
            if not self._run.execution.signal.aborted:
                while left := [*self._steps.values(), *filter(None, [self._conductor])]:
                    await asyncio.wait(left)
                # A cancelled step may still run in the thread. Queue a no-op there to wait for it.
                await sync_to_async(int)()
        finally:
            for task in filter(None, [*self._steps.values(), self._conductor]):
                task.cancel()
        if self._unwinding and isinstance(error, asyncio.CancelledError):
            self._family.main.uncancel()
            raise self._unwinding from self._unwinding.__cause__

    # The following methods run in the background task that orders the steps and waits.

    async def _conduct(self) -> None:
        try:
            while await self._let_tasks_react() and self._asking:
                if self._reacting or not await self._advance():
                    await self._pause()
        except BaseException as error:
            # If this task itself was cancelled, re-raise. A CancelledError that came out of a step
            # is handled like any other error, and stops the handler.
            is_from_a_step = self._run.stop and self._run.stop[0] is error
            if isinstance(error, asyncio.CancelledError) and not is_from_a_step:
                raise
            self._unwind(error)
        finally:
            self._conductor = None

    async def _let_tasks_react(self) -> bool:
        """Let the event loop run until all of the handler's tasks are blocked.

        Returns False if the handler has ended.
        """
        for _ in range(_MOST_ROUNDS):
            self._changed.clear()
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            are_blocked = all(map(internals.awaited_future, self._bystanders.all()))
            if are_blocked and not self._changed.is_set():
                break
        # If tasks are racing, hold back the next result while the task that got the previous one is
        # still busy. That way the tasks end in the same order in every run.
        in_a_race = self._reacting and self._races and not self._run.stop
        self._reacting, self._failing = in_a_race and self._bystanders.are_reacting(), False
        return not self._has_ended

    async def _advance(self) -> bool:
        """Do one thing: give a task its result, begin steps and waits, or finish a wait.

        If no task can go on, suspend the job. Returns False if we must first wait for a change.
        """
        run, self._is_held_up = self._run, False
        if run.stop:
            if self._steps:
                return False
            raise run.stop[0]
        if not run.is_loaded:
            await sync_to_async(run.load)(self._unidentified[0].call)
            return True
        self._identify(settled=False)
        self._collect_answers()
        expected = run.history.next_turn()
        if not (expected and self._answered and self._answered[0][0] < expected):
            # If an earlier run stored a result that no task has asked for yet, do nothing while a
            # busy task might still ask for it. Steps and waits with an ambiguous name are also
            # matched to their records only once no task is busy.
            if expected and self._expects_more():
                return False
            if self._unidentified and not self._expects_more() and self._identify(settled=True):
                return True
            if expected and any(self._family.live[t].is_shuffled for t in self._bystanders.all()):
                run.refuse("", "", SHUFFLED)
        if self._answered:
            await self._give_answer()
        elif self._unbegun:
            await self._begin()
        elif not await self._finish_a_wait():
            if self._steps or self._expects_more():
                return False
            self._give_way()
        return True

    def _expects_more(self) -> bool:
        self._is_held_up = self._bystanders.may_yet_call()
        return self._is_held_up

    async def _pause(self) -> None:
        """Wait for a task to change state. Poll often if one is busy, as it gives no signal."""
        seconds = 0.01 if self._reacting or self._is_held_up else conf.settings().poll_interval
        alarm = self._loop.call_later(seconds, self._changed.set)
        await self._changed.wait()
        alarm.cancel()

    def _identify(self, *, settled: bool) -> bool:
        """Match new steps and waits to stored records. Returns whether any was identified."""
        asks, self._unidentified = _wanted(self._unidentified), []
        for ask in asks:
            try:
                ask.call = self._run.identify(ask.call.kind, ask.name, ask.branch, settled=settled)
            except Ambiguous:
                self._unidentified.append(ask)
            else:
                if self._run.has_finished(ask.call):
                    turn = self._run.history.records[ask.call[:2]].turn
                    heapq.heappush(self._answered, (turn, ask))
                else:
                    self._unbegun.append(ask)
        return len(self._unidentified) < len(asks)

    def _collect_answers(self) -> None:
        while self._run.finished:
            call, turn = self._run.finished.popleft()
            if ask := self._begun.pop(call, None):
                heapq.heappush(self._answered, ((turn, 0), ask))
        while self._answered and self._answered[0][1].future.done():
            heapq.heappop(self._answered)

    async def _give_answer(self) -> None:
        turn, ask = heapq.heappop(self._answered)
        if not self._races and (raced := [*filter(internals.is_raced, self._family.live)]):
            self._races = True
            if not all(map(tasks.keeps_its_order, {*raced} - {self._family.main})):
                self._run.refuse(ask.call.kind, ask.name, _OTHER_FACTORY)
        self._run.history.skip_to(turn)
        answer = partial(ask.action.answer, self._run, ask.call)
        try:
            value = await sync_to_async(answer)() if isinstance(ask.action, Children) else answer()
        except Exception as error:
            self._reply(ask, partial(ask.future.set_exception, error))
        else:
            self._reply(ask, partial(ask.future.set_result, value))

    def _reply(self, ask: _Ask, settle: "partial[None]") -> None:
        if not ask.future.done():
            self._reacting = True
            settle()

    async def _begin(self) -> None:
        asks, self._unbegun = _wanted(self._unbegun), []
        waits = [ask for ask in asks if isinstance(ask.action, WaitAction)]
        is_under_timeout = bool(waits) and tasks.is_under_timeout(self._family)
        # Async steps begin first, so that they overlap with the steps that occupy the thread.
        for ask in sorted(asks, key=lambda ask: not getattr(ask.action, "is_async", False)):
            ask.has_begun, ask.is_under_timeout = True, is_under_timeout
            self._begun[ask.call] = ask
            if isinstance(ask.action, StepAction):
                self._steps[ask] = asyncio.Task(self._step(ask, ask.action), context=ask.context)
                self._steps[ask].add_done_callback(partial(self._note_step_end, ask))
            elif self._run.find(ask.call) is None:
                # Use the waiting task's contextvars, so child jobs inherit its tenant and trace.
                begin = sync_to_async(self._begin_wait)(ask.action, ask.call)
                await asyncio.Task(begin, context=ask.context)
        if waits:
            self._look_at = 0

    def _begin_wait(self, wait: WaitAction, call: Call) -> None:
        with at_the_database(self._run, call) as now:
            wait.begin(self._run, call, now)

    async def _step(self, ask: _Ask, step: StepAction) -> None:
        try:
            await step.acarry_out(self._run, ask.call, has_siblings=len(self._family.live) > 1)
        except BaseException as error:
            if not (isinstance(error, asyncio.CancelledError) and ask.future.cancelled()):
                self._run.stop = self._run.stop or (error, ask.call)
                self._reply(ask, partial(ask.future.set_exception, error))

    def _note_step_end(self, ask: _Ask, task: Task) -> None:
        del self._steps[ask]
        self._note_change()

    def _waits(self) -> list[tuple[_Ask, WaitAction]]:
        asks = _wanted(list(self._begun.values()))
        return [(ask, ask.action) for ask in asks if isinstance(ask.action, WaitAction)]

    async def _finish_a_wait(self) -> bool:
        """Ask the database which waits have ended, or finish the earliest of those found before.

        Returns False if there was nothing to do.
        """
        if not self._over and time.monotonic() >= self._look_at and (waits := self._waits()):
            self._over = deque(await sync_to_async(self._look)(waits))
            self._look_at = time.monotonic() + conf.settings().poll_interval
            return True
        if self._over:
            await sync_to_async(self._finish_first)()
            return True
        return False

    def _give_way(self) -> None:
        """Suspend the job now that no task can go on, or fail it if suspending is not safe."""
        run, waits = self._run, self._waits()
        if self._unidentified:
            ask = self._unidentified[0]
            run.refuse_ambiguous(ask.call.kind, ask.name, ask.branch)
        if not waits:
            return
        if self._bystanders.would_be_cut_off():
            first = waits[0][0]
            run.refuse(first.call.kind, first.name, _BUSY.format(first.name, bystanders.PATIENCE))
        run.is_under_timeout = tasks.is_under_timeout(self._family)
        run.unwind([(ask.call, wait.events) for ask, wait in waits])

    def _unwind(self, error: BaseException) -> None:
        """Stop the handler with `error`, by raising it in the main task and cancelling the others.

        If it were raised in the other tasks, the handler could mistake it for a task's result.
        """
        self._run.stop = self._run.stop or (error, Call("", 0, ""))
        if self._has_ended:
            return
        self._unwinding, main = error, self._family.main
        if (own := self._asking.get(main)) and not own.future.done():
            own.future.set_exception(error)
        else:
            main.cancel()
        for ask in self._asking.values():
            ask.future.cancel()

    # The following methods run in the thread that makes the handler's queries.

    def _look(self, waits: list[tuple[_Ask, WaitAction]]) -> list[_Ask]:
        with at_the_database(self._run, waits[0][0].call) as now:
            self._run.endings = None
            over = {ask: at for ask, wait in waits if (at := wait.over(self._run, ask.call, now))}
        return sorted(over, key=over.__getitem__)

    def _finish_first(self) -> None:
        ask = self._over[0]
        assert isinstance(ask.action, WaitAction)
        with at_the_database(self._run, ask.call) as now:
            # If a step has just finished, its task must get the result before we finish this wait.
            # The step may have won a race, and the wait would then be cancelled.
            if not self._run.finished:
                self._over.popleft()
                if not ask.future.done():
                    ask.action.finish_if_over(self._run, ask.call, now)


def _wanted(asks: list[_Ask]) -> list[_Ask]:
    return [ask for ask in asks if not ask.future.done()]
