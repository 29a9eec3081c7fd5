"""Encodes a value only if it would come back as it was sent.

The check decodes and loads the very text that is to be stored, as a worker will, and compares the
outcome with the original. It therefore needs no rules for particular types.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from .. import payloads
from ..common.logs import logger
from ..exceptions import InvalidPayload
from ..payloads import Misfit
from . import loading, notes, waivers
from .comparing import Allow, Waiver, anything, difference
from .dumping import Dumper, is_plain
from .hints import OTHERS
from .notes import Note

_ARGUMENT = "argument"


def encode_plainly(
    arguments: Mapping[str, Any], what: str, hints: Mapping[str, Any] | None = None
) -> str:
    """Encode arguments whose annotations are unknown, or need no conversion."""
    text, is_sure = payloads.encode_exactly(arguments, what)
    if is_sure:
        return text
    waiver = _waiver(hints or {}, arguments)
    if found := difference(arguments, payloads.decode(text), Allow.PLAINER, waiver):
        other = "" if hints is None else ", or annotate it with the type that the handler needs"
        payloads.refuse(what, found.path, f"{found.why}; give a plain value{other}")
    return text


def _waiver(hints: Mapping[str, Any], arguments: Mapping[str, Any]) -> Waiver:
    return waivers.of((value, hint_of(hints, name)) for name, value in arguments.items())


def encode_arguments(
    job: str, hints: Mapping[str, Any], arguments: Mapping[str, Any]
) -> tuple[str, bool]:
    """Return the arguments as JSON, and whether all of them fit their annotations.

    An argument that does not fit is refused, unless it comes from a schedule's stored payload.
    """
    if isinstance(arguments, payloads.Noted) and not arguments.note:
        # These arguments come from a schedule's stored payload, so they are JSON-ready already.
        text = payloads.encode(arguments, _ARGUMENT)
        misfits = _load_each(hints, payloads.decode(text))[1]
    else:
        waiver = _waiver(hints, arguments)
        try:
            text, misfits = _encode_checked(hints, arguments, Dumper(waiver, careful=False))
        except InvalidPayload:
            text, misfits = _encode_checked(hints, arguments, Dumper(waiver, careful=True))
    for name, misfit in misfits.items():
        if not isinstance(arguments, payloads.Noted):
            payloads.refuse(_ARGUMENT, (name, *misfit.path), misfit.why)
        _warn(f"{job}: {_ARGUMENT} {name!r} {misfit.why}")
    return text, not misfits


def load_arguments(
    hints: Mapping[str, Any], stored: Mapping[str, Any], *, strict: bool
) -> dict[str, Any]:
    """Convert stored arguments to their annotated types.

    If an argument cannot be converted, raise when `strict` is set, and otherwise leave it as it is.
    """
    loaded, misfits = _load_each(hints, stored)
    for name, misfit in misfits.items() if strict else ():
        payloads.refuse(_ARGUMENT, (name, *misfit.path), misfit.why)
    return loaded


def _encode_checked(
    hints: Mapping[str, Any], arguments: Mapping[str, Any], dumper: Dumper
) -> tuple[str, dict[str, Misfit]]:
    dumped, earlier = {}, {}
    if isinstance(arguments, payloads.Noted):
        # These arguments were read from a stored payload, along with notes about their types. Reuse
        # the note of each argument that is still plain data, instead of dumping it again.
        dumper.needs_notes = arguments.needed
        earlier = {
            name: (value, about)
            for name, value in arguments.items()
            if (about := notes.about(arguments.note, name)) and is_plain(value)
        }
    for name, value in arguments.items():
        with blaming(_ARGUMENT, name):
            dumped[name] = earlier.get(name) or dumper.dump(value, hint_of(hints, name))
    plain = {name: each[0] for name, each in dumped.items()}
    if note := notes.gathered((name, each[1]) for name, each in dumped.items()):
        plain = payloads.Noted(plain, note, needed=dumper.needs_notes)
    text = payloads.encode_exactly(plain, _ARGUMENT)[0]
    loaded, misfits = _load_each(hints, payloads.decode(text))
    for name, value in arguments.items():
        with blaming(_ARGUMENT, name):
            found = difference(value, loaded[name], Allow.CONVERTED, dumper.waiver)
            if found and name not in earlier:
                raise misfits.get(name) or Misfit(found.why, found.path)
    return text, misfits


def _load_each(
    hints: Mapping[str, Any], stored: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Misfit]]:
    note = stored.note if isinstance(stored, payloads.Noted) else notes.NONE
    loaded, misfits = dict(stored), {}
    for name, value in stored.items():
        try:
            loaded[name] = _load(value, hint_of(hints, name), notes.about(note, name))
        except Misfit as misfit:
            misfits[name] = misfit
    return loaded, misfits


def hint_of(hints: Mapping[str, Any], name: str) -> Any:
    return hints.get(name, hints.get(OTHERS, Any))


def _load(plain: Any, hint: Any, note: Note) -> Any:
    try:
        return loading.load(plain, hint, note)
    except RecursionError:
        raise Misfit("is nested too deep") from None
    # Someone may have edited the stored payload, and broken the note about the value's type.
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Misfit("has a note that cannot be read") from None


def encode_one(value: Any, hint: Any, what: str) -> tuple[str, bool]:
    """Return a result as JSON, and whether reading it needs its annotation.

    If so, the JSON is a list of the value and any extra type data. The handler has already run, so
    a result whose exact type cannot be restored is stored as an equal plain value, not refused.
    """
    try:
        text = payloads.encode_exactly(value, what)[0]
    except InvalidPayload:
        return _typed(value, hint, what, Allow.CONVERTED)[0], True
    if difference(value, back := payloads.decode(text), Allow.NOTHING):
        with suppress(InvalidPayload):
            typed, loaded = _typed(value, hint, what, Allow.PLAINER)
            if difference(back, loaded, Allow.NOTHING):
                return typed, True
    return text, False


def _typed(
    value: Any, hint: Any, what: str, allow: Allow, careful: bool = False
) -> tuple[str, Any]:
    """Return a result and its type data as JSON, and the value that loading this JSON gives."""
    try:
        with blaming(what):
            plain, note = Dumper(anything, careful=careful, converts=False).dump(value, hint)
            noted = [payloads.encode(note, what, payloads.MAX_BYTES_WITH_NOTES)] if note else []
            text = f"[{','.join([payloads.encode_exactly(plain, what)[0], *noted])}]"
            if found := difference(value, loaded := load_one(text, hint, what), allow, anything):
                raise Misfit(found.why, found.path)
    except InvalidPayload:
        if careful:
            raise
        return _typed(value, hint, what, allow, careful=True)
    return text, loaded


def load_one(text: str, hint: Any, what: str) -> Any:
    """Decode a result that `encode_one` stored with type data, and convert it to type `hint`."""
    plain, *note = payloads.decode(text)
    with blaming(what):
        return _load(plain, hint, note[0] if note else notes.NONE)


@contextmanager
def blaming(what: str, *path: str) -> Iterator[None]:
    """Turn a `Misfit` into an `InvalidPayload` that says where in `what` the bad value is."""
    try:
        yield
    except Misfit as misfit:
        payloads.refuse(what, (*path, *misfit.path), misfit.why)
    except RecursionError:
        payloads.refuse(what, path, "is nested too deep, or contains itself")


@cache
def _warn(misfit: str) -> None:
    logger.warning("%s, so the handler gets it as plain JSON", misfit)
