"""Encodes a value only if it would come back as it was sent.

The check does all that a worker will do, with the very text that is to be stored: it decodes
and loads it, and compares the outcome with the original. So it holds for any type.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from .. import payloads
from ..common.logs import logger
from ..exceptions import InvalidPayload
from . import loading, notes
from .comparing import Allow, difference
from .dumping import Dumper
from .hints import OTHERS
from .notes import Misfit, Note

_ARGUMENT = "argument"


def encode_plainly(value: Any, what: str) -> str:
    """Return the text of a value that has no annotation to bring it back."""
    text, is_sure = payloads.encode_exactly(value, what)
    if not is_sure and (found := difference(value, payloads.decode(text), Allow.PLAINER)):
        payloads.refuse(what, found.path, f"{found.why}; annotate it, or give a plain value")
    return text


def encode_arguments(
    job: str, hints: Mapping[str, Any], arguments: Mapping[str, Any]
) -> tuple[str, bool]:
    """Return the text of the arguments, and whether all of them fit their annotations.

    A plain value that does not fit gets a warning, and will be passed on as it is.
    """
    if not hints:
        return encode_plainly(arguments, _ARGUMENT), False
    if isinstance(arguments, payloads.Noted):
        # These were dumped before, for a schedule, and have been decoded for one of its jobs.
        text = payloads.encode(arguments, _ARGUMENT)
        misfits = _load_each(hints, payloads.decode(text))[1]
    else:
        try:
            text, misfits = _encode_checked(hints, arguments, Dumper(careful=False))
        except InvalidPayload:
            text, misfits = _encode_checked(hints, arguments, Dumper(careful=True))
    for name, misfit in misfits.items():
        _warn(f"{job}: {_ARGUMENT} {name!r} {misfit.why}")
    return text, not misfits


def load_arguments(
    hints: Mapping[str, Any], stored: Mapping[str, Any], *, strict: bool
) -> dict[str, Any]:
    """Unless `strict`, an argument that does not fit is left as it is stored."""
    loaded, misfits = _load_each(hints, stored)
    for name, misfit in misfits.items() if strict else ():
        payloads.refuse(_ARGUMENT, (name, *misfit.path), misfit.why)
    return loaded


def _encode_checked(
    hints: Mapping[str, Any], arguments: Mapping[str, Any], dumper: Dumper
) -> tuple[str, dict[str, Misfit]]:
    dumped = {}
    for name, value in arguments.items():
        with _blaming(_ARGUMENT, name):
            dumped[name] = dumper.dump(value, _hint(hints, name))
    plain = {name: each[0] for name, each in dumped.items()}
    if note := notes.gathered((name, each[1]) for name, each in dumped.items()):
        plain = payloads.Noted(plain, note, needed=dumper.needs_notes)
    text = payloads.encode_exactly(plain, _ARGUMENT)[0]
    loaded, misfits = _load_each(hints, payloads.decode(text))
    for name, value in arguments.items():
        with _blaming(_ARGUMENT, name):
            if found := difference(value, loaded[name], Allow.CONVERTED):
                raise misfits.get(name) or Misfit(found.why, found.path)
    return text, misfits


def _load_each(
    hints: Mapping[str, Any], stored: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Misfit]]:
    note = stored.note if isinstance(stored, payloads.Noted) else notes.NONE
    loaded, misfits = dict(stored), {}
    for name, value in stored.items():
        try:
            loaded[name] = _load(value, _hint(hints, name), notes.about(note, name))
        except Misfit as misfit:
            misfits[name] = misfit
    return loaded, misfits


def _hint(hints: Mapping[str, Any], name: str) -> Any:
    return hints.get(name, hints.get(OTHERS, Any))


def _load(plain: Any, hint: Any, note: Note) -> Any:
    try:
        return loading.load(plain, hint, note)
    except RecursionError:
        raise Misfit("is nested too deep") from None
    except (AttributeError, LookupError, TypeError, ValueError):  # The admin can edit a payload.
        raise Misfit("has a note that cannot be read") from None


def encode_one(value: Any, hint: Any, what: str) -> tuple[str, bool]:
    """Return the text of a value, and whether it needs its annotation.

    If it does, the text is a list of its plain form and, if there is one, its note.
    """
    try:
        return _encode_one(value, hint, what, Dumper(careful=False))
    except InvalidPayload:
        return _encode_one(value, hint, what, Dumper(careful=True))


def _encode_one(value: Any, hint: Any, what: str, dumper: Dumper) -> tuple[str, bool]:
    with _blaming(what):
        plain, note = dumper.dump(value, hint)
        text = payloads.encode_exactly(plain, what)[0]
        if not difference(value, back := payloads.decode(text), Allow.NOTHING):
            return text, False
        typed = f"[{text},{payloads.encode_exactly(note, what)[0]}]" if note else f"[{text}]"
        try:
            loaded = load_one(typed, hint, what)
        except InvalidPayload:
            if difference(value, back, Allow.PLAINER):
                raise
            return text, False
        if found := difference(value, loaded, Allow.CONVERTED):
            raise Misfit(found.why, found.path)
        return (typed, True) if difference(back, loaded, Allow.NOTHING) else (text, False)


def load_one(text: str, hint: Any, what: str) -> Any:
    """Read a text for which `encode_one` said that it needs its annotation."""
    plain, *note = payloads.decode(text)
    with _blaming(what):
        return _load(plain, hint, note[0] if note else notes.NONE)


@contextmanager
def _blaming(what: str, *path: str) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        payloads.refuse(what, (*path, *misfit.path), misfit.why)
    except RecursionError:
        payloads.refuse(what, path, "is nested too deep, or contains itself")


@cache
def _warn(misfit: str) -> None:
    logger.warning("%s, so the handler gets it as plain JSON", misfit)
