"""Lets the steps that end while one commit is under way share the next, on PostgreSQL."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db import Error

from ..records import Call, Checkpoint, Claim
from ..vendors import postgres_workflows


@dataclass
class _Group:
    steps: list[dict[str, Any]] = field(default_factory=list)
    #: The claim ids of those that have committed.
    added: set[int] = field(default_factory=set)
    ended: threading.Event = field(default_factory=threading.Event)


class SharedCommits:
    """The first to join a group writes it, on its own connection, as soon as it has the turn."""

    def __init__(self) -> None:
        self._open: _Group | None = None
        self._joining, self._writing = threading.Lock(), threading.Lock()

    def add(
        self, connection: Any, claim: Claim, call: Call, point: Checkpoint, seconds: float
    ) -> bool:
        """If not, whatever the cause, the caller writes its step alone, and so finds that out."""
        step = {"id": claim.id, "token": claim.token, "claim_id": claim.claim_id}
        step |= {"written": claim.checkpoints or 0, "seconds": seconds}
        with self._joining:
            leads = self._open is None
            group = self._open = self._open or _Group()
            group.steps.append(step | call._asdict() | point._asdict())
        if leads:
            self._write(connection, group)
        group.ended.wait()
        return claim.claim_id in group.added

    def _write(self, connection: Any, group: _Group) -> None:
        try:
            with self._writing:
                self._close(group)
                with suppress(Error):
                    group.added = postgres_workflows.add_steps(connection, group.steps)
        finally:
            self._close(group)
            group.ended.set()

    def _close(self, group: _Group) -> None:
        with self._joining:
            if self._open is group:
                self._open = None
