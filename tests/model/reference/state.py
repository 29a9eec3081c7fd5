"""The things that the model keeps track of."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..language import Call, Receive, Script, Sleep, Together, walk


class Broken(AssertionError):
    """The product did what it promises not to."""


class Open(Exception):
    """No promise says what happens from here on."""


def require(condition, breach):
    if not condition:
        raise Broken(breach)


class Event(NamedTuple):
    sent_at: float
    name: str
    value: int


@dataclass(eq=False)
class Wait:
    op: Sleep | Receive | Call
    ends_at: float | None = None
    children: list = field(default_factory=list)


class Branch:
    """A place in a script. It is at `op`, which is `None` once the branch has ended."""

    def __init__(self, job, body, seen, prefix=""):
        self._job, self.seen, self._walk = job, seen, walk(body, seen, prefix)
        self.go_on(None)

    def go_on(self, answer):
        self.waits, self._forks = [], []
        try:
            self.label, self.op = self._walk.send(answer)
        except StopIteration:
            self.label = self.op = None
        if isinstance(self.op, Together):
            for n, body in enumerate(self.op.bodies):
                prefix = f"{self.label}.task{n}."
                self._forks.append(Branch(self._job, body, self.seen[:1], prefix))

    def tips(self):
        """The branches that are at a call. One whose forks have all ended goes on first."""
        while isinstance(self.op, Together):
            if tips := [tip for fork in self._forks for tip in fork.tips()]:
                return tips
            # A step keeps the order in which they ended.
            self._job.checkpoint(sure=self is self._job.main)
            self.go_on([fork.seen for fork in self._forks])
        return [self] if self.op else []


@dataclass(eq=False)
class Job:
    name: str
    script: Script
    due: float
    #: What orders it under an ordered limit. `None` if no promise says where it stands.
    place: float | None
    owner: "Job | None" = None
    state: str = "pending"
    reason: str = ""
    result: object = None
    finished_at: float | None = None
    spent: int = 0
    #: Attempts that it has spent besides, if a branch raised before a sibling's wait was stored.
    doubted: int = 0
    run: "Run | None" = None
    #: Whether its last run ended in a wait.
    suspended: bool = False
    #: Whether it has begun under an ordered limit, and so keeps the others out.
    holds_line: bool = False
    #: Whether a branch raised, and it is open how far the others' waits had got.
    blurred: bool = False
    #: Whether it was cancelled through its parent, or was dead when its parent started over.
    is_orphan: bool = False
    #: The children of the call whose uncaught `Failed` it died of.
    died_of: list = field(default_factory=list)

    def start(self, arg):
        self.arg, self.main = arg, Branch(self, self.script.body, [arg])
        self.inbox, self.children, self.has_checkpoints = [], [], False
        #: What each clean-up will do, and whether any has been enqueued.
        self.clean_ups, self.is_undone = {}, False

    @property
    def finished(self):
        return self.state in ("done", "dead", "cancelled")

    @property
    def over(self):
        """After `mark_done()` a job has finished, but it is not over until its handler returns."""
        return self.finished and not self.run

    @property
    def waits(self):
        return [wait for tip in self.main.tips() for wait in tip.waits]

    @property
    def awaited(self):
        return [child for wait in self.waits for child in wait.children]

    def checkpoint(self, *, sure=True):
        self.doubted = 0 if sure else self.doubted + self.spent
        self.has_checkpoints, self.spent = True, 0

    def __repr__(self):
        return self.name


@dataclass(eq=False)
class Run:
    """One call of a handler. It is void once it is no longer its job's `run`."""

    job: Job
    #: The branches that raised, and whether that gives the job up.
    raised: list = field(default_factory=list)
    fatal: bool = False
    opened: list = field(default_factory=list)

    @property
    def void(self):
        return self.job.run is not self


@dataclass(eq=False)
class Group:
    """A batch."""

    members: list
    callback: str | None = None
    called: bool = False
