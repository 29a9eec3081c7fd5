"""Reads a job's arguments from typed JSON, by the annotations of its handler's parameters."""

from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any, Literal, Union

from ...declare import hints
from ...declare.handlers import Handler
from ...declare.roundtrip import blaming, hint_of
from ...exceptions import InvalidOption
from . import annotated

_JSON = (Union, NoneType, bool, int, float, str, list, dict)


def read_payload(text: str, handler: Handler) -> dict[str, Any]:
    """Return the arguments in a JSON object, each as its parameter's annotation wants it."""
    given = annotated.decode(text.strip() or "{}", 'write the payload like {"user": 7}')
    handler.check(given)
    callee, wanted = _parameters(handler)
    # Another library's task has keys that are not parameters, such as `*` for positional values.
    if all(map(str.isidentifier, given)):
        callee.check(given)
    nullable = [name for name, default in callee.defaults.items() if default is None]

    def hint(name: str) -> Any:
        return Any if handler.is_adapted and not name.isidentifier() else hint_of(wanted, name)

    with blaming("argument"):
        arguments: dict[str, Any] = annotated.fields(given, hint, nullable)
    return arguments


def describe_parameters(handler: Handler) -> str:
    """List a job's parameters: `period: datetime, note: str (optional)`.

    Defaults are left out, since they may be secrets.
    """
    callee, wanted = _parameters(handler)
    listed = []
    for name in dict.fromkeys([*callee.positional, *sorted(callee.required), *callee.defaults]):
        text = f"{name}: {annotated.describe(wanted.get(name, Any))}"
        listed.append(f"{text} (optional)" if name in callee.defaults else text)
    if callee.accepted is None:
        listed.append("any others" if listed else "any")
    return ", ".join(listed)


def _parameters(handler: Handler) -> tuple[Handler, dict[str, Any]]:
    """Return the user's function that gets the arguments, and the annotations to read them by."""
    if function := handler.adapter.function:
        with suppress(InvalidOption):  # Another library allows parameters that we do not.
            if not (task := Handler.of(function)).takes_context:
                arrives = partial(_is_made_of, (*_JSON, *handler.adapter.carries))
                return task, {k: hint for k, hint in task.annotations.items() if arrives(hint)}
    return handler, handler.annotations


def _is_made_of(kinds: tuple[Any, ...], hint: Any, levels: int = 8) -> bool:
    kind, args = hints.parts(hint)
    if kind is Literal or hints.is_open(kind):
        return True
    return levels > 0 and kind in kinds and all(_is_made_of(kinds, a, levels - 1) for a in args)
