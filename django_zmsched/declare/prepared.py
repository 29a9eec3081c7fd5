"""A job that is checked and encoded, but not yet stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, TypedDict
from uuid import UUID

from .. import payloads
from ..common import values
from ..common.values import Duration
from ..exceptions import InvalidOption, InvalidPayload
from . import jobspec
from .jobspec import DeclaredJob, JobSpec


class Options(TypedDict, total=False):
    dedupe_key: str | None
    coalesce_key: str | None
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
class Prepared:
    """Middleware may read `name` and `queue`, and change `metadata` and `correlation_id`."""

    name: str
    payload_json: str = field(repr=False)
    queue: str = "default"
    priority: int = 0
    dedupe_key: str | None = None
    coalesce_key: str | None = None
    dedupe_seconds: int = 0
    due_at: datetime | None = None
    delay: timedelta | None = None
    replace: bool = False
    correlation_id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    aliases: tuple[str, ...] = ()
    limit_key: str | None = None
    #: What few jobs have, kept in one column: attempts, timeout, expires, batch and so on.
    options: dict[str, Any] = field(default_factory=dict)


def correlation_id(value: object, what: str) -> str:
    return values.name(value, what)


def _metadata(value: object, what: str) -> dict[str, Any]:
    metadata = values.mapping(value, what)
    payloads.encode(metadata, what)
    return metadata


_READERS: dict[str, values.Reader] = {
    option: values.optional(reader)
    for option, reader in {
        "dedupe_key": values.key,
        "coalesce_key": values.key,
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


def read_options(given: Mapping[str, Any], earlier: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Check the options of an enqueue. None stands for an option that is not given."""
    options = {**earlier, **values.read_all(given, _READERS)}
    options = {option: value for option, value in options.items() if value is not None}
    for one, other in (("dedupe_key", "coalesce_key"), ("due_at", "delay")):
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
    """`options` have been through `read_options`. Without a `spec`, the defaults stand in."""
    try:
        if spec:
            spec.handler.check(arguments)
        prepared = Prepared(name, payloads.encode(arguments, "argument"))
        if spec and spec.limit:
            # From the arguments as a worker will see them: an enum, say, comes back as its value.
            prepared.limit_key = spec.limit_key(payloads.decode(prepared.payload_json))
    except InvalidPayload as error:
        raise InvalidPayload(f"{name}: {error}") from None
    if spec:
        prepared.queue, prepared.priority = spec.queue, spec.priority
        prepared.aliases, dedupe_for = spec.aliases, spec.dedupe_for
    else:
        defaults = jobspec.defaults()[0]
        prepared.queue = defaults.get("queue", prepared.queue)
        prepared.priority = defaults.get("priority", prepared.priority)
        dedupe_for = defaults.get("dedupe_for", jobspec.DEDUPE_FOR)
    for option, value in options.items():
        if option in ("attempts", "timeout", "expires"):
            prepared.options[option] = value
        else:
            setattr(prepared, option, dict(value) if option == "metadata" else value)
    if prepared.dedupe_key is not None:
        prepared.dedupe_seconds = dedupe_seconds(dedupe_for)
    elif prepared.replace:
        raise InvalidOption("replace=True needs the dedupe_key of the job to replace")
    return prepared


def prepare_on_failure(follower: DeclaredJob, job_id: UUID, correlation_id: str | None) -> Prepared:
    """The `on_failure` job of the one with this id."""
    spec, arguments = jobspec.spec_of(follower), {"job_id": job_id}
    options = {"correlation_id": correlation_id or str(job_id), "queue": spec.queue}
    try:
        return prepare(spec.name, spec, arguments, options)
    except InvalidPayload:  # The key of its limit does not fit. Its own attempt will say so.
        return prepare(spec.name, None, arguments, options)
