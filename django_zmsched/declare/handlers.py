"""A user's callable, and how arguments stored by name fit it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from asgiref.sync import iscoroutinefunction

from ..common import values
from ..exceptions import InvalidOption, InvalidPayload

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    is_async: bool
    takes_context: bool
    positional: tuple[str, ...]
    required: frozenset[str]
    #: None when the handler takes **kwargs.
    accepted: frozenset[str] | None
    defaults: Mapping[str, Any]
    #: Entered like a middleware's `around`, innermost.
    around: Callable[[Any], AbstractContextManager[object]] | None = field(
        default=None, kw_only=True
    )

    @classmethod
    def of(cls, function: Callable[..., Any], *, unbound: bool = False) -> "Handler":
        """With `unbound`, the function is a method and its first parameter is `self`."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption("a generator cannot be a handler: calling it would run nothing")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise InvalidOption(f"{function!r} cannot be called") from None
        if unbound:
            if not parameters:
                raise InvalidOption("the method cannot be called: it takes no self")
            del parameters[0]
        takes_context = (
            bool(parameters)
            and parameters[0].name == "ctx"
            and parameters[0].kind <= _Parameter.POSITIONAL_OR_KEYWORD
        )
        named = []
        for parameter in parameters[takes_context:]:
            if parameter.name == "ctx":
                raise InvalidOption("ctx must be the first parameter, and positional")
            if parameter.kind is _Parameter.POSITIONAL_ONLY:
                raise InvalidOption(
                    f"{parameter.name} is positional-only, but arguments are passed by name"
                )
            if parameter.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY):
                named.append(parameter)
        takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)
        return cls(
            function=function,
            is_async=iscoroutinefunction(function),
            takes_context=takes_context,
            positional=tuple(each.name for each in named if each.kind != _Parameter.KEYWORD_ONLY),
            required=frozenset(each.name for each in named if each.default is each.empty),
            accepted=None if takes_any else frozenset(each.name for each in named),
            defaults={each.name: each.default for each in named if each.default is not each.empty},
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not args:
            return kwargs
        if len(args) > len(self.positional):
            raise InvalidPayload(
                f"{len(args)} positional arguments given, but the handler names "
                f"{len(self.positional)}; arguments are stored by name"
            )
        named = dict(zip(self.positional, args, strict=False))
        if not kwargs:
            return named
        if twice := named.keys() & kwargs.keys():
            raise InvalidPayload(f"argument {min(twice)!r} is given twice")
        return named | kwargs

    def check(self, arguments: object) -> None:
        if not isinstance(arguments, dict):
            raise InvalidPayload("the payload must be a dict of arguments by name")
        given = arguments.keys()
        if self.accepted is not None and not given <= self.accepted:
            extra = str(next(name for name in given if name not in self.accepted))
            hint = values.suggestion(extra, self.accepted)
            raise InvalidPayload(f"the handler takes no argument {extra[:80]!r}{hint}")
        if not given >= self.required:
            missing = ", ".join(map(repr, sorted(self.required - given)))
            raise InvalidPayload(f"missing argument {missing}")
