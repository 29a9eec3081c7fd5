"""The charts' data."""

from collections import Counter
from datetime import datetime

from ..models import Sample
from . import db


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
