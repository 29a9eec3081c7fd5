"""Reads an event's value from typed JSON, by the annotation of the variable that receives it."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, Union

from ...declare import hints, registry
from ...declare.roundtrip import blaming
from . import annotated

_RECEIVERS = ("receive", "areceive", "receive_any", "areceive_any")


def read_event(text: str, job_name: str, event: str) -> Any:
    """Return an event's value. A bare word is refused, since `no` would be a truthy string."""
    advice = 'write the value like true, "yes" or {"card": 7}'
    value = annotated.decode(text.strip() or "null", advice)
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
    for annotation, value in _annotated_values(tree):
        if method := _receiver(value, event, function):
            hint = hints.written_in(function, ast.unparse(annotation))
            # `receive_any` returns a pair, whose second item is the value.
            found.append(hints.items_of(*hints.parts(hint), 2)[1] if "any" in method else hint)
    return Union[tuple(found)] if found else Any  # noqa: UP007


def _annotated_values(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each expression that is assigned to an annotated variable, after that annotation."""
    annotated_ones = [node for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)]
    declared = {ast.unparse(node.target): node.annotation for node in annotated_ones}
    for node in ast.walk(tree):
        match node:
            case ast.AnnAssign(annotation=annotation, value=ast.expr() as value):
                yield annotation, value
            case ast.Assign(targets=[target], value=value) | ast.NamedExpr(target, value):
                if (name := ast.unparse(target)) in declared:
                    yield declared[name], value


def _receiver(node: ast.expr, event: str, function: Any) -> str:
    """If `node` is a call that receives this event, return the method's name. Otherwise ""."""
    match node.value if isinstance(node, ast.Await) else node:
        case ast.Call(ast.Attribute(attr=method), args, keywords) if method in _RECEIVERS:
            constants = hints.names_seen_by(function)
            named = [each.value for each in keywords if each.arg == "name"]
            for name in args if "any" in method else args[:1] or named:
                if event.strip() == constants.get(ast.unparse(name), getattr(name, "value", None)):
                    return method
    return ""
