"""Inspects a job's or schedule's function, and checks and encodes the arguments for it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from types import NoneType
from typing import Any, ClassVar

from asgiref.sync import iscoroutinefunction

from .. import compat, payloads
from ..common import values
from ..exceptions import InvalidOption, InvalidPayload
from . import hints, roundtrip
from .adapters import UNADAPTED, Adapter

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_CONTEXTLIB = ContextDecorator.__call__.__code__.co_filename


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    is_async: bool
    takes_context: bool
    positional: tuple[str, ...]
    required: frozenset[str]
    #: The argument names that the handler accepts, or None if it takes **kwargs.
    accepted: frozenset[str] | None
    defaults: Mapping[str, Any]
    #: The signature of a decorator around the function, which may read, add or drop arguments.
    wrapper: inspect.Signature | None = None
    adapter: Adapter = UNADAPTED
    #: Whether the function is a bulk job's, which takes a list of items.
    takes_items: ClassVar[bool] = False

    @classmethod
    def of(cls, function: Callable[..., Any], *, unbound: bool = False) -> "Handler":
        """Describe a function. With `unbound` it is a method, whose `self` is left out."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption("a generator cannot be a handler: calling it would run nothing")
        try:
            parameters = list(compat.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise InvalidOption(f"{function!r} cannot be called") from None
        if unbound:
            if not parameters:
                raise InvalidOption("the method cannot be called: it takes no self")
            del parameters[0]
        takes_context = _starts_with_context(parameters)
        for parameter in parameters[takes_context:]:
            if parameter.name == "ctx":
                raise InvalidOption("ctx must be the first parameter, and positional")
            if parameter.kind is _Parameter.POSITIONAL_ONLY:
                raise InvalidOption(
                    f"{parameter.name} is positional-only, but arguments are passed by name"
                )
        inner = cls._taking(function, takes_context, parameters[takes_context:])
        wrapper = _outermost_decorator(function)
        return inner._behind(wrapper, unbound) if wrapper else inner

    @classmethod
    def _taking(
        cls, function: Callable[..., Any], takes_context: bool, parameters: list[_Parameter]
    ) -> "Handler":
        named = [each for each in parameters if each.kind not in _VARIADIC]
        takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)
        return cls(
            function=function,
            is_async=iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__),
            takes_context=takes_context,
            positional=tuple(each.name for each in named if each.kind != _Parameter.KEYWORD_ONLY),
            required=frozenset(each.name for each in named if each.default is each.empty),
            accepted=None if takes_any else frozenset(each.name for each in named),
            defaults={each.name: each.default for each in named if each.default is not each.empty},
        )

    def _behind(self, wrapper: inspect.Signature, unbound: bool) -> "Handler":
        """Return this handler as seen through a decorator that has the signature `wrapper`.

        The decorator decides which arguments are required. If it takes `*args`, the inner
        function's parameters supply the names of those arguments.
        """
        parameters = list(wrapper.parameters.values())

        def drop_first() -> None:
            if parameters and parameters[0].kind <= _Parameter.POSITIONAL_OR_KEYWORD:
                del parameters[0]

        if unbound:
            drop_first()
        if takes_context := self.takes_context or _starts_with_context(parameters):
            drop_first()
        outer = self._taking(self.function, takes_context, parameters)
        passes_on = any(each.kind in _VARIADIC for each in parameters)
        own = frozenset(each.name for each in parameters if each.kind not in _VARIADIC)
        further = tuple(name for name in self.positional if name not in own) if passes_on else ()
        return replace(
            outer,
            positional=outer.positional + further,
            accepted=(None if self.accepted is None else own | self.accepted) if passes_on else own,
            defaults={**self.defaults, **outer.defaults},
            wrapper=wrapper.replace(parameters=parameters),
        )

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.wrapper:
            try:
                self.wrapper.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidPayload(f"the handler's decorator refuses the call: {error}") from None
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

    def take_positional(self, arguments: dict[str, Any], count: int) -> list[Any]:
        """Pop the first `count` arguments, to pass them by position as the enqueuer did."""
        names = takewhile(arguments.__contains__, self.positional[:count])
        return [arguments.pop(name) for name in names]

    @cached_property
    def annotations(self) -> dict[str, Any]:
        """The parameters' annotations, read lazily since they may name classes defined later."""
        return hints.of_parameters(self.function)

    @cached_property
    def shapes(self) -> dict[str, Any]:
        """The parameters' annotations, or {} if no argument needs converting from plain JSON."""
        return self.annotations if any(map(hints.need, self.annotations.values())) else {}

    @cached_property
    def returns(self) -> Any:
        return hints.of_result(self.function)

    @property
    def returns_nothing(self) -> bool:
        return self.returns is NoneType

    @property
    def is_adapted(self) -> bool:
        """Whether the handler runs another library's task, which has its own rules for values."""
        return self.adapter is not UNADAPTED

    def encode(self, job: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Return the arguments as JSON, and the value for the job's `typed` option.

        That is True if some parameter's annotation calls for conversion when the arguments are
        loaded, and every argument fits its annotation.
        """
        if self.is_adapted:
            return payloads.encode(arguments, "argument"), False
        if not self.shapes:
            return roundtrip.encode_plainly(arguments, "argument", self.annotations), False
        return roundtrip.encode_arguments(job, self.shapes, arguments)

    def loaded(self, arguments: Mapping[str, Any], *, strict: bool = True) -> dict[str, Any]:
        return roundtrip.load_arguments(self.shapes, arguments, strict=strict)

    def decode(self, payload_json: str) -> dict[str, Any]:
        arguments: dict[str, Any] = (
            {} if payload_json == "{}" else self.adapter.decode(payload_json)
        )
        self.check(arguments)
        return arguments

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
        if self.adapter is not UNADAPTED:
            self.adapter.check(arguments)


def _starts_with_context(parameters: list[_Parameter]) -> bool:
    return (
        bool(parameters)
        and parameters[0].name == "ctx"
        and parameters[0].kind <= _Parameter.POSITIONAL_OR_KEYWORD
    )


def _outermost_decorator(function: Any) -> inspect.Signature | None:
    """Return the signature of the outermost decorator that may change a call, or None."""
    while hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        code = getattr(function, "__code__", None)
        # Skip wrappers known to pass arguments on unchanged: contextlib's, such as
        # `transaction.atomic`, and those written in C, such as `functools.cache`.
        if code is not None and code.co_filename != _CONTEXTLIB:
            return compat.signature(function, follow_wrapped=False)
        function = function.__wrapped__
    return None
