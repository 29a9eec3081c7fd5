"""Holds the children of a `ctx.gather` between reading them and storing them, in bounded memory.

They are all read first, because the caller's generator may be slow, may be refused half way, and
can be read only once, while the transaction that stores them may have to be repeated.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ... import payloads
from ...common.spool import Spool
from ...declare.prepared import Prepared
from ...exceptions import GiveUp
from ...store import db

#: The most bytes of arguments and metadata that the children of one call have together.
MOST_BYTES = 256 * 2**20
_TOO_LARGE = (
    "the children of {0!r} have more than {1:g} MiB of arguments, which is the limit for one "
    "gather(); keep large data in a table or a file and pass its key, or use several calls"
)


class Gathered:
    """Keeps the first few megabytes of children in memory, and the rest in a temporary file."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first: list[Prepared] = []
        self._rest = Spool[tuple[Prepared, str]]()
        self.count = self._bytes = 0

    def add(self, job: Prepared) -> None:
        """Keep one more child, or raise `GiveUp` if it takes the call past `MOST_BYTES`."""
        metadata = payloads.encode(job.metadata, "metadata", math.inf) if job.metadata else ""
        self._bytes += len(job.payload_json.encode()) + len(metadata.encode())
        self.count += 1
        if self._bytes > MOST_BYTES:
            raise GiveUp(_TOO_LARGE.format(self._name, MOST_BYTES / 2**20))
        if self._bytes <= db.BATCH_BYTES:
            self._first.append(job)
        else:  # The metadata goes as JSON, since it may have values that cannot be pickled.
            self._rest.add((replace(job, metadata={}), metadata))

    def __iter__(self) -> Iterator[Prepared]:
        yield from self._first
        for job, metadata in self._rest:
            job.metadata = payloads.decode(metadata or "{}")
            yield job

    def close(self) -> None:
        self._rest.close()
