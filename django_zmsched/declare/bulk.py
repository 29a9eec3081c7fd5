"""Reads the options of `@bulk_job`, and tells which items may share a call."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any, Union

from ..common import values
from ..exceptions import InvalidOption, InvalidPayload
from . import hints, templates
from .handlers import Handler

#: The name under which an item is stored in its job's payload, and known in `group_by`.
ITEM = "item"
MOST_ITEMS = 10_000
#: The options of `@job` that a bulk job refuses, each with the reason.
REFUSED = {
    "limit": "a limit counts jobs, and each item is one; give the job a queue with a concurrency",
    "fair_by": "its items leave in calls, and cannot take turns; use group_by",
    "rerun": "a call that fails is repeated in smaller sets, to find the item at fault",
    "kill_after": "a bulk job does not run in a process of its own",
    "max_memory": "a bulk job does not run in a process of its own",
}


@dataclass(frozen=True)
class BulkSpec:
    size: int = 100
    wait: float = 0
    group_by: str | None = None

    def group_of(self, item: object) -> str:
        if self.group_by is None:
            return ""
        try:
            return self.group_by.format_map({ITEM: item})
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            raise InvalidPayload(
                f"the item does not fit group_by={self.group_by!r} ({type(error).__name__})"
            ) from None


def _size(value: object, what: str) -> int:
    if (size := values.count(value, what)) > MOST_ITEMS:
        raise values.refuse(what, f"at most {MOST_ITEMS:,}", value)
    return size


def _group_by(value: object, what: str) -> str:
    try:
        named = templates.read(value, what).arguments
    except InvalidOption:
        named = frozenset()
    if named != {ITEM}:
        raise values.refuse(what, "a format string over the item, such as '{item.tenant}'", value)
    return str(value)


READERS: dict[str, values.Reader] = {
    "size": _size,
    "wait": values.pause,
    "group_by": values.optional(_group_by),
}


class _ItemHandler(Handler):
    """A bulk job's function, described as if it took one item and returned that item's result."""

    takes_items = True

    @cached_property
    def annotations(self) -> dict[str, Any]:
        of_list = next(iter(hints.of_parameters(self.function).values()), Any)
        return {ITEM: _entries_of(of_list)}

    @cached_property
    def returns(self) -> Any:
        if (whole := hints.of_result(self.function)) is NoneType:
            return whole
        # An entry that is an exception fails its item, and so is never a result.
        entries = hints.members(_entries_of(whole))
        results = [each for each in entries if not hints.is_a(each, BaseException)]
        return Union[tuple(results)] if results else Any  # noqa: UP007


def _entries_of(hint: Any) -> Any:
    lists = [hints.parts(each) for each in hints.members(hint) if each is not NoneType]
    return lists[0][1][0] if len(lists) == 1 and lists[0][0] in hints.LISTS and lists[0][1] else Any


def for_one_item(handler: Handler) -> Handler:
    """Given the description of a function that takes a list, return that of one item's job."""
    if len(handler.positional) != 1 or not handler.required <= {*handler.positional}:
        raise InvalidOption("a bulk job's function takes one list of items, after an optional ctx")
    item = frozenset([ITEM])
    return _ItemHandler(
        handler.function, handler.is_async, handler.takes_context, (ITEM,), item, item, {}
    )


def context_of(metadata: Mapping[str, Any], tracing_keys: frozenset[str]) -> str:
    """Return a text that is equal for two jobs if middleware would give them the same context."""
    own = {key: value for key, value in metadata.items() if key not in tracing_keys}
    return json.dumps(own, sort_keys=True, default=repr) if own else ""


def digest(group: str, context: str) -> str | None:
    """Return the value of `Job.bulk_group` for an item."""
    return (
        hashlib.sha256(ascii((group, context)).encode()).hexdigest()[:16]
        if group or context
        else None
    )
