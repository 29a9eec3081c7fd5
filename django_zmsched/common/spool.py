import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class SortedSpool(Generic[T]):
    """Sorts any number of items in constant memory. Equal keys keep their order of arrival."""

    def __init__(self) -> None:
        self._file: sqlite3.Connection | None = None

    def add(self, keyed: Iterable[tuple[str, T]]) -> None:
        if not (rows := [(key, pickle.dumps(item)) for key, item in keyed]):
            return
        if self._file is None:
            # An unnamed database is private, stays in memory while small, and is deleted on close.
            self._file = sqlite3.connect("")
            self._file.execute("CREATE TABLE items (key, item)")
        self._file.executemany("INSERT INTO items VALUES (?, ?)", rows)

    def __iter__(self) -> Iterator[T]:
        if self._file:
            for (item,) in self._file.execute("SELECT item FROM items ORDER BY key, rowid"):
                yield pickle.loads(item)

    def close(self) -> None:
        if self._file:
            self._file.close()
