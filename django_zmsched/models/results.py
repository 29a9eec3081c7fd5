"""Reads a job's result, and names what stands in its place for want of one."""

from typing import Any

from .. import payloads
from ..declare import registry, results
from ..declare.jobspec import spec_of

#: Both are a stored format.
PENDING = results.missing("the job is marked done, and its handler has yet to return")
NEVER_RETURNED = results.missing("its run ended after mark_done(), before the handler returned")


def may_be_typed(text: str | None) -> bool:
    return text is not None and text.startswith(f'{{"{payloads.TAG}"')


def read(name: str, text: str | None) -> Any:
    """Return the result of a job of this name, typed by its handler if this process has that."""
    if not may_be_typed(text):
        return results.load(None, text)
    stray = registry.strays.get(name)
    spec = registry.project().jobs.get(name) or (spec_of(stray) if stray else None)
    return results.load(spec.handler if spec else None, text)
