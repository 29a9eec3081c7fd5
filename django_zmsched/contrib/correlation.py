"""Gives one correlation id to a request, the jobs that follow from it, and their log lines."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from uuid import uuid4

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest

from ..common import current, values

__all__ = ["CorrelationIdFilter", "RequestIdMiddleware", "correlate"]

#: The request ids that we accept. A client chooses the header and it is logged, so be strict.
_SAFE = re.compile(r"[\w.:=@/+-]{1,200}", re.ASCII)


@contextmanager
def correlate(correlation_id: str) -> Iterator[None]:
    """Give this id to the jobs enqueued, and the lines logged, within the block."""
    previous = current.correlation.set(values.name(correlation_id, "correlation_id"))
    try:
        yield
    finally:
        current.correlation.reset(previous)


class CorrelationIdFilter(logging.Filter):
    """Gives every record a `correlation_id`, which is "-" where there is none."""

    def filter(self, record: logging.LogRecord) -> bool:
        # Django logs an error response after the middleware has returned, so ask the request too.
        record.correlation_id = (
            getattr(record, "correlation_id", None)
            or current.correlation_id()
            or getattr(getattr(record, "request", None), "correlation_id", "-")
        )
        return True


class RequestIdMiddleware:
    """A Django middleware that uses X-Request-ID, or else a new id, as the correlation id."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._respond_async(request)
        with _correlated(request):
            return self._get_response(request)

    async def _respond_async(self, request: HttpRequest) -> Any:
        with _correlated(request):
            return await self._get_response(request)


def _correlated(request: HttpRequest) -> AbstractContextManager[None]:
    given = request.headers.get("X-Request-ID", "")
    vars(request)["correlation_id"] = chosen = given if _SAFE.fullmatch(given) else uuid4().hex
    return correlate(chosen)
