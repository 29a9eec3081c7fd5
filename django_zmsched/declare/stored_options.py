"""The options that few jobs have, which share the column `options_json`."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self
from uuid import UUID

from .. import payloads
from ..common import values


class StoredOptions(NamedTuple):
    """The names of these fields are a stored format. One that has its default is not stored."""

    #: These four take the place of the declared options. An infinite timeout is stored as null.
    attempts: int | None = None
    timeout: float | None = None
    isolated: bool | None = None
    kill_after: float | None = None
    #: An instant, or a span from the job's date. A move counts `expires_at` anew from it.
    expires: datetime | timedelta | None = None
    #: Whether the arguments fitted the handler's annotations when they were stored.
    typed: bool = False
    #: How many arguments were given by position, for a decorator that may care.
    positional: int = 0
    #: How often `replace=True` has changed the arguments. It is part of the idempotency key.
    revision: int = 0
    #: The instant of the schedule that enqueued the job, and its name if it is in the code.
    scheduled_for: datetime | None = None
    schedule: str | None = None
    #: For a callback: its batch, and that batch's `joined`.
    batch: UUID | None = None
    batch_joined: int | None = None
    #: What an adapter or a newer release has stored. It is kept as it is, beside the fields above.
    others: Mapping[str, Any] = {}

    @classmethod
    def decode(cls, text: str | None) -> Self:
        """Read the column. Raises `ValueError` if it is damaged."""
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
        """Return a copy with these of an adapter's options set, or removed where they are None."""
        others = {**self.others, **changes}
        return self._replace(others={k: v for k, v in others.items() if v is not None})


NO_OPTIONS = StoredOptions()
_READERS: dict[str, values.Reader] = {
    "attempts": values.count,
    "timeout": lambda value, what: math.inf if value is None else values.seconds(value, what),
    "kill_after": values.pause,
}
