"""Cluster schedules that are months from due."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from django_zmsched import cron

MONTH = (datetime.now(UTC) + timedelta(days=180)).month


def _declare(n: int) -> Callable[[], None]:
    def handler() -> None:
        pass

    handler.__name__ = handler.__qualname__ = f"dormant_{n}"
    return cron(f"{n % 60} {n // 60 % 24} 1 {MONTH} *", runs="once-per-cluster")(handler)


globals().update({f"dormant_{n}": _declare(n) for n in range(int(os.environ["BENCH_CRONS"]))})
