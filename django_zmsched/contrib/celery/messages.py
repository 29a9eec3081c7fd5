"""Converts between a Celery message and a job's payload."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib import import_module
from typing import Any

from celery import Celery
from kombu.exceptions import EncodeError

from ... import encryption, payloads
from ...declare.stored_options import StoredOptions
from ...exceptions import InvalidPayload
from ...models import Job
from . import internals, packing

celery_json: Any = import_module("kombu.utils.json")  # The module has no type annotations.

#: A payload is a dict of the task's keyword arguments. These extra keys hold its positional ones,
#: the rest of its message, and `apply_async` options. They are stored, so never change them.
ARGS, SENT, OPTIONS = "*", "$celery", "$options"
#: This key marks a payload whose arguments do not fit JSON, and are read from `beat_schedule`.
ENTRY = "$entry"
RESERVED = frozenset({ARGS, SENT, OPTIONS, ENTRY})
#: This job option allows a non-JSON message to be decoded. It is kept outside the payload, so that
#: someone who can only write payloads (admin, `enqueue()`) cannot make a worker unpickle data.
PACKED = "packed"


@dataclass
class TaskMessage:
    args: list[Any]
    kwargs: dict[str, Any]
    headers: dict[str, Any]
    #: What canvas adds: callbacks, errbacks, the rest of a chain, a chord's body.
    canvas: dict[str, Any]
    #: The queue and the priority are as Celery gave them, before conversion to ours.
    queue: str
    priority: int | None
    #: The AMQP properties, such as `app_id`, that the sender gave.
    properties: dict[str, Any] = field(default_factory=dict)
    #: With a serializer other than JSON, the arguments and the canvas are stored only here.
    body: packing.Packed | None = None

    @classmethod
    def of(cls, payload: Mapping[str, Any]) -> "TaskMessage":
        """Build a message from a job's payload.

        If the message's serializer is not JSON, it has no arguments until `unpack` is called.
        """
        return cls(*arguments(payload), **payload[SENT])

    def unpack(self, app: Celery, job_options: StoredOptions) -> None:
        if self.body and PACKED not in job_options.others:
            raise InvalidPayload("its encoded message was not sent through Celery")
        if self.body:
            self.args, self.kwargs, self.canvas = packing.unpack(self.body, app.conf.accept_content)

    @property
    def id(self) -> str:
        return str(self.headers["id"])

    def instant(self, header: str) -> datetime | None:
        return internals.instant(text) if (text := self.headers.get(header)) else None

    def payload_json(self) -> str:
        """Encode with Celery's JSON, so that the task gets the same types as through a broker."""
        sent = {each: getattr(self, each) for each in ("headers", "canvas", "queue", "priority")}
        if self.properties:
            sent["properties"] = self.properties
        if self.body:
            text = dumps({SENT: {**sent, "canvas": {}, "body": self.body}})
        else:
            text = dumps({ARGS: self.args, **self.kwargs, SENT: sent})
        if len(text) > payloads.MAX_BYTES:
            raise InvalidPayload(
                f"{self.headers['task']}: the message is over 1 MiB; "
                "store its data elsewhere and pass an id"
            )
        return text

    def request(self, hostname: str, *, redelivered: bool = False) -> dict[str, Any]:
        """Build the task's `self.request`. Celery reads `delivery_info` to route a retry."""
        delivery = {"exchange": "", "routing_key": self.queue, "priority": self.priority}
        return {
            **self.headers,
            **self.canvas,
            "args": self.args,
            "kwargs": self.kwargs,
            "correlation_id": self.id,
            "hostname": hostname,
            "delivery_info": {**delivery, "redelivered": redelivered},
            "properties": {"correlation_id": self.id, "priority": self.priority, **self.properties},
        }


def of_job(job: Job) -> TaskMessage:
    payload = decode(encryption.decrypt(job.payload_json))
    return TaskMessage.of(payload) if SENT in payload else stand_in(job, payload)


def stand_in(job: Job, payload: Mapping[str, Any]) -> TaskMessage:
    """Build a minimal message for a job that has none, so that Celery can be told about it."""
    errbacks = payload.get(OPTIONS, {}).get("link_error")
    canvas = {"errbacks": [errbacks] if isinstance(errbacks, dict) else errbacks}
    return TaskMessage(*arguments(payload), {"task": job.name, "id": str(job.id)}, canvas, "", None)


def arguments(payload: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    kwargs = {name: value for name, value in payload.items() if name not in RESERVED}
    return list(payload.get(ARGS, ())), kwargs


def unsent(args: Any, kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the payload for a job whose task has not yet been sent through Celery.

    When that job starts, it calls `apply_async` with these arguments and options, as beat would.
    """
    extra = {ARGS: list(args), OPTIONS: {k: v for k, v in options.items() if v is not None}}
    return dict(plain({**kwargs, **{key: value for key, value in extra.items() if value}}))


def decode(payload_json: str) -> Any:
    try:
        with suppress(TypeError):
            if SENT in (payload := loads(payload_json)):
                return payload
        # No Celery message is in it, so a person or `enqueue()` wrote it. Decode it as our JSON.
        return revived(payloads.decode(payload_json))
    except Exception as error:
        raise InvalidPayload(f"the JSON cannot be read ({type(error).__name__})") from None


def dumps(value: object) -> str:
    try:
        return str(celery_json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise EncodeError(error) from error


def loads(text: str) -> Any:
    return celery_json.loads(text)


def plain(value: object) -> Any:
    """Convert a value to plain JSON data, with Celery's tags for the types that JSON lacks."""
    return json.loads(dumps(value))


def revived(value: object) -> Any:
    return loads(dumps(value))
