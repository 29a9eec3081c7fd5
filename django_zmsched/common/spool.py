import io
import pickle
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    """Keeps items in a temporary file. Once all are added, they can be read any number of times."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._count = 0

    def add(self, item: T) -> None:
        if self._file is None:
            try:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            except OSError:  # A container may have no directory that it can write to.
                self._file = io.BytesIO()
        pickle.dump(item, self._file)
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._count):
                yield pickle.load(self._file)

    def close(self) -> None:
        if self._file:
            self._file.close()


class SortedSpool(Generic[T]):
    """Sorts any number of items in constant memory. Equal keys keep their order of arrival."""

    def __init__(self) -> None:
        self._file: sqlite3.Connection | None = None

    def add(self, keyed: Iterable[tuple[str, T]]) -> None:
        if not (rows := [(key, pickle.dumps(item)) for key, item in keyed]):
            return
        if self._file is None:
            # A temporary table is private, stays in memory while small, and is deleted on close.
            self._file = sqlite3.connect(":memory:")
            try:
                tempfile.gettempdir()
            except OSError:  # With no directory to write to, it has to stay in memory.
                self._file.execute("PRAGMA temp_store = MEMORY")
            self._file.execute("CREATE TEMP TABLE items (key, item)")
        self._file.executemany("INSERT INTO items VALUES (?, ?)", rows)

    def __iter__(self) -> Iterator[T]:
        if self._file:
            for (item,) in self._file.execute("SELECT item FROM items ORDER BY key, rowid"):
                yield pickle.loads(item)

    def close(self) -> None:
        if self._file:
            self._file.close()
