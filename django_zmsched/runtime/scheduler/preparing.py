"""Prepares the job that a schedule enqueues, even if this replica lacks its code or its key."""

from contextlib import suppress
from typing import Any

from ... import conf, encryption, payloads
from ...declare.jobspec import JobSpec
from ...declare.prepared import Prepared, prepare
from ...declare.registry import Registry
from ...exceptions import InvalidPayload
from ...models import Schedule


def job_of(row: Schedule, registry: Registry, correlation_id: str) -> Prepared:
    spec = registry.jobs.get(row.job_name)
    given = {
        "correlation_id": correlation_id,
        "expires": row.expires or None,
        "queue": row.own_queue,
        "priority": row.own_priority,
    }
    options = {option: value for option, value in given.items() if value is not None}
    try:
        prepared = _with_arguments(row, spec, _arguments(row, registry), options)
    except encryption.MissingKey:
        # The job gets the payload as it is, and waits for a replica that has the key.
        prepared = _unchecked(row, spec, {}, options)
        prepared.payload_json = row.payload_json
    is_secret = spec.encrypted if spec else prepared.encrypted
    # With no key at all the payload goes as it is stored, so nothing encrypted becomes plain.
    has_keys = bool(encryption.fingerprints())
    prepared.encrypted = has_keys and (is_secret or encryption.is_encrypted(row.payload_json))
    return prepared


def _arguments(row: Schedule, registry: Registry) -> payloads.Noted:
    try:
        text = encryption.decrypt(row.payload_json)
    except encryption.MissingKey:
        # The code has this payload too, but using it takes some key to encrypt it with.
        declared = registry.schedules.get(row.name) if encryption.fingerprints() else None
        if not declared or declared.fingerprint != row.fingerprint:
            raise
        text = declared.definition.payload_json
    if not isinstance(arguments := payloads.decode(text), dict):
        raise ValueError("the payload must be a dict of arguments by name")
    # A `Noted` dict is taken as already converted for storage, so it is not converted again.
    return arguments if isinstance(arguments, payloads.Noted) else payloads.Noted(arguments, {})


def _with_arguments(
    row: Schedule, spec: JobSpec | None, arguments: dict[str, Any], options: dict[str, Any]
) -> Prepared:
    # If the payload does not fit the job as our code declares it, a replica with newer code may
    # still accept it. Otherwise the job dies as `invalid-payload`.
    if spec:
        with suppress(InvalidPayload):
            return prepare(spec.name, spec, arguments, options)
    return _unchecked(row, spec, arguments, options)


def _unchecked(
    row: Schedule, spec: JobSpec | None, arguments: dict[str, Any], options: dict[str, Any]
) -> Prepared:
    its = spec or row
    place = {"queue": conf.route(row.job_name) or its.queue, "priority": its.priority}
    return prepare(row.job_name, None, arguments, place | options)
