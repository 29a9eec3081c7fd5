import hashlib
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from string import Formatter
from typing import Any, NamedTuple

from ..common import values
from ..exceptions import InvalidOption, InvalidPayload

_RATE = re.compile(r"\s*(\d{1,9})\s*/\s*(\d{0,9})\s*([a-z]+)\s*", re.ASCII | re.IGNORECASE)
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
MAX_RATE = 100_000


@dataclass(frozen=True)
class Limit:
    """Bounds how many jobs run or start, cluster-wide and per key. Several jobs may share it."""

    name: str
    _: KW_ONLY
    key: str | None = None
    running: int | None = None
    rate: str | None = None
    ordered: bool = False


class Rate(NamedTuple):
    starts: int
    seconds: int


@dataclass(frozen=True)
class LimitSpec:
    name: str
    key: str | None
    #: The job's arguments that the format string `key` refers to.
    arguments: frozenset[str]
    running: int | None
    rate: Rate | None
    ordered: bool

    def key_for(self, arguments: Mapping[str, Any]) -> str:
        if self.key is None:
            return self.name
        try:
            key = f"{self.name}:{self.key.format_map(arguments)}"
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            raise InvalidPayload(
                f"the arguments do not fit the key {self.key!r} of limit {self.name!r} "
                f"({type(error).__name__})"
            ) from None
        # Hash a key that is too long for its column, or ends in a space, which MySQL would ignore.
        if len(key) > 160 or key.endswith(" "):
            return f"{key[:160]}#{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        return key


def read(value: object, what: str) -> LimitSpec:
    if not isinstance(value, Limit):
        raise values.refuse(what, "a Limit", value)
    name = values.name(value.name, "a limit's name", 100)
    if ":" in name:
        raise values.refuse("a limit's name", "without a colon", value.name)
    try:
        arguments = frozenset() if value.key is None else arguments_in(value.key)
        running = None if value.running is None else values.count(value.running, "running")
        ordered = values.flag(value.ordered, "ordered")
        if ordered and running not in (None, 1):
            raise InvalidOption("ordered=True runs one job at a time, so running must be 1")
        rate = None if value.rate is None else _rate(value.rate)
        if not (rate or running or ordered):
            raise InvalidOption("give it running, rate or ordered=True")
    except InvalidOption as error:
        raise InvalidOption(f"limit {name!r}: {error}") from None
    return LimitSpec(name, value.key, arguments, running, rate, ordered)


def _rate(text: object) -> Rate:
    match = _RATE.fullmatch(text) if isinstance(text, str) else None
    starts = int(match[1]) if match else 0
    seconds = int(match[2] or 1) * _UNITS.get(match[3].lower(), 0) if match else 0
    if not 0 < starts <= MAX_RATE or not 0 < seconds <= 366 * 86400:
        wanted = f"like '100/m' or '5/10s' (units s, m, h, d; 1 to {MAX_RATE:,} starts)"
        raise values.refuse("rate", wanted, text)
    return Rate(starts, seconds)


def arguments_in(key: object) -> frozenset[str]:
    template = values.key(key, "a limit's key")
    try:
        fields = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise InvalidOption(f"key {template!r} is not a format string: {error}") from None
    if not fields:
        raise InvalidOption(f"key {template!r} names no argument; write it as '{{tenant_id}}'")
    return frozenset(re.split(r"[.\[]", field)[0] for field in fields)


def name_of(limit_key: str) -> str:
    return limit_key.partition(":")[0]
