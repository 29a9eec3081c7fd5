"""Keys, owners and batches: how jobs come to be, end, and come back."""

from collections import Counter

from ..language import DAY, MAX_DELAY, MISSING
from .state import Group, Job, Open

FAILED = ("dead", "cancelled")
DEDUPE_FOR = 90 * DAY
RETENTION = {"done": 7 * DAY, "cancelled": 7 * DAY, "dead": 90 * DAY}


class Queue:
    def __init__(self, program):
        self.program, self.now = program, 0
        self.jobs, self.batches = {}, []
        self._keys, self._made, self._first_call = {}, Counter(), {}
        #: The effects of the clean-ups that have been enqueued.
        self.cleaned_up, self.shared_size = Counter(), 1
        #: The name of the workflow of each of those that has not run yet.
        self.owed_clean_ups = []

    def newest(self, script):
        return self.jobs.get(f"{script}#{self._made[script]}")

    def unfinished(self):
        return [job for job in self.jobs.values() if not job.finished]

    # Asking for a job.

    def holder(self, script):
        """The job that has this script's key."""
        job = self._keys.get(script)
        if job and job.finished and self.now >= job.finished_at + DEDUPE_FOR:
            return None
        return job

    def release_key(self, job):
        """A coalesce or debounce key is held only until its job begins."""
        if job.script.key != "dedupe" and self._keys.get(job.script.name) is job:
            del self._keys[job.script.name]

    def enqueue(self, script, arg, delay=0, parent=None):
        if job := self.holder(script):
            if not job.finished and job.owner is not parent:
                job.owner = None
            if job.script.key == "debounce":
                self._debounce(job, arg, delay)
            return job
        self._first_call[script] = self.now
        self._made[script] += 1
        name, due = f"{script}#{self._made[script]}", self.now + delay
        job = self.jobs[name] = Job(name, self.program.script(script), due, due, parent)
        job.start(arg)
        if job.script.key:
            self._keys[script] = job
        return job

    def _debounce(self, job, arg, delay):
        """The call's argument is the one that runs, after its delay or the longest allowed."""
        due = min(self.now + delay, self._first_call[job.script.name] + MAX_DELAY)
        job.start(arg)
        job.due, job.place = due, due if due > self.now else None

    def ask(self, script, arg, parent=None):
        """Enqueue for a call or a batch. Unlike a plain enqueue, that undoes a parent's cancel."""
        job = self.enqueue(script, arg, parent=parent)
        if job.is_orphan:
            job.owner = parent
            self.replace(job, arg)
        return job

    def batch(self, scripts, arg):
        members = list(dict.fromkeys(self.ask(script, arg) for script in scripts))
        self.batches.append(Group(members))
        return len(members)

    # Ending one.

    def finish(self, job, state, reason=""):
        job.state, job.reason, job.finished_at = state, reason, self.now
        job.holds_line = job.suspended = False
        self.release_key(job)

    def interrupt(self, job):
        """Take away the claim, if there is one."""
        if job.blurred:
            raise Open("a job was changed just after one of its branches had raised")
        job.run, job.state = None, "pending"

    def cancel(self, job, *, frees_the_dead=False):
        self.interrupt(job)
        self.finish(job, "cancelled")
        self._clean_up(job)
        self._cancel_children(job, frees_the_dead=frees_the_dead)

    def _clean_up(self, job):
        kept, job.clean_ups = [*filter(None, job.clean_ups.values())], {}
        self.cleaned_up.update((job.name, what) for what in kept)
        self.owed_clean_ups += [job.name] * len(kept)
        job.is_undone |= bool(kept)

    def _cancel_children(self, parent, passed=(), *, frees_the_dead=False):
        for child in self._owned(parent, parent.children):
            if not child.finished:
                child.is_orphan = True
                self.cancel(child, frees_the_dead=frees_the_dead)
            elif child.state == "dead" and child not in passed:
                child.is_orphan |= frees_the_dead
                self._cancel_children(child, (*passed, child), frees_the_dead=frees_the_dead)
            elif any(each.state != "done" for each in self._owned(child, child.children)):
                self._open_if_at_work(child)

    def _open_if_at_work(self, job, passed=()):
        for child in self._owned(job, job.children):
            if not child.finished:
                raise Open("a cancel met a child that has ended and left children at work")
            if child not in passed:
                self._open_if_at_work(child, (*passed, child))

    def _owned(self, parent, children):
        return [each for each in children if each.owner is parent and each.name in self.jobs]

    # Changing one.

    def move(self, job, due):
        """A job that waits gets a new end for its nearest sleep or timeout, and none sooner."""
        timed = [wait for wait in job.waits if wait.ends_at is not None]
        if job.waits and not job.suspended and (timed or due > self.now):
            raise Open("a job was moved between two runs in one wait")
        ends = sorted(wait.ends_at for wait in timed)
        if ends[1:] and due < ends[0] == ends[1]:
            raise Open("a job was moved forward, and two of its waits were the nearest")
        self._reschedule(job, due)
        if not job.suspended:
            job.due = due
        for n, wait in enumerate(sorted(timed, key=lambda wait: wait.ends_at)):
            wait.ends_at = max(wait.ends_at, due) if n else due

    def replace(self, job, arg, delay=0):
        """The job is due as a new one would be. With the same argument, it then goes on."""
        if job.state == "done":
            return
        if arg != job.arg or job.is_undone:
            self._start_over(job, arg)
        if job.finished:
            self.revive(job)
        self._reschedule(job, self.now + delay)
        job.due, job.suspended = self.now + delay, False

    def _reschedule(self, job, due):
        self.interrupt(job)
        job.spent = job.doubted = 0
        if not job.has_checkpoints:
            job.place, job.holds_line = due, False
        elif job.script.line and not job.holds_line and due > self.now:
            raise Open("a revived workflow got a later date before it had its turn")

    def _start_over(self, job, arg):
        if not job.finished:
            self.interrupt(job)
        self._clean_up(job)
        self._cancel_children(job, frees_the_dead=True)
        for child in self._owned(job, job.children):
            child.owner = None
        job.start(arg)
        job.suspended, job.died_of = False, []

    def revive(self, job):
        """Bring back a dead or cancelled job, what it needs, and then those that died of it."""
        back = self._revive_with_children(job)
        for child in back:
            for parent in self.jobs.values():
                if child in parent.died_of:
                    back.append(self._revive_alone(parent))
        self._share_what_others_wait_for()

    def _revive_with_children(self, job):
        if job.is_undone:
            self._start_over(job, job.arg)
        children = [c for c in job.awaited if c.name in self.jobs]
        expected = [c for c in children if c.is_orphan or (c.owner is job and c in job.died_of)]
        back = [self._revive_alone(job)]
        for child in expected:
            if child.state in FAILED:
                # Its wait begins again, so it is the next to ask for an orphan, whoever made that.
                child.owner = job if child.is_orphan else child.owner
                back += self._revive_with_children(child)
        return back

    def _revive_alone(self, job):
        if any(job in each.members and self.is_complete(each) for each in self.batches):
            raise Open("a member was revived as its batch was about to end")
        job.state, job.reason, job.spent, job.doubted = "pending", "", 0, 0
        job.due, job.place = max(job.due, self.now), None
        job.is_orphan, job.died_of = False, []
        return job

    def _share_what_others_wait_for(self):
        """Asking for a finished job takes it from nobody, until it is back and one waits for it."""
        waits = [(job, child) for job in self.unfinished() for child in job.awaited]
        waits += [(None, job) for each in self.batches if not each.callback for job in each.members]
        for asker, job in waits:
            if not job.finished and job.owner is not asker:
                job.owner = None

    # Batches and pruning.

    def is_complete(self, batch):
        return not batch.callback and all(member.over for member in batch.members)

    def close(self, batch):
        all_done = all(member.state == "done" for member in batch.members)
        batch.callback = "then" if all_done else "on_failure"

    def may_prune(self, job):
        if not job.over:
            return False
        kept = max(RETENTION[job.state], DEDUPE_FOR * (job.script.key == "dedupe"))
        parents = [each for each in self.jobs.values() if job in each.children]
        return (
            self.now >= job.finished_at + kept
            and all(parent.state == "done" for parent in parents)
            and all(batch.called for batch in self.batches if job in batch.members)
        )


def has_failed(child):
    return child.state != "done" or child.result == MISSING
