"""Reads a job's limits, and works out the line in which the job waits for them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ..common import values
from ..exceptions import InvalidOption
from . import templates
from .templates import Template

_RATE = re.compile(r"\s*(\d{1,9})\s*/\s*(\d{0,9})\s*([a-z]+)\s*", re.ASCII | re.IGNORECASE)
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
MAX_RATE = 100_000
MOST_LIMITS = 4
#: How the names of our own limits begin, and among them those of tracks. Users' names are stripped.
INTERNAL, TRACKS = " ", " +"


@dataclass(frozen=True)
class DeclaredLimit:
    """The options of a `Limit`, which are not checked until they are needed."""

    name: str
    _: KW_ONLY
    key: str | None = None
    running: int | None = None
    rate: str | None = None
    ordered: bool = False


class Rate(NamedTuple):
    starts: int
    seconds: int

    def __str__(self) -> str:
        return f"{self.starts}/{self.seconds}s"


@dataclass(frozen=True)
class LimitSpec:
    name: str
    key: Template | None = None
    running: int | None = None
    rate: Rate | None = None
    ordered: bool = False

    @property
    def at_a_time(self) -> int | None:
        return 1 if self.ordered else self.running

    @property
    def policy(self) -> str:
        """Describe the limit's size, as in "running=2 rate=100/60s". It is stored in this form."""
        running = "ordered" if self.ordered else f"running={self.running}" if self.running else ""
        return " ".join(filter(None, [running, self.rate and f"rate={self.rate}"]))

    @classmethod
    def from_policy(cls, name: str, policy: str) -> Self:
        parts = dict(part.partition("=")[::2] for part in policy.split())
        running, rate = int(parts.get("running", 0)) or None, parts.get("rate")
        return cls(name, None, running, read_rate(rate) if rate else None, "ordered" in parts)

    def resized(self, running: object, rate: object) -> Self:
        """Return the limit with another `running` and `rate`. None leaves either as it is."""
        try:
            limit = replace(
                self,
                running=self.running if running is None else values.count(running, "running"),
                rate=self.rate if rate is None else read_rate(rate),
            )
            if limit.ordered and limit.running not in (None, 1):
                raise InvalidOption("ordered=True runs one job at a time, so running must be 1")
        except InvalidOption as error:
            raise InvalidOption(f"limit {self.name!r}: {error}") from None
        return limit

    def key_for(self, arguments: Mapping[str, Any]) -> str:
        if self.key is None:
            return self.name
        return self.key_of(self.key.fill(arguments, f"the key of limit {self.name!r}"))

    def key_of(self, own: str) -> str:
        """Return the limit key, such as "tenant:7", for a value of the option `key`."""
        return templates.fitted(f"{self.name}:{own}", 160)


#: The limit that keeps the jobs of one debounce key apart, and in order.
DEBOUNCE = LimitSpec(f"{INTERNAL}debounce", ordered=True)


def read(value: object, what: str) -> LimitSpec:
    if not isinstance(value, DeclaredLimit):
        raise values.refuse(what, "a Limit, or a list of them", value)
    name = values.name(value.name, "a limit's name", 100)
    if ":" in name:
        raise values.refuse("a limit's name", "without a colon", value.name)
    try:
        key = None if value.key is None else templates.read(value.key, "key")
        ordered = values.flag(value.ordered, "ordered")
        if value.rate is None and value.running is None and not ordered:
            raise InvalidOption("give it running, rate or ordered=True")
    except InvalidOption as error:
        raise InvalidOption(f"limit {name!r}: {error}") from None
    return LimitSpec(name, key, ordered=ordered).resized(value.running, value.rate)


def read_all(value: object, what: str) -> tuple[LimitSpec, ...]:
    """Read the option `limit`. An ordered limit comes first, and the others by their names."""
    given = value if isinstance(value, list | tuple) else () if value is None else [value]
    if len(given) > MOST_LIMITS:
        raise InvalidOption(f"a job has at most {MOST_LIMITS} limits, not {len(given)}")
    limits = sorted((read(each, what) for each in given), key=lambda e: (not e.ordered, e.name))
    names = [limit.name for limit in limits]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidOption(f"{what} lists two limits that are named {twice[0]!r}")
    if sum(limit.ordered for limit in limits) > 1:
        raise InvalidOption(
            f"only one of a job's limits can be ordered, but {names[0]!r} and {names[1]!r} are; "
            "two orders could keep each other waiting for ever"
        )
    return tuple(limits)


def read_rate(text: object) -> Rate:
    match = _RATE.fullmatch(text) if isinstance(text, str) else None
    starts = int(match[1]) if match else 0
    seconds = int(match[2] or 1) * _UNITS.get(match[3].lower(), 0) if match else 0
    if not 0 < starts <= MAX_RATE or not 0 < seconds <= 366 * 86400:
        wanted = f"like '100/m' or '5/10s' (units s, m, h, d; 1 to {MAX_RATE:,} starts)"
        raise values.refuse("rate", wanted, text)
    return Rate(starts, seconds)


def name_of(limit_key: str) -> str:
    return limit_key.partition(":")[0]


class Filing(NamedTuple):
    """Where a job waits for its limits. The fields are columns of its row.

    A job waits in a line, whose jobs are let through in order. With one limit, that line is the
    limit key, and so it is with an ordered limit among several. Otherwise it is a "track": the jobs
    that have the same limit keys and the same fair key. So no job stands behind one that waits for
    something else.
    """

    limit_key: str | None = None
    limit_keys_json: str | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The limit keys under which the job needs room."""
        if self.limit_keys_json:
            return _keys_in(self.limit_keys_json)
        return (self.limit_key,) if self.limit_key and not is_track(self.limit_key) else ()

    @property
    def debounce(self) -> str | None:
        """The job's key under `DEBOUNCE`, if it has one."""
        return next((key for key in self.keys if name_of(key) == DEBOUNCE.name), None)


def filing(
    limits: Sequence[LimitSpec], keys: Sequence[str], fair_key: str | None, debounce: str | None
) -> Filing:
    """File a job that has these limits and limit keys. `debounce` is its key under `DEBOUNCE`."""
    is_ordered = bool(limits and limits[0].ordered)
    if debounce:
        keys, is_ordered = [*keys, debounce] if is_ordered else [debounce, *keys], True
    if len(keys) < 2 and (is_ordered or not (keys and fair_key)):
        return Filing(*keys)
    if len(keys) == 1 and keys[0] == f"{limits[0].name}:{fair_key}":
        return Filing(*keys)  # The limit key has one fair key's jobs anyway.
    listed = json.dumps(keys)
    if is_ordered:
        return Filing(keys[0], listed)
    return Filing(
        f"{track_name(tuple(limits))}:{templates.digest(listed + (fair_key or ''))}", listed
    )


@lru_cache(1024)
def track_name(limits: tuple[LimitSpec, ...]) -> str:
    """Name the tracks of the jobs with these limits. The name changes with their `key` options."""
    formats = [(limit.name, limit.key and limit.key.text) for limit in limits]
    return TRACKS + templates.digest(ascii(formats))[:12]


def is_internal(limit_key: str) -> bool:
    """Whether this is a track or a debounce key's line, and so no limit that users know of."""
    return limit_key.startswith(INTERNAL)


def is_track(line: str) -> bool:
    return line.startswith(TRACKS)


@lru_cache(4096)
def _keys_in(text: str) -> tuple[str, ...]:
    """A damaged text has no keys. Its job is filed anew when it is claimed, and so does not run."""
    try:
        return tuple(map(str.__str__, json.loads(text)))
    except (ValueError, TypeError):
        return ()
