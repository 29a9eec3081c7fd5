"""Reaches into pydantic models, without importing pydantic."""

import dataclasses
import json
from collections import abc, deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from functools import cache
from itertools import product
from typing import Any

from . import notes
from .hints import is_dataclass, is_model
from .notes import Note

#: `has_validators` skips these keys of a pydantic schema, since they do not affect validation.
_IDLE = ("metadata", "serialization", "default")
#: These annotations of pydantic's only add a check to the class that they stand for.
_CHECKED = {
    **dict.fromkeys(["AwareDatetime", "PastDatetime", "FutureDatetime"], datetime),
    **dict.fromkeys(["PastDate", "FutureDate"], date),
}


def plain_forms(model: Any) -> Iterator[Any]:
    """Yield the JSON forms in which a model might be stored, the likeliest to work first."""
    # A default may fail validation, as in `age: int = None`, so also try omitting unset fields.
    for whole, by_alias in product((True, False), repeat=2):
        try:
            text = (model if whole else _with_factories_set(model)).model_dump_json(
                by_alias=by_alias, exclude_unset=not whole, round_trip=True, warnings=False
            )
            form = _with_sets_sorted(json.loads(text), model)
        except Exception:
            continue
        yield form


def validated(kind: Any, plain: Any) -> Any:
    """Build a pydantic model of class `kind` from stored data.

    The data may hold values that JSON lacks, such as decimals and dates. They are converted to text
    only if the model does not accept them as they are.
    """
    try:
        text = json.dumps(plain)
    except TypeError:
        with suppress(Exception):
            return kind.model_validate(notes.copied(plain))
        model = kind.model_validate_json(json.dumps(plain, default=str))
        # The data is valid as JSON text, but we prefer to keep the original decimals and dates. So
        # try those again without strict mode, which refuses a list where a tuple is expected.
        with suppress(Exception):
            return kind.model_validate(notes.copied(plain), strict=False)
        return model
    return kind.model_validate_json(text)


@cache
def has_validators(kind: Any) -> bool:
    """Whether validating this model runs code, which may depend on the clock or the language."""
    waiting = [kind.__pydantic_core_schema__]
    while waiting:
        if isinstance(each := waiting.pop(), list | tuple):
            waiting += each
        elif isinstance(each, abc.Mapping):
            if each.get("function") or each.get("post_init") or each.get("custom_init"):
                return True
            is_schema = isinstance(each.get("type"), str)
            waiting += [part for key, part in each.items() if not (is_schema and key in _IDLE)]
    return False


def is_root(kind: Any) -> bool:
    return bool(getattr(kind, "__pydantic_root_model__", False))


def key_of(kind: Any, plain: Any, name: str) -> str | None:
    alias = getattr(kind.model_fields.get(name), "serialization_alias", None)
    keys = plain if isinstance(plain, dict) and not is_root(kind) else ()
    return next((each for each in (alias, name) if each in keys), None)


def entry_of(kind: Any, plain: Any, name: str) -> Any:
    """Return a field's entry in a model's JSON, or the whole JSON if it has no such entry."""
    return plain if (key := key_of(kind, plain, name)) is None else plain[key]


def values_of(model: Any) -> dict[str, Any]:
    own = vars(model)
    fields = {name: own[name] for name in type(model).model_fields if name in own}
    return {**(model.model_extra or {}), **fields}


def is_excluded(kind: Any, name: str) -> bool:
    return name in kind.model_fields and bool(kind.model_fields[name].exclude)


def annotation_of(kind: Any, name: str) -> Any:
    return kind.model_fields[name].annotation if name in kind.model_fields else Any


def plain_class(kind: Any) -> Any:
    """Return `datetime` for pydantic's `AwareDatetime` and the like, or else `kind` itself."""
    is_pydantics = isinstance(kind, type) and kind.__module__ == "pydantic.types"
    return _CHECKED.get(kind.__name__, kind) if is_pydantics else kind


def annotations_by_key(kind: Any) -> dict[str, Any]:
    """Return the annotations of a model's fields, by the keys from which it reads them."""
    return {
        each.validation_alias if isinstance(each.validation_alias, str) else name: each.annotation
        for name, each in kind.model_fields.items()
    }


def reads_other_keys(kind: Any) -> bool:
    """Whether a model has a use for keys that are neither the names nor aliases of its fields."""
    aliases = [each.validation_alias for each in kind.model_fields.values()]
    has_paths = not all(isinstance(each, str | None) for each in aliases)
    return has_paths or kind.model_config.get("extra") == "allow"


def put(model: Any, name: str, value: Any) -> None:
    """Set a model's field, or an extra attribute, without validation.

    Do nothing if the model has no such field and does not allow extra attributes.
    """
    if name in type(model).model_fields:
        vars(model)[name] = value
    elif model.model_extra is not None:
        model.model_extra[name] = value


def note_set_fields(sent: Any, back: Any) -> dict[str, Any]:
    """Record where two models, at any depth, differ in which fields count as explicitly set."""
    others = _parts(back)
    note = notes.gathered(
        (place, note_set_fields(each, others[place]))
        for place, each in _parts(sent).items()
        if type(each) is type(others.get(place)) and each is not None
    )
    if is_model(type(sent)):
        for name in sorted(sent.model_fields_set ^ back.model_fields_set):
            note.setdefault(f".{name}", {})[notes.SET] = name in sent.model_fields_set
    return note


def restore_set_fields(value: Any, note: Note) -> None:
    for place, each in _parts(value).items():
        if inner := notes.about(note, place):
            if notes.SET in inner and is_model(type(value)):
                fields = value.model_fields_set
                (fields.add if inner[notes.SET] else fields.discard)(place)
            restore_set_fields(each, inner)


def _parts(value: Any) -> dict[Any, Any]:
    """Return a container's or an object's contents, by index, key or name. A set gives none."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {k if type(k) is str else at: v for at, (k, v) in enumerate(value.items())}
    if is_model(type(value)):
        return values_of(value)
    if is_dataclass(type(value)):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def _with_factories_set(model: Any) -> Any:
    """Copy a model, marking `default_factory` fields as set so that their values get stored."""
    waiting = [copy := model.model_copy(deep=True)]
    while waiting:
        waiting += _parts(each := waiting.pop()).values()
        if is_model(type(each)):
            fields = type(each).model_fields
            each.model_fields_set.update(name for name in fields if fields[name].default_factory)
    return copy


def _with_sets_sorted(dumped: Any, value: Any) -> Any:
    """Sort the dumped lists that were sets, since a set's order differs between processes."""
    if is_model(type(value)):
        if is_root(type(value)):
            return _with_sets_sorted(dumped, value.root)
        fields = type(value).model_fields
        aliased = {f.serialization_alias: getattr(value, name) for name, f in fields.items()}
        value = vars(value) | aliased
    elif is_dataclass(type(value)):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, dict) and isinstance(dumped, dict):
        # Dumping may have turned the keys into strings, so pair the dumped keys with the values.
        value = dict(zip(dumped, value.values(), strict=False))
    if isinstance(dumped, dict) and isinstance(value, dict):
        return {key: _with_sets_sorted(each, value.get(key)) for key, each in dumped.items()}
    is_listed = isinstance(dumped, list) and isinstance(value, list | tuple | abc.Set)
    if is_listed and len(dumped) == len(value):
        items = list(map(_with_sets_sorted, dumped, value))
        return sorted(items, key=repr) if isinstance(value, abc.Set) else items
    return dumped
