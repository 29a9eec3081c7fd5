"""What isolated jobs need of the operating system."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ....declare.jobspec import JobSpec


def has_process_groups() -> bool:
    return hasattr(os, "killpg")


def lists_descendants() -> bool:
    return Path(f"/proc/self/task/{os.getpid()}/children").exists()


def lacks(jobs: Mapping[str, JobSpec]) -> Iterator[str]:
    isolated = {spec.name: spec for spec in jobs.values() if spec.may_be_isolated}
    if isolated and not has_process_groups():
        yield (
            f"{_some(isolated)}: this system has no process groups, so isolated jobs run in "
            "threads, and cannot be killed."
        )
    elif isolated and not lists_descendants():
        yield (
            f"{_some(isolated)}: this system does not list a process's descendants, as Linux "
            "does. So max_memory is not enforced, and a subprocess that leaves the job's process "
            "group is not killed with it."
        )


def _some(names: Mapping[str, object]) -> str:
    return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
