"""Checks the arguments and options of an enqueue, and makes a `Prepared` job of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import combinations
from typing import TYPE_CHECKING, Any, Generic, TypedDict
from uuid import UUID

from .. import conf, payloads
from ..common import ids, values
from ..common.values import Duration
from ..exceptions import InvalidOption, InvalidPayload
from . import bulk, jobspec, roundtrip, templates
from .jobspec import DeclaredJob, JobSpec
from .stored_options import NO_OPTIONS, StoredOptions

if TYPE_CHECKING:
    # A TypeVar has no default before Python 3.13, but type checkers have typing_extensions.
    from typing_extensions import TypeVar

    Result = TypeVar("Result", covariant=True, default=Any)
else:
    from typing import TypeVar

    Result = TypeVar("Result", covariant=True)


class Options(TypedDict, total=False):
    dedupe_key: str | None
    coalesce_key: str | None
    debounce_key: str | None
    max_delay: Duration | None
    fair_key: str | int | UUID | None
    due_at: datetime | None
    delay: Duration | None
    expires: datetime | Duration | None
    replace: bool
    queue: str | None
    priority: int | None
    attempts: int | None
    timeout: Duration | None
    correlation_id: str | None
    metadata: Mapping[str, Any] | None


@dataclass(slots=True)
class Prepared(Generic[Result]):
    """A job that is checked and encoded, but not yet stored.

    Middleware may read `id`, `name` and `queue`, and change `metadata` and `correlation_id`.
    """

    name: str
    payload_json: str = field(repr=False)
    queue: str = "default"
    priority: int = 0
    dedupe_key: str | None = None
    coalesce_key: str | None = None
    debounce_key: str | None = None
    dedupe_seconds: int = 0
    due_at: datetime | None = None
    delay: timedelta | None = None
    replace: bool = False
    correlation_id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    aliases: tuple[str, ...] = ()
    fair_key: str | None = None
    limit_key: str | None = None
    limit_keys_json: str | None = None
    #: For an item of a bulk job: its value of `group_by`, or "" without that option.
    group: str | None = None
    options: StoredOptions = NO_OPTIONS
    #: Whether the store is to encrypt the payload and the metadata.
    encrypted: bool = False
    #: The id that a library such as Celery finds the job by. It is stored in the dedupe key's
    #: column, but does not prevent duplicates.
    task_id: str | None = None
    hex_id: str | None = field(default=None, repr=False, compare=False)
    submitted: bool = field(default=False, repr=False, compare=False)

    @property
    def id(self) -> UUID:
        """The id that the job will have once stored. Storing this object again uses a new id."""
        self.hex_id = self.hex_id or ids.new()
        return UUID(self.hex_id)

    @property
    def key(self) -> str | None:
        """The job's dedupe, coalesce or debounce key. It has at most one."""
        return self.dedupe_key or self.coalesce_key or self.debounce_key


def for_one_job(prepared: Prepared) -> Prepared:
    """Return `prepared` with an unused id: itself on the first call, and a copy on later ones."""
    # The flag is read and set in one statement, so that no thread switch falls in between.
    again, prepared.submitted = prepared.submitted, True
    if again:
        return replace(prepared, hex_id=ids.new())
    prepared.hex_id = prepared.hex_id or ids.new()
    return prepared


def correlation_id(value: object, what: str) -> str:
    return values.name(value, what)


def _metadata(value: object, what: str) -> dict[str, Any]:
    metadata = values.mapping(value, what)
    payloads.encode(metadata, what)
    return metadata


def _fair_key(value: object, what: str) -> str:
    return jobspec.fitted_fair_key(templates.given_key(value, what))


_READERS: dict[str, values.Reader] = {
    option: values.optional(reader)
    for option, reader in {
        "dedupe_key": values.key,
        "coalesce_key": values.key,
        "debounce_key": values.key,
        "max_delay": values.span,
        "fair_key": _fair_key,
        "due_at": values.instant,
        "delay": values.span,
        "expires": values.expiry,
        "replace": values.flag,
        "queue": values.queue,
        "priority": values.integer,
        "attempts": values.count,
        "timeout": values.seconds,
        "correlation_id": correlation_id,
        "metadata": _metadata,
    }.items()
}


_EXCLUSIVE = [
    *combinations(("dedupe_key", "coalesce_key", "debounce_key"), 2),
    ("due_at", "delay"),
    ("debounce_key", "due_at"),
]


def read_options(given: Mapping[str, Any], earlier: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Check enqueue options and merge them over `earlier`. A value of None unsets an option."""
    options = {**earlier, **values.read_all(given, _READERS)}
    options = {option: value for option, value in options.items() if value is not None}
    for one, other in _EXCLUSIVE:
        if one in options and other in options:
            raise InvalidOption(f"a job takes {one} or {other}, not both")
    if "due_at" in options:
        check_expiry(options.get("expires"), options["due_at"])
    return options


def check_expiry(expires: datetime | timedelta | None, due_at: datetime) -> None:
    if isinstance(expires, datetime) and expires <= due_at:
        raise InvalidOption(
            f"expires ({expires}) is not after due_at ({due_at}), so the job could never start"
        )


def dedupe_seconds(dedupe_for: timedelta) -> int:
    return math.ceil(dedupe_for.total_seconds())


def prepare(
    name: str, spec: JobSpec | None, arguments: dict[str, Any], options: Mapping[str, Any]
) -> Prepared:
    """Build a `Prepared` job. `spec` is its `@job` options, or None to use the defaults."""
    try:
        prepared = _for_spec(name, spec, arguments, options) if spec else _for_name(name, arguments)
    except InvalidPayload as error:
        raise InvalidPayload(f"{name}: {error}") from None
    prepared.encrypted = spec.encrypted if spec else jobspec.is_encrypted_by_default()
    if spec and (implied := spec.handler.adapter.options_for(arguments)):
        options = {**implied, **options}
    if spec and spec.bulk:
        _check_item_options(name, options)
    for option, value in options.items():
        if option in StoredOptions._fields:
            prepared.options = prepared.options._replace(**{option: value})
        else:
            setattr(prepared, option, dict(value) if option == "metadata" else value)
    if prepared.debounce_key or "max_delay" in options:
        _check_debounce(prepared)
        if not spec:
            prepared.limit_key = jobspec.debounce_limit(name, prepared.debounce_key)
    if prepared.dedupe_key is not None:
        default = jobspec.defaults()[0].get("dedupe_for", jobspec.DEDUPE_FOR)
        prepared.dedupe_seconds = dedupe_seconds(spec.dedupe_for if spec else default)
    elif prepared.replace:
        raise InvalidOption("replace=True needs the dedupe_key of the job to replace")
    return prepared


def _check_debounce(prepared: Prepared) -> None:
    delay, max_delay = prepared.delay, prepared.options.max_delay
    if prepared.debounce_key is None:
        raise InvalidOption("max_delay needs a debounce_key")
    if delay is None:
        raise InvalidOption("debounce_key needs a delay: how long to wait for a further call")
    if max_delay is not None and max_delay < delay:
        raise values.refuse(
            "max_delay", f"at least the delay, {delay.total_seconds():g} s", max_delay
        )


def _check_item_options(name: str, options: Mapping[str, Any]) -> None:
    if "fair_key" in options:
        raise InvalidOption(f"{name}: an item has no fair_key: {bulk.REFUSED['fair_by']}")
    if "debounce_key" in options:
        raise InvalidOption(
            f"{name}: an item has no debounce_key, since it shares its call; use the job's wait"
        )
    if "timeout" in options:
        raise InvalidOption(f"{name}: an item has no timeout of its own, since it shares its call")
    if (queue := conf.settings().queues.get(options.get("queue", ""))) and queue.transport:
        raise InvalidOption(f"{name}: queue {options['queue']!r} relays one job at a time")


def _for_spec(
    name: str, spec: JobSpec, arguments: dict[str, Any], options: Mapping[str, Any]
) -> Prepared:
    handler = spec.handler
    handler.check(arguments)
    payload_json, is_typed = handler.encode(name, arguments)
    prepared = Prepared(name, payload_json, spec.queue, spec.priority, aliases=spec.aliases)
    if is_typed or spec.expires:
        prepared.options = StoredOptions(typed=is_typed, expires=spec.expires)
    if spec.limits or spec.fair_by or "debounce_key" in options:
        stored = payloads.decode(payload_json)
        prepared.fair_key = options.get("fair_key") or spec.fair_key(stored)
        debounce = jobspec.debounce_limit(name, options.get("debounce_key"))
        filing = spec.filing(stored, prepared.fair_key, debounce)
        prepared.limit_key, prepared.limit_keys_json = filing
    if spec.bulk:
        # Use the item as the handler will get it, since it may have been given as plain JSON.
        stored = payloads.decode(payload_json) if spec.bulk.group_by else {}
        loaded = handler.loaded(stored, strict=False) if handler.shapes else stored
        prepared.group = spec.bulk.group_of(loaded.get(bulk.ITEM))
    return prepared


def _for_name(name: str, arguments: dict[str, Any]) -> Prepared:
    defaults = jobspec.defaults()[0]
    queue = conf.route(name) or defaults.get("queue", "default")
    payload_json = roundtrip.encode_plainly(arguments, "argument")
    return Prepared(name, payload_json, queue, defaults.get("priority", 0))


def prepare_on_failure(follower: DeclaredJob, job_id: UUID, correlation_id: str | None) -> Prepared:
    """Prepare the job `follower`, which is to run because the job `job_id` has failed."""
    spec, arguments = jobspec.spec_of(follower), {"job_id": job_id}
    options = {"correlation_id": correlation_id or str(job_id), "queue": spec.queue}
    try:
        return prepare(spec.name, spec, arguments, options)
    # The arguments do not fit the job or its `Limit` key. Enqueue it anyway, without a limit, so
    # that the problem is reported when it runs.
    except InvalidPayload:
        return replace(prepare(spec.name, None, arguments, options), encrypted=spec.encrypted)
