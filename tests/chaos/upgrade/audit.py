"""The storm's audit, with the promises about rows that one release left to the other."""

from django_zmsched.models import Job, Run
from tests.chaos.audit import Audit
from tests.chaos.reruns import Touches

from .callers import KEYS_EACH
from .tasks import PER_HOUR


class RolloutAudit(Audit):
    def __init__(self, promises, starts, sides, mistimed):
        super().__init__(promises, starts, forgotten=[], touches=Touches(margin=0))
        self._sides, self._mistimed = sides, mistimed

    def checks(self):
        checks = super().checks()
        # A rollout stops every replica, and its migration may hold any of them up.
        del checks["no plain job or step reran unless a fault touched its replica"]
        return checks | {
            "a rate that was half used gave out the other half alone": [*self._hourly_amiss()],
            "a batch called back in the stage in which its last member ran": self._mistimed,
            "a coalesced job ran once": [
                side for side in self._sides if len(self.effects[f"coalesced {side}"]) != 1
            ],
            "each instant of a stored schedule is accounted for, once": [*self._stored_amiss()],
        }

    def _over_running(self):
        return [*super()._over_running(), *super()._over_running("narrow")]

    def _over_rate(self):
        return [*super()._over_rate(), *super()._over_rate("paced")]

    def _out_of_order(self):
        """Callers that overlap have no order between them."""
        order = [int(key.split()[1]) for key in self.effects if key.startswith("ordered")]
        by_caller = sorted(order, key=lambda n: n // KEYS_EACH)
        return [(a, b) for a, b in zip(by_caller, sorted(order), strict=True) if a != b]

    def _hourly_amiss(self):
        for side in self._sides:
            if (count := len(self._done(f"hourly {side}"))) != PER_HOUR:
                yield side, count

    def _stored_amiss(self):
        for side in self._sides:
            yield from self._gaps(name := f"noted:{side}")
            jobs = Job.objects.filter(pk__in=Run.objects.filter(name=name).values("job_id"))
            done = jobs.filter(state="done").values_list("due_at", flat=True)
            expected = sorted(f"stored {side} {each.timestamp():.0f}" for each in done)
            found = [
                key for key, each in self.effects.items() for _ in each if f"stored {side}" in key
            ]
            if not found or sorted(found) != expected:
                yield name, len(found), len(expected)
