"""The charts' data."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import reduce
from itertools import product
from operator import or_

from django.db.models import Q

from ..models import NameSample, Sample
from . import db

#: For each period that is shown, how many seconds one of its `NameSample` rows covers.
SLOTS = {timedelta(hours=1): 300, timedelta(days=1): 3600}
#: An error's type, and its job's id.
LastError = tuple[str, str]


@db.retried
def add(replica: str, now: datetime, counts: Counter[str]) -> None:
    """Add to the replica's row of this minute, which nobody else writes."""
    minute = now.replace(second=0, microsecond=0)
    sample = db.rows(Sample).filter(minute=minute, replica=replica).first()
    sample = sample or Sample(minute=minute, replica=replica)
    lags = Counter(counts)
    sample.done += lags.pop("done", 0)
    sample.failed += lags.pop("failed", 0)
    sample.lags = Counter(sample.lags) + lags
    sample.save(using=db.alias())


def add_by_name(
    now: datetime, counts: Mapping[str, Counter[str]], errors: Mapping[str, LastError]
) -> set[str]:
    """Returns the names that it has added. The rows of any others are another replica's for now."""
    names = sorted(counts)[: db.BATCH // len(SLOTS)]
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
            times = Counter(counts[row.name])
            row.done += times.pop("done", 0)
            row.failed += (failed := times.pop("failed", 0))
            row.run_times = Counter(row.run_times) + times
            if failed and row.name in errors:
                (row.error_type, row.error_job_id), row.error_at = errors[row.name], now
        changing = ["done", "failed", "run_times", "error_type", "error_at", "error_job_id"]
        db.update_each(whole, changing)
        return {row.name for row in whole}

    return add_to_unlocked()
