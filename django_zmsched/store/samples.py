from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import reduce
from itertools import product
from operator import or_

from django.db.models import Q

from ..models import NameSample, Sample
from . import db

#: For each period that the admin shows, how many seconds one `NameSample` row covers.
SLOTS = {timedelta(hours=1): 300, timedelta(days=1): 3600}
#: The type of a name's last error, and the id of the job that raised it.
LastError = tuple[str, str]
#: Counts by (metric, bucket). The metric `jobs` has the buckets `done` and `failed`. The metrics
#: `run` and `due_lag` are histograms, whose buckets are upper bounds in seconds.
Tally = Counter[tuple[str, str]]


def add(replica: str, tallies: Mapping[str, Tally], errors: Mapping[str, LastError]) -> set[str]:
    """Add each job name's counts to the charts' rows, and return the names that were stored.

    It skips a name whose rows another replica has locked.
    """
    now, names = db.now(), sorted(tallies)[: db.BATCH // len(SLOTS)]
    starts = {
        seconds: datetime.fromtimestamp(now.timestamp() // seconds * seconds, UTC)
        for seconds in SLOTS.values()
    }
    slots = (Q(seconds=seconds, start=start) for seconds, start in starts.items())
    rows = db.rows(NameSample).filter(reduce(or_, slots), name__in=names)
    missing = set(product(starts, names)).difference(rows.values_list("seconds", "name"))
    new = [
        NameSample(seconds=each, start=starts[each], name=name) for each, name in sorted(missing)
    ]
    db.retried(db.rows(NameSample).bulk_create)(new, ignore_conflicts=True)

    @db.transactional
    def add_to_unlocked() -> set[str]:
        locked = list(db.lock_available(rows))
        held = Counter(row.name for row in locked)
        whole = [row for row in locked if held[row.name] == len(SLOTS)]
        for row in whole:
            _add_to(row, "run_times", "run", tally := tallies[row.name])
            if tally["jobs", "failed"] and row.name in errors:
                (row.error_type, row.error_job_id), row.error_at = errors[row.name], now
        changing = ["done", "failed", "run_times", "error_type", "error_at", "error_job_id"]
        db.update_each(whole, changing)
        if added := {row.name for row in whole}:
            own = {"minute": now.replace(second=0, microsecond=0), "replica": replica}
            sample = db.rows(Sample).filter(**own).first() or Sample(**own)
            _add_to(sample, "lags", "due_lag", sum(map(tallies.__getitem__, added), Counter()))
            sample.save(using=db.alias())
        return added

    return add_to_unlocked()


def _add_to(row: Sample | NameSample, column: str, metric: str, tally: Tally) -> None:
    row.done += tally["jobs", "done"]
    row.failed += tally["jobs", "failed"]
    times = Counter({bound: count for (of, bound), count in tally.items() if of == metric})
    setattr(row, column, Counter(getattr(row, column)) + times)
