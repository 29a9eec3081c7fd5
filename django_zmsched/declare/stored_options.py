"""Reads and writes the options that few jobs have, which share the column `options_json`."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self
from uuid import UUID

from .. import payloads
from ..common import values


class StoredOptions(NamedTuple):
    """A job's rarely used options. They are stored by field name, so never rename a field."""

    #: These four override the options of `@job`. An infinite timeout is stored as null.
    attempts: int | None = None
    timeout: float | None = None
    isolated: bool | None = None
    kill_after: float | None = None
    #: When the job expires: a datetime, or a duration that counts from its current due date.
    expires: datetime | timedelta | None = None
    #: Whether the arguments fitted the handler's annotations when they were stored.
    typed: bool = False
    #: How many arguments were given by position, so that a handler's decorator gets them that way.
    positional: int = 0
    #: How often `replace=True` has changed the arguments. It is part of the idempotency key.
    revision: int = 0
    #: Whether the workflow has started over, and its earlier clean-ups may not have finished yet.
    after_cleanups: bool = False
    #: For a debounced job: how long after its first call it is due at the latest.
    max_delay: timedelta | None = None
    #: For a job that a schedule enqueued: the time it fired for, and its name if declared in code.
    scheduled_for: datetime | None = None
    schedule: str | None = None
    #: For a batch's callback: the batch's id, and its `joined`.
    batch: UUID | None = None
    batch_joined: int | None = None
    #: Options unknown to this class, stored by an adapter or a newer release, are kept unchanged.
    others: Mapping[str, Any] = {}

    @classmethod
    def decode(cls, text: str | None) -> Self:
        return cls.from_dict(values.mapping(payloads.decode(text), "options")) if text else cls()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        others = dict(stored)
        own = {name: others.pop(name) for name in cls._fields[:-1] if name in others}
        own |= {name: read(own[name], name) for name, read in _READERS.items() if name in own}
        return cls(**own, others=others)

    def encode(self) -> str | None:
        return None if self == NO_OPTIONS else payloads.encode(self.as_dict(), "options")

    def as_dict(self) -> dict[str, Any]:
        fields = zip(self._fields[:-1], self, NO_OPTIONS, strict=False)
        own = {name: value for name, value, default in fields if value != default}
        if self.timeout == math.inf:
            own["timeout"] = None
        return {**own, **self.others}

    def with_others(self, **changes: object) -> Self:
        """Return a copy with `changes` applied to `others`. A value of None removes the option."""
        others = {**self.others, **changes}
        return self._replace(others={k: v for k, v in others.items() if v is not None})


NO_OPTIONS = StoredOptions()
_READERS: dict[str, values.Reader] = {
    "attempts": values.count,
    "timeout": lambda value, what: math.inf if value is None else values.seconds(value, what),
    "kill_after": values.pause,
}
