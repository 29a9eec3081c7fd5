"""Runs a workflow's step or wait: directly, or through `branches` if there are several tasks."""

import asyncio
import threading
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from ...common import current
from ...store.records import Call
from . import tasks
from .branches import Branches
from .run import Workflow
from .steps import StepAction
from .waits import Children, WaitAction

if TYPE_CHECKING:
    from ..jobs import JobExecution

Action = StepAction | WaitAction

_ELSEWHERE = (
    "{!r} is called from a thread or a task that a later run could not tell from its siblings; "
    "use the threads inside one step, or make the handler async def and give its astep() calls "
    "to asyncio.gather(), or enqueue children with gather()"
)
_first_call = threading.Lock()


def _run_of(execution: "JobExecution") -> Workflow:
    if execution.workflow is None:
        execution.refuse_in_bulk("steps or waits", "enqueue an ordinary job for those")
        with _first_call:
            execution.workflow = execution.workflow or Workflow(execution)
    return execution.workflow


def _is_in_context(execution: "JobExecution") -> bool:
    """Whether this code sees the handler's contextvars, as `sync_to_async` threads do."""
    return getattr(current.context.get(), "_execution", None) is execution


def _is_alone(execution: "JobExecution") -> bool:
    """Whether an async handler has only its main task, and no step is running in the background."""
    root, branches = tasks.branch_of(execution.task), execution.branches
    return root is not None and len(root.family.live) == 1 and (not branches or branches.is_idle)


def make(execution: "JobExecution", name: str, action: Action) -> Any:
    run = _run_of(execution)
    run.admit(action.kind, name)
    if execution.task is None:
        is_own = threading.get_ident() == execution.thread_id
    else:
        is_own = _is_in_context(execution) and _is_alone(execution)
    if not is_own:
        run.refuse(action.kind, name, _ELSEWHERE.format(name))
    if not run.is_loaded:
        run.load(Call(name, 0, action.kind))
    call = run.identify_alone(action.kind, name, tasks.branch_of(execution.task))
    return _make(run, call, action)


def _make(run: Workflow, call: Call, action: Action) -> Any:
    if not run.has_finished(call):
        action.carry_out(run, call)
    return action.answer(run, call)


async def amake(execution: "JobExecution", name: str, action: Action) -> Any:
    if execution.ended:  # The handler has ended, so cancel the asyncio task that it left behind.
        raise asyncio.CancelledError
    run, task = _run_of(execution), asyncio.current_task()
    root, branch = tasks.branch_of(execution.task), tasks.branch_of(task)
    if task and root and branch and branch.family is root.family:
        if not _is_alone(execution):
            execution.branches = execution.branches or Branches(run, root.family)
            return await execution.branches.ask(name, action, task, branch)
        run.admit(action.kind, name)
    else:
        run.admit(action.kind, name)
        # We do not track this task, so a later run could not recognise it. Refuse it, unless a sync
        # handler is running its own event loop and this is the only task on that loop.
        if root or not _is_in_context(execution) or len(asyncio.all_tasks()) > 1:
            run.refuse(action.kind, name, _ELSEWHERE.format(name))
    if not run.is_loaded:
        await sync_to_async(run.load)(Call(name, 0, action.kind))
    call = run.identify_alone(action.kind, name, root)
    if run.has_finished(call) and not isinstance(action, Children):
        return action.answer(run, call)
    if isinstance(action, WaitAction):
        run.is_under_timeout = tasks.is_under_timeout()
        if isinstance(action, Children):  # Its answer takes queries.
            return await sync_to_async(_make)(run, call, action)
        # The answer is not raised in the thread, since some Pythons copy a TimeoutError on its way
        # out, and the copy would not be known for this wait's.
        await sync_to_async(action.carry_out)(run, call)
    else:
        with run.halting(call):
            await action.acarry_out(run, call)
    return action.answer(run, call)
