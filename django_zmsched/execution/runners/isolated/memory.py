"""Measures the memory of an isolated job's process and its descendants, as Linux reports it."""

import mmap
from contextlib import suppress
from pathlib import Path

from .keeper import children_of


def megabytes_below(keeper: int, exact_above: float) -> float:
    """Add up the memory of all descendants of the process whose pid is `keeper`.

    A total over `exact_above` is measured again in a slower way that counts shared pages once.
    """
    pids = children_of(keeper)
    for pid in pids:
        pids += children_of(pid)
    used = sum(map(resident, pids))
    return sum(map(_proportional, pids)) if len(pids) > 1 and used > exact_above else used


def resident(pid: int) -> float:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    return 0


def _proportional(pid: int) -> float:
    with suppress(OSError, IndexError):
        sizes = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(sizes.partition("Pss:")[2].split()[0]) / 2**10
    return resident(pid)
