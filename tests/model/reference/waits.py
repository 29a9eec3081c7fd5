"""When a wait is over, and what it then answers."""

from ..language import Call, Receive, Sleep
from .queue import has_failed
from .state import Open, Wait


class Uncaught(Exception):
    """The answer is an error that gives the job up."""


def begin(queue, job, op):
    match op:
        case Sleep():
            return Wait(op, queue.now + op.seconds)
        case Receive():
            return Wait(op, None if op.timeout is None else queue.now + op.timeout)
        case Call():
            args = [job.arg * queue.program.script(each).inherits for each in op.scripts]
            children = [queue.ask(*each, job) for each in zip(op.scripts, args, strict=True)]
            job.children += children
            return Wait(op, children=children)


def is_refused(queue, job, op):
    """A child under its parent's own ordered limit could never start."""
    scripts = op.scripts if isinstance(op, Call) and job.script.limit == "ordered" else ()
    behind = [each for each in scripts if queue.program.script(each).limit == "ordered"]
    if behind and all(map(queue.holder, behind)):
        raise Open("a parent asked for a job that exists under its own ordered limit")
    return bool(behind)


def ended_at(queue, job, wait):
    """When the wait came to its end, or `None` if it goes on."""
    if isinstance(wait.op, Call):
        return queue.now if all(child.over for child in wait.children) else None
    if event := _event_for(job, wait):
        return event.sent_at
    return wait.ends_at if wait.ends_at is not None and wait.ends_at <= queue.now else None


def ended(queue, job, waits):
    return [wait for wait in waits if ended_at(queue, job, wait) is not None]


def winner(queue, job, waits):
    over = ended(queue, job, waits)
    if len(over) > 1 and any(isinstance(wait.op, Call) for wait in over):
        raise Open("a child and another wait of one race had both ended")
    return min(over, key=lambda wait: ended_at(queue, job, wait))


def answer(job, wait):
    match op := wait.op:
        case Sleep():
            return None
        case Receive() if event := _event_for(job, wait):
            job.inbox.remove(event)
            return [event.name, event.value]
        case Receive() if op.catch:
            return "timed out"
        case Receive():
            raise Uncaught
    results = [f"{c.script.name} failed" if has_failed(c) else c.result for c in wait.children]
    failures = [f"{child.script.name} failed" for child in wait.children if has_failed(child)]
    if failures and op.failure == "raised":
        raise Uncaught
    return failures[0] if failures and op.failure == "caught" else results


def _event_for(job, wait):
    names = wait.op.names if isinstance(wait.op, Receive) else ()
    return next((event for event in job.inbox if event.name in names), None)
