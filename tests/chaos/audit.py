"""Holds the database against what was promised. Each check returns what breaks it."""

from collections import Counter, defaultdict
from itertools import pairwise

from django_zmsched.models import Batch, Job, Run
from tests.app.models import Effect

from . import tasks


class Audit:
    def __init__(self, promises, starts, forgotten, touches):
        self.promises, self._starts, self._forgotten = promises, starts, forgotten
        self.states = dict(Job.objects.exclude(dedupe_key=None).values_list("dedupe_key", "state"))
        self.effects = defaultdict(list)
        for key, detail, at in Effect.objects.order_by("pk").values_list("key", "detail", "at"):
            self.effects[key].append((detail, at))
        plain = Effect.objects.filter(key__startswith="plain").values_list("key", "pid", "at")
        #: By plain job or step, how often it ran where and when no fault was near.
        self.undisturbed = Counter(key for key, pid, at in plain if not touches.explains(pid, at))

    def checks(self):
        return {
            "each accepted job has finished": self._unfinished(),
            "each damaged job is dead, and says why": self._damage_unexplained(),
            "each atomic effect is there exactly once": self._not_once(),
            "each plain job ran at least once": self._never_ran(),
            "no plain job or step reran unless a fault touched its replica": [
                key for key, runs in self.undisturbed.items() if runs > 1
            ],
            "a job with rerun=False started once, or is dead as crashed": [*self._rerun()],
            "each workflow took each step, event and child once": [*self._flows_amiss()],
            "no job cancelled in time had an effect": self._despite_cancel(),
            "a moved job took effect on its new date alone": self._on_the_old_date(),
            "no instant started twice": self._started_twice(),
            "every instant is accounted for": [*self._gaps("tick"), *self._gaps("durable")],
            "an atomic run is done if and only if its effect is there": self._runs_amiss(),
            "no limit was exceeded": [*self._over_running(), *self._over_rate()],
            "the order was kept": self._out_of_order(),
            "each batch called back once, after its members": self._callbacks_amiss(),
        }

    def _done(self, kind):
        return [
            key for key, state in self.states.items() if state == "done" and key.startswith(kind)
        ]

    def _details(self, kind):
        return [detail for key in self._done(kind) for detail, _ in self.effects.get(key, [])]

    def _unfinished(self):
        ends = ("done", "cancelled")
        return [
            (k, self.states.get(k))
            for k in self.promises.accepted
            if self.states.get(k) not in ends and not k.startswith("once")
        ]

    def _damage_unexplained(self):
        dead = Job.objects.filter(state="dead", reason="damaged")
        explained = {job.dedupe_key for job in dead if "attempts must be" in job.error}
        return sorted(self.promises.damaged ^ explained)

    def _never_ran(self):
        """A failover may take a plain job's own write, since no marker ties that to its end."""
        lacking = [key for key in self._done("plain") if not self.effects.get(key)]
        return [
            job.dedupe_key
            for job in Job.objects.filter(dedupe_key__in=lacking)
            if not any(
                job.started_at.timestamp() < ended < job.finished_at.timestamp() + 1
                for _, ended in self._forgotten
            )
        ]

    def _not_once(self):
        atomic = (key for key in self._done("") if not key.startswith(("plain", "once")))
        return [key for key in atomic if len(self.effects.get(key, [])) != 1]

    def _flows_amiss(self):
        parts = [*(f"step {n}" for n in range(tasks.EVENTS)), "child 0", "child 1"]
        for key in self._done("flow"):
            received = [detail for detail, _ in self.effects.get(key, [])]
            counts = {len(self.effects.get(f"{key} {part}", [])) for part in parts}
            if counts != {1} or received != [str([*range(tasks.EVENTS)])]:
                yield key, counts, received

    def _rerun(self):
        """A start that a failover has forgotten does not count."""
        jobs = Job.objects.filter(name__startswith="once")
        ends = {key: end for key, *end in jobs.values_list("dedupe_key", "state", "reason")}
        for key in (each for each in self.promises.accepted if each.startswith("once")):
            trace = self._starts / key
            starts = [*map(float, trace.read_text().split())] if trace.exists() else []
            lost = [at for at in starts if any(a - 1 < at < b + 1 for a, b in self._forgotten)]
            ended = ends.get(key) == ["dead", "crashed"] or (starts and ends[key] == ["done", ""])
            if len(starts) - len(lost) > 1 or not ended:
                yield key, starts, ends.get(key)

    def _despite_cancel(self):
        cancelled = self.promises.cancelled | {
            k for k, s in self.states.items() if s == "cancelled"
        }
        return [
            key for key in cancelled if self.effects.get(key) or self.states[key] != "cancelled"
        ]

    def _on_the_old_date(self):
        return [
            key
            for key, due_at in self.promises.moved.items()
            for detail, at in self.effects.get(key, [])
            if float(detail) != due_at or at < due_at
        ]

    def _started_twice(self):
        """A firing that the database has forgotten happens again. Its effect still must not."""
        plain = [
            each.name
            for each in self._starts.glob("tick *")
            if len(each.read_text().split()) > 1 and not self._first_start_is_forgotten(each)
        ]
        durable = Counter(Job.objects.filter(name="durable").values_list("due_at", flat=True))
        return plain + [f"durable {instant}" for instant, count in durable.items() if count > 1]

    def _first_start_is_forgotten(self, trace):
        # An instant may fire up to two seconds late and still be the latest one that is due.
        instant = int(trace.name.split()[1])
        return any(began - 2 <= instant <= ended for began, ended in self._forgotten)

    def _gaps(self, name):
        runs = Run.objects.filter(name=name).order_by("scheduled_for")
        seconds = [int(run.scheduled_for.timestamp()) + n for run in runs for n in range(run.count)]
        gaps = [(name, a, b) for a, b in pairwise(seconds) if b != a + 1]
        return gaps + list(runs.filter(outcome="running")) if seconds else [f"{name} never fired"]

    def _runs_amiss(self):
        done = Run.objects.filter(name="tick", outcome="done")
        recorded = Counter(f"tick {run.scheduled_for.timestamp():.0f}" for run in done)
        found = Counter({k: len(each) for k, each in self.effects.items() if k.startswith("tick")})
        return [*(recorded - found), *(found - recorded)]

    def _over_running(self, kind="limited"):
        """Of attempts that committed, since those had their claim from start to end."""
        changes = defaultdict(list)
        for tenant, began, ended in map(str.split, self._details(kind)):
            changes[tenant] += [(float(began), 1), (float(ended), -1)]
        for tenant, steps in changes.items():
            running = 0
            for at, step in sorted(steps):
                if (running := running + step) > tasks.RUNNING:
                    yield tenant, at

    def _over_rate(self, kind="rated"):
        starts = sorted(map(float, self._details(kind)))
        return [
            at for at, later in zip(starts, starts[tasks.RATE :], strict=False) if later - at < 1
        ]

    def _out_of_order(self):
        order = [int(key.split()[1]) for key in self.effects if key.startswith("ordered")]
        return [(a, b) for a, b in pairwise(order) if b < a]

    def _callbacks_amiss(self):
        callbacks = {
            b: self.effects.get(f"batch {b}", [])
            for b in Batch.objects.values_list("pk", flat=True)
        }
        return [id for id, calls in callbacks.items() if [detail for detail, _ in calls] != ["0"]]


def recoveries(kills):
    """Seconds from each kill until the last job that it interrupted started again, and its name."""
    for killed_at, calm, replica, ids in kills:
        waits = []
        # A workflow's start is that after its last wait.
        for job in Job.objects.filter(pk__in=ids, checkpoints=None):
            events = job.history
            lost = [
                n for n, e in enumerate(events) if e["event"] == "lost" and e["replica"] == replica
            ]
            # Only jobs that then ran to their end: of the others, the restart is not on record.
            if job.state == "done" and lost and lost[-1] == len(events) - 1:
                waits.append((job.started_at.timestamp() - killed_at, job.name))
        if waits:
            yield calm, max(waits)
