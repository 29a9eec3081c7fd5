"""One call of a bulk job's handler, with the items that share it."""

from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import Any

from .. import payloads
from ..declare import bulk, middleware
from ..exceptions import GiveUp, InvalidPayload
from ..store import db
from ..store.jobs import claims, results
from ..store.transitions import DONE, Transition
from .context import Context
from .jobs import JobExecution


class BulkExecution(JobExecution):
    """The call as a whole. It goes by the claim of its first item, for logs and middleware.

    Each item is a `JobExecution` that is never called. It only holds its own result or error.
    """

    def __init__(self, items: Sequence[JobExecution]) -> None:
        first = items[0]
        if any(each.claim.is_encrypted for each in items):
            for item in items:  # The call's error is stored with each item, and may quote any.
                item.encrypt_writes()
        super().__init__(first.claim, first.spec, first.lease, first.report_interruption)
        self._go_by(first)
        self.items = self.in_call = items
        self.job_count = len(items)
        self.timeout, self.records_start = first.spec.timeout, any(e.records_start for e in items)
        for item in items:
            item.signal = self.signal
        #: The loaded items, and the list of them that the handler has, and may change.
        self._values: list[Any] = []
        self._given: list[Any] = []
        #: The items that are left out because they are of another group, each with that group.
        self.strangers: dict[JobExecution, str | None] = {}

    def _go_by(self, item: JobExecution) -> None:
        """Make this item the one that stands for the call, in logs and for middleware."""
        self.claim, self.attempts_allowed = item.claim, item.attempts_allowed
        self.payload_json, self.metadata_json = item.payload_json, item.metadata_json

    def _write_start(self) -> bool:
        return claims.record_starts([each.claim for each in self.items if each.records_start])

    def call(self, ctx: Context) -> Any:
        if self.atomic:
            db.connection().on_commit(self._note_commit)
        if not (loaded := self._load()):
            self.in_call = []
            return _nothing() if self.handler.is_async else None
        self.in_call = [*loaded]
        self._go_by(self.in_call[0])
        self._values, self._given = [*loaded.values()], [*loaded.values()]
        return self.handler.function(*[ctx] * self.handler.takes_context, self._given)

    def _load(self) -> dict[JobExecution, Any]:
        """Load the items that belong in this call. One that cannot be loaded fails alone.

        The groups are checked again, since an item may have been enqueued by other code than ours.
        """
        assert self.spec.bulk is not None
        loaded, ours, contexts = {}, None, _Contexts()
        around = contexts[self.metadata_json]
        for item in self.items:
            try:
                if (context := contexts[item.metadata_json]) != around:
                    # It is not even loaded here, since loading may run the project's code.
                    self.strangers[item] = bulk.digest("", context)
                    continue
                value = item.arguments()[bulk.ITEM]
                group = self.spec.bulk.group_of(value)
            except Exception as error:
                item.error, item.payload_unfit = error, True
                continue
            if group == (ours := group if ours is None else ours):
                loaded[item] = value
            else:
                self.strangers[item] = bulk.digest(group, context)
        return loaded

    def accept_return(self) -> None:
        """Give each item its entry of the list that the handler has returned."""
        super().accept_return()
        entries, self.result = self.result, None
        if entries is None:
            return
        if not isinstance(entries, list | tuple) or len(entries) != len(self.in_call):
            what = f"{len(entries)} entries" if isinstance(entries, list | tuple) else "no list"
            raise GiveUp(
                f"{self.name} returned {what} for {len(self.in_call)} items; "
                "return None, or a list with a result or an exception for each item"
            )
        if len(self._given) == len(entries) and not all(map(is_, self._given, self._values)):
            raise GiveUp(
                f"{self.name} changed its list, so it is unclear which entry is whose; "
                "sort a copy, and return the entries in the order in which the items came"
            )
        for item, entry in zip(self.in_call, entries, strict=True):
            if isinstance(entry, BaseException):
                item.error = entry
            elif isinstance(entry, type) and issubclass(entry, BaseException):
                item.error = TypeError(f"return an instance of {entry.__name__}, and not the class")
            else:
                item.result = entry

    def guard_commit(self) -> None:
        self.signal.raise_if_aborted()
        succeeded = (each for each in self.in_call if each.error is None)
        done = [Transition(each.claim, self.spec, DONE, each.result_json()) for each in succeeded]
        failed = [each.claim for each in self.in_call if each.error is not None]
        self.raise_if_timed_out()
        self._committing = self.marker_sent = True
        mark = partial(results.mark_all_done, done, failed, self.lease)
        self._send_marker(mark, f"an item of {self.name}")


async def _nothing() -> None:
    pass


class _Contexts(dict[str | None, str]):
    """Maps a job's metadata to `bulk.context_of` it, and decodes each text only once."""

    def __missing__(self, text: str | None) -> str:
        try:
            metadata = dict(payloads.decode(text or "{}"))
        except (InvalidPayload, TypeError, ValueError):
            return str(text)  # Damaged metadata is equal to no other, so its item runs alone.
        return self.setdefault(text, bulk.context_of(metadata, middleware.tracing_keys()))
