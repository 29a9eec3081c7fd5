"""Takes each claimed job through to its stored result, in a worker, a relay receiver or `drain()`.

    claims -> accept -> backlog -> slot -> writer
                |         ^
                +-> quarantine

Each group of slots (a `Crew`) has its own backlog. The quarantine runs crash-prone jobs alone.

A stage forgets a job only after the next stage has it. So if we look through the stages from first
to last, we cannot miss a job that is moving between them. A claimed job that we do not find has
been dropped by mistake, and `return_strays` puts it back in the queue.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ... import encryption
from ...common.health import Problem
from ...declare import jobspec
from ...declare.jobspec import JobSpec
from ...exceptions import InvalidPayload
from ...execution import attempt
from ...execution.bulk import BulkExecution
from ...execution.context import abort
from ...execution.decision import refusal
from ...execution.jobs import JobExecution
from ...execution.observers import Observers
from ...execution.outcome import failure_of
from ...execution.runners.isolated.pool import Pool
from ...execution.runners.isolated.program import Program
from ...execution.runners.isolated.runner import IsolatedExecution
from ...models.jobs import DETAIL
from ...store import encrypting
from ...store.bookmarks import horizon
from ...store.jobs import claims, lifecycle
from ...store.records import Claim, ClaimKey
from ...store.transitions import AfterCleanUps, Dead, LacksKey, Refiled, Transition
from ..heartbeat import Heartbeat
from ..service import Service
from .crews import Crew, Share
from .key_watch import KeyWatch
from .quarantine import Quarantine
from .writer import Writer

#: With up to this many jobs running, checking each one's claim is cheaper than listing all claims.
_MOST_LOOKED_UP = 100


class Pipeline:
    def __init__(
        self,
        jobs: Mapping[str, JobSpec],
        heartbeat: Heartbeat,
        observers: Observers,
        program: Program | None = None,
        shares: Sequence[Share] = (),
    ) -> None:
        """Set up the stages through which claimed jobs pass.

        `program` is what the processes of isolated jobs run. If it is None, no job is isolated.
        `shares` divides the slots into groups. If it is empty, a single slot runs every job.
        """
        self._program = program
        self.jobs, self.replica, self.lease = jobs, heartbeat.name, heartbeat.lease
        self._observers = observers
        #: Setting this wakes the thread that claims jobs.
        self.wants_more = threading.Event()
        self.writer = Writer(heartbeat.meter, self.lease)
        self.children = Pool(jobs, self.lease, program, passes_errors=bool(observers.on_error))
        self.crews = [
            Crew(share, heartbeat, self.writer, observers, self.wants_more)
            for share in shares or [Share(jobs, 1)]
        ]
        self.quarantine = Quarantine(self.crews, self.writer, self.lease)
        self.key_watch = KeyWatch(self.lease)
        self._strays_due = time.monotonic() + self.lease / 3

    # The thread that claims jobs calls the following methods.

    def accept(
        self, crew: Crew, claimed: Iterable[Claim], *, refile: bool = True
    ) -> list[JobExecution]:
        """Return those of the claimed jobs that may start now.

        A job suspected of causing crashes goes to the quarantine instead, to run alone. For any
        other job that must not run, an outcome goes straight to the writer.
        """
        fit, report = [], crew.report_timeout
        for claim in claimed:
            spec = self.jobs[claim.name]
            try:
                execution = JobExecution(claim, spec, self.lease, report)
                if self._program and execution.wants_isolation():
                    execution = IsolatedExecution(execution, self.children)
                execution.decrypt()
                if fate := refusal(claim, execution.attempts_allowed):
                    self.writer.submit(Transition(claim, spec, fate))
                elif execution.options.after_cleanups:
                    self.writer.submit(Transition(claim, spec, AfterCleanUps()))
                elif (spec.limits or claim.debounce_key) and (
                    transition := self._check_limit(execution, refile)
                ):
                    self.writer.submit(transition)
                elif claim.crashes >= lifecycle.RUNS_ALONE and claim.started_at:
                    self.quarantine.add(BulkExecution([execution]) if spec.bulk else execution)
                else:
                    fit.append(BulkExecution([execution]) if spec.bulk else execution)
            except encryption.MissingKey as error:
                self.writer.submit(self._without_key(claim, spec, error.fingerprint))
            except Exception as error:  # The job's row holds values that cannot be read.
                failure = failure_of(error)
                self.writer.submit(Transition(claim, spec, Dead("damaged"), failure=failure))
        return fit

    def _without_key(self, claim: Claim, spec: JobSpec, fingerprint: str) -> Transition:
        self.key_watch.note_lack([fingerprint])
        # Waiting would clear the mark of a job that has `rerun=False` and may have run.
        has_crashed = claim.crashes >= lifecycle.CRASHED
        return Transition(claim, spec, Dead("crashed") if has_crashed else LacksKey(fingerprint))

    def accept_together(self, crew: Crew, claimed: Iterable[Claim]) -> list[JobExecution]:
        """Like `accept`, for items of one bulk job. Those that may start are given one call."""
        items = [item for each in self.accept(crew, claimed) for item in each.items]
        return [BulkExecution(items)] if items else []

    def _check_limit(self, execution: JobExecution, refile: bool) -> Transition | None:
        """Compare the job's stored limit keys to those that the code computes.

        Returns None if the job may run. Otherwise returns the outcome to store instead: a failure
        if the payload is invalid or, if `refile` is set and the keys differ, a move to the code's.
        """
        claim, spec = execution.claim, execution.spec
        # The stored line comes first, since it may be that of a name which the job has had before.
        debounce = claim.filing.debounce or jobspec.debounce_limit(spec.name, claim.debounce_key)
        try:
            filing = spec.filing(execution.arguments(as_stored=True), claim.fair_key, debounce)
        except InvalidPayload as error:
            execution.error = error
            return attempt.run(execution, None, self._observers)
        if refile and filing != claim.filing:
            return Transition(claim, spec, Refiled(filing))
        return None

    def can_run(self, crew: Crew, name: str, queue: str) -> bool:
        if (spec := crew.jobs.get(name)) is None:
            return False
        return not (self._program and spec.is_isolated(queue) and self.children.refusal(spec.name))

    def suspect_strays(self) -> None:
        """Have `return_strays_if_due` look at once for jobs that we have claimed without knowing.

        This is called when claiming raises, since the claim may have been committed all the same.
        """
        self._strays_due = -math.inf

    def return_strays_if_due(self, elsewhere: Iterable[ClaimKey] = ()) -> float:
        if (now := time.monotonic()) >= self._strays_due:
            for crew in self.crews:
                if crew.slots:
                    crew.backlog.forget_dropped(crew.slots.current(), now)
            claims.return_strays(self.replica, {*elsewhere, *self.held()})
            self._strays_due = now + max(self.lease / 3, horizon.rest_after(now))
        return self._strays_due - now

    def held(self) -> set[ClaimKey]:
        executions = [*self.quarantine.suspects, *self.unfinished()]
        keys = {job.claim.key for each in executions for job in each.items or (each,)}
        return keys | self.writer.unwritten()

    def hand_back_unstarted(self) -> None:
        self.hand_back_waiting()
        self.quarantine.hand_back()

    # Any thread may call the following methods.

    def hand_back_waiting(self) -> None:
        for crew in self.crews:
            crew.backlog.hand_back_waiting()

    def unfinished(self) -> list[JobExecution]:
        return [each for crew in self.crews for each in list(crew.backlog.unfinished)]

    def started(self) -> int:
        return sum(crew.slots.started() for crew in self.crews)

    @property
    def idle(self) -> bool:
        return all(map(self.is_idle, self.crews))

    def is_idle(self, crew: Crew) -> bool:
        return not (self.quarantine.suspects or crew.backlog.unfinished) and self.writer.idle

    def running(self) -> list[JobExecution]:
        in_slots = (each for crew in self.crews for each in crew.slots.current())
        return [each for each in in_slots if isinstance(each, JobExecution) and not each.ended]

    def release(self) -> None:
        """At shutdown, store the remaining results, and give up the jobs that are still running."""
        self.hand_back_unstarted()
        for execution in self.running():
            abort(execution.signal, "shutdown")
        self.children.close()
        for execution in self.running():
            transition = attempt.abandoned(execution)
            if execution.items:
                self.writer.submit_all(
                    attempt.for_each_item(execution, transition, self._observers)
                )
            else:
                self.writer.submit(transition)
        self.writer.flush()
        if not self.writer.idle:  # Raising makes the shutdown try again, until its deadline.
            raise TimeoutError("a finished job's row is locked")
        claims.return_strays(self.replica, self.writer.unwritten())


class PipelineService(Service):
    """The base of the worker and the relay receiver. It reports running jobs to the heartbeat."""

    pipeline: Pipeline

    def running(self) -> list[JobExecution]:
        return self.pipeline.running()

    def load(self) -> tuple[int, dict[str, Any]]:
        running = self.running()
        progress = {each.claim.id: [*each.progress] for each in running if each.progress}
        details = {
            each.claim.id + DETAIL: encrypting.of_claim(each.claim, each.detail_json)
            for each in running
            if each.detail_json
        }
        return len(running), {**progress, **details}

    def keep_hold(self) -> float:
        self.pipeline.children.end_idle()
        self._abort_revoked()
        return math.inf

    def _abort_revoked(self) -> None:
        running = {each.claim.key: each for each in self.running() if not each.signal.aborted}
        if not (doubtful := set(running)):
            return
        if len(doubtful) > _MOST_LOOKED_UP and not horizon.is_held():
            doubtful -= claims.held_by(self.pipeline.replica)
        for key, reason in claims.revoked({k for k in doubtful if not running[k].ended}).items():
            # A job that is marked done may have been pruned already, while its handler goes on.
            if (job := running[key]).ended or job.committed:
                continue
            # The call of a bulk job goes on for as long as any of its items is still ours.
            others = {each.claim.key for each in job.in_call} - {key}
            if len(claims.revoked(others)) == len(others):
                abort(job.signal, reason)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        for crew in self.pipeline.crews:
            yield from crew.slots.problems()
        yield from self.pipeline.writer.problems()
        yield from self.pipeline.children.problems()
        yield from self.pipeline.key_watch.problems()
