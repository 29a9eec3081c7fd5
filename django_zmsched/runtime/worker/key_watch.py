"""Tells a replica's health which encryption keys it lacks."""

import time
from collections.abc import Iterable, Iterator, Mapping

from ... import conf, encryption
from ...common.health import Problem, Severity
from ...common.logs import logger
from ...declare.jobspec import JobSpec


def runnable(jobs: Mapping[str, JobSpec]) -> tuple[Mapping[str, JobSpec], list[Problem]]:
    """Return the jobs that this process may claim, and a problem if that leaves some out.

    With no key at all, it could not store what an encrypted job returns.
    """
    left = sorted({spec.name for spec in jobs.values() if spec.encrypted})
    if encryption.fingerprints() or not left:
        return jobs, []
    text = f"it has no ENCRYPTION_KEYS, and so leaves encrypted jobs such as {left[0]} waiting"
    plain = {name: spec for name, spec in jobs.items() if not spec.encrypted}
    return plain, [Problem(Severity.OUTSIDE, text)]


class KeyWatch:
    """Remembers the keys that this replica has lately lacked. Any thread may use it."""

    def __init__(self, lease: float) -> None:
        self._memory = max(lease, 3 * conf.settings().poll_interval)
        self._lacked_at: dict[str, float] = {}

    def note_lack(self, fingerprints: Iterable[str]) -> None:
        for each in fingerprints:
            if each not in self._recent():
                logger.error("Jobs wait for the key %s, which ENCRYPTION_KEYS lacks", each)
            self._lacked_at[each] = time.monotonic()

    def _recent(self) -> list[str]:
        since = time.monotonic() - self._memory
        return [key for key, at in self._lacked_at.copy().items() if at > since]

    def problems(self) -> Iterator[Problem]:
        # A restart would not bring the key, so this must not fail the liveness probe.
        for each in self._recent():
            yield Problem(Severity.OUTSIDE, f"it lacks the encryption key {each}, so jobs wait")
