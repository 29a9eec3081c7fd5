"""Reads a job's arguments and an event's value from typed JSON, by the handler's annotations."""

import ast
import inspect
import textwrap
from functools import partial
from typing import Any, Union

from ... import payloads
from ...declare import hints, registry
from ...declare.handlers import Handler
from ...declare.roundtrip import blaming, hint_of
from ...exceptions import InvalidPayload
from . import annotated

_RECEIVERS = ("receive", "areceive", "receive_any", "areceive_any")


def read_payload(text: str, handler: Handler) -> dict[str, Any]:
    """Return the arguments in a JSON object, each as its parameter's annotation wants it."""
    given = _decoded(text.strip() or "{}", 'write the payload like {"user": 7}')
    handler.check(given)
    wanted = _annotations(handler)
    nullable = [name for name, default in handler.defaults.items() if default is None]
    with blaming("argument"):
        arguments: dict[str, Any] = annotated.fields(given, partial(hint_of, wanted), nullable)
    return arguments


def describe_parameters(handler: Handler) -> str:
    """List a job's parameters: `period: datetime, note: str (optional)`.

    Defaults are left out, since they may be secrets.
    """
    wanted = _annotations(handler)
    names = dict.fromkeys([*handler.positional, *sorted(handler.required), *handler.defaults])
    listed = [
        f"{name}: {annotated.describe(wanted.get(name, Any))}"
        + " (optional)" * (name in handler.defaults)
        for name in names
    ]
    return ", ".join([*listed, *["…"] * (handler.accepted is None)])


def _annotations(handler: Handler) -> dict[str, Any]:
    # Celery and django.tasks pass plain JSON to a task, whatever its annotations say.
    return {} if handler.is_adapted else handler.annotations


def read_event(text: str, job_name: str, event: str) -> Any:
    """Return an event's value. A bare word is refused, since `no` would be a truthy string."""
    value = _decoded(text.strip() or "null", 'write the value like true, "yes" or {"card": 7}')
    with blaming("the value"):
        return annotated.read(value, _annotation_of(job_name, event))


def describe_event(job_name: str, event: str) -> str:
    """Spell the annotation that a job gives an event's value, or return "" if it gives none."""
    hint = _annotation_of(job_name, event)
    return "" if hint is Any else annotated.describe(hint)


def _annotation_of(job_name: str, event: str) -> Any:
    """Return `Answer` for a handler that says `answer: Answer = ctx.receive("answer")`, or Any.

    Python keeps no annotations of local variables, so this reads the handler's source.
    """
    if not (spec := registry.project().jobs.get(job_name)):
        return Any
    function = spec.handler.function
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return Any
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and (method := _receiver(node.value, event, function)):
            hint = hints.written_in(function, ast.unparse(node.annotation))
            # `receive_any` returns a pair, whose second item is the value.
            found.append(hints.items_of(*hints.parts(hint), 2)[1] if "any" in method else hint)
    return Union[tuple(found)] if found else Any  # noqa: UP007


def _receiver(node: ast.expr | None, event: str, function: Any) -> str:
    """If `node` is a call that receives this event, return the method's name. Otherwise ""."""
    match node.value if isinstance(node, ast.Await) else node:
        case ast.Call(func=ast.Attribute(attr=method), args=args) if method in _RECEIVERS:
            constants = hints.names_seen_by(function)
            for name in args if "any" in method else args[:1]:
                if event.strip() == constants.get(ast.unparse(name), getattr(name, "value", None)):
                    return method
    return ""


def _decoded(text: str, hint: str) -> Any:
    if len(text) > payloads.MAX_BYTES_WITH_NOTES:
        raise InvalidPayload("the JSON is over 1 MiB; store it elsewhere and pass its id")
    try:
        return annotated.decode(text)
    except InvalidPayload as error:
        raise InvalidPayload(f"{error}; {hint}") from None
