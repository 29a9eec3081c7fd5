"""What each of an operator's actions does, and what it returns."""

from ..language import (
    Batch,
    Cancel,
    Enqueue,
    Move,
    Pass,
    Replay,
    Resize,
    RunNow,
    Send,
    Sleep,
)
from .state import Event, Open


def act(queue, action):
    match action:
        case Pass():
            queue.now += action.seconds
            return None
        case Resize():
            queue.shared_size = action.running or 1
            return None
        case Batch():
            return queue.batch(action.scripts, action.arg)
        case Enqueue():
            existed = queue.holder(action.script)
            job = queue.enqueue(action.script, action.arg, action.delay)
            if existed and action.replace:
                job.owner = None
                queue.replace(job, action.arg, action.delay)
            return not existed
    job = queue.newest(action.script)
    return job and _act_on(queue, job, action)


def _act_on(queue, job, action):
    match action:
        case Replay() if job.state == "dead":
            queue.revive(job)
        case RunNow():
            return _run_now(queue, job)
        case Send() if not job.finished:
            job.inbox.append(Event(queue.now, action.name, action.value))
        case Move() if not job.finished:
            queue.move(job, queue.now + action.seconds)
        case Cancel() if not job.finished:
            queue.cancel(job)
        case _:
            return False
    return True


def _run_now(queue, job):
    if job.state != "pending":
        return
    timed = [wait for wait in job.waits if wait.ends_at is not None]
    if sleeps := [wait for wait in timed if isinstance(wait.op, Sleep)]:
        if len(timed) > 1 or not job.suspended:
            raise Open("a job was hurried, and it is not plain out of which wait")
        sleeps[0].ends_at = min(sleeps[0].ends_at, queue.now)
    elif job.due > queue.now:
        line = [each for each in queue.unfinished() if each.script.line == job.script.line]
        if job.script.line and any(queue.now < each.due < job.due for each in line):
            raise Open("a job was hurried past one that is before it in order, and not yet due")
        job.due, job.place = queue.now, None
