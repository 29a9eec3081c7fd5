import hashlib
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from string import Formatter
from typing import Any

from . import values
from .exceptions import InvalidOption, InvalidPayload

_RATE = re.compile(r"\s*(\d{1,9})\s*/\s*(\d{0,9})\s*([a-z]+)\s*", re.ASCII | re.IGNORECASE)
_UNITS = {
    word: seconds
    for seconds, words in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hour hours",
        86400: "d day days",
    }.items()
    for word in words.split()
}
MAX_RATE = 100_000


@dataclass(frozen=True)
class Limit:
    """A bound across the cluster, for each key, shared by the jobs that name it."""

    name: str
    _: KW_ONLY
    key: str | None = None
    running: int | None = None
    rate: str | None = None
    ordered: bool = False

    @cached_property
    def _name(self) -> str:
        name = values.name(self.name, "a limit's name", 100)
        if ":" in name:
            raise values.refuse("a limit's name", "without a colon", self.name)
        return name

    @cached_property
    def _window(self) -> tuple[int, int] | None:
        """The rate as (starts, seconds)."""
        if self.rate is None:
            return None
        match = _RATE.fullmatch(self.rate) if isinstance(self.rate, str) else None
        starts = int(match[1]) if match else 0
        seconds = int(match[2] or 1) * _UNITS.get(match[3].lower(), 0) if match else 0
        if not 0 < starts <= MAX_RATE or not 0 < seconds <= 366 * 86400:
            wanted = f"like '100/m' or '5/10s' (units s, m, h, d; 1 to {MAX_RATE:,} starts)"
            raise values.refuse("rate", wanted, self.rate)
        return starts, seconds

    def _arguments(self) -> set[str]:
        """The arguments that `key` names."""
        if self.key is None:
            return set()
        template = values.key(self.key, "a limit's key")
        try:
            fields = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
        except ValueError as error:
            raise InvalidOption(f"key {template!r} is not a format string: {error}") from None
        if not fields:
            raise InvalidOption(f"key {template!r} names no argument; write it as '{{tenant_id}}'")
        return {re.split(r"[.\[]", field)[0] for field in fields}

    def _key_for(self, arguments: Mapping[str, Any]) -> str:
        if self.key is None:
            return self._name
        try:
            key = f"{self._name}:{self.key.format_map(arguments)}"
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise InvalidPayload(
                f"the arguments do not fit the key {self.key!r} of limit {self._name!r} "
                f"({type(error).__name__})"
            ) from None
        # The column is short, and MySQL would ignore trailing blanks in it.
        if len(key) > 160 or key.endswith(" "):
            return f"{key[:160]}#{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        return key


def read(value: object, what: str) -> Limit:
    if not isinstance(value, Limit):
        raise values.refuse(what, "a Limit", value)
    name = value._name
    try:
        value._arguments()
        if value.running is not None:
            values.count(value.running, "running")
        ordered = values.flag(value.ordered, "ordered")
        if ordered and value.running not in (None, 1):
            raise InvalidOption("ordered=True runs one job at a time, so running must be 1")
        if not (value._window or value.running or ordered):
            raise InvalidOption("give it running, rate or ordered=True")
    except InvalidOption as error:
        raise InvalidOption(f"limit {name!r}: {error}") from None
    return value


def name_of(limit_key: str) -> str:
    return limit_key.partition(":")[0]
