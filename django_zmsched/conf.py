"""Reads the ZMSCHED setting, lazily so that `override_settings` works."""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from .common import extras, values
from .exceptions import InvalidOption

T = TypeVar("T")


@dataclass(frozen=True)
class Queue:
    concurrency: int | None = None
    transport: str | None = None
    isolated: bool | None = None


@dataclass(frozen=True)
class Retention:
    finished: timedelta = timedelta(days=7)
    dead: timedelta = timedelta(days=90)
    runs: timedelta = timedelta(days=30)


@dataclass(frozen=True)
class Settings:
    lease: float = 60
    grace: float = 15
    concurrency: int = 8
    poll_interval: float = 1
    listen: bool | str = True
    resume_after: float | None = 60
    modules: tuple[str, ...] = ("tasks",)
    lease_store: str = "django_zmsched.DatabaseLeaseStore"
    middleware: tuple[str, ...] = ()
    job_defaults: Mapping[str, Any] = field(default_factory=dict)
    retention: Retention = Retention()
    queues: Mapping[str, Queue] = field(default_factory=dict)
    routes: Mapping[str, str] = field(default_factory=dict)
    eager: bool = False
    encryption_keys: tuple[bytes, ...] = field(default=(), repr=False)


def _listen(value: object, what: str) -> bool | str:
    if not isinstance(value, bool | str):
        raise values.refuse(what, "True, False or the alias of a database", value)
    return value if isinstance(value, bool) else values.name(value, what)


def _section(value: object, what: str, readers: Mapping[str, values.Reader]) -> dict[str, Any]:
    given = values.mapping(value, what)
    try:
        return values.read_all(given, readers, kind="key")
    except InvalidOption as error:
        raise InvalidOption(f"{what}: {error}") from None


def _retention(value: object, what: str) -> Retention:
    readers = dict.fromkeys(["finished", "dead", "runs"], values.span)
    return Retention(**_section(value, what, readers))


def _queues(value: object, what: str) -> dict[str, Queue]:
    readers: dict[str, values.Reader] = {
        "concurrency": values.count,
        "transport": values.name,
        "isolated": values.flag,
    }
    return {
        values.queue(name, f"a name in {what}"): Queue(
            **_section(options, f"{what}[{name!r}]", readers)
        )
        for name, options in values.mapping(value, what).items()
    }


def _routes(value: object, what: str) -> dict[str, str]:
    return {
        values.name(pattern, f"a pattern in {what}"): values.queue(queue, f"{what}[{pattern!r}]")
        for pattern, queue in values.mapping(value, what).items()
    }


def _encryption_keys(value: object, what: str) -> tuple[bytes, ...]:
    # No message here may quote the value, since it ends up in logs.
    given = [value] if isinstance(value, str | bytes) else value
    if not isinstance(given, list | tuple):
        raise InvalidOption(f"{what} must be a list of Fernet keys, not a {type(value).__name__}")
    return tuple(_fernet_key(each, f"{what}[{place}]") for place, each in enumerate(given))


def _fernet_key(value: object, what: str) -> bytes:
    try:
        with extras.required("encryption", what):
            from cryptography.fernet import Fernet
    except ModuleNotFoundError as error:
        raise InvalidOption(str(error)) from None
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            Fernet(value.strip())
            # Decoded and encoded again, so that two spellings of a key get one fingerprint.
            return base64.urlsafe_b64encode(base64.urlsafe_b64decode(value.strip()))
    raise InvalidOption(
        f"{what} is {'no' if value else 'empty, and not a'} Fernet key: one has 44 characters, "
        "and comes from cryptography.fernet.Fernet.generate_key()"
    )


_READERS: dict[str, values.Reader] = {
    "LEASE": values.seconds,
    "GRACE": values.pause,
    "CONCURRENCY": values.count,
    "POLL_INTERVAL": values.seconds,
    "LISTEN": _listen,
    "RESUME_AFTER": values.optional(values.pause),
    "MODULES": values.names,
    "LEASE_STORE": values.name,
    "MIDDLEWARE": values.names,
    "JOB_DEFAULTS": values.mapping,
    "RETENTION": _retention,
    "QUEUES": _queues,
    "ROUTES": _routes,
    "EAGER": values.flag,
    "ENCRYPTION_KEYS": _encryption_keys,
}
_caches: list[Any] = []


def cached(function: Callable[[], T]) -> Callable[[], T]:
    """Cache a function's result until one of the Django settings that we depend on changes."""
    remembered = cache(function)
    _caches.append(remembered)
    return remembered


def forget() -> None:
    for remembered in _caches:
        remembered.cache_clear()


@receiver(setting_changed)
def _on_change(setting: str, **kwargs: object) -> None:
    if setting in {"ZMSCHED", "INSTALLED_APPS", "DATABASE_ROUTERS", "TASKS", "USE_TZ"}:
        forget()


@cached
def read() -> tuple[Settings, list[str]]:
    """Return the settings, with defaults for invalid ones, and a message for each invalid one."""
    given = getattr(django_settings, "ZMSCHED", {})
    if not isinstance(given, Mapping):
        return Settings(), [str(values.refuse("ZMSCHED", "a dict", given))]
    problems: list[str] = []
    usable = values.read_all(given, _READERS, problems, kind="setting")
    fields = {name.lower(): value for name, value in usable.items()}
    return Settings(**fields), [f"ZMSCHED: {problem}" for problem in problems]


def settings() -> Settings:
    return read()[0]


def route(name: str) -> str | None:
    """Return the queue that the ROUTES setting assigns to this job name, or None."""
    return next((q for pattern, q in settings().routes.items() if fnmatchcase(name, pattern)), None)


def build(path: str, what: str, *methods: str) -> Any:
    """Instantiate the class that a setting names. It must have each of `methods`."""
    try:
        found = import_string(path)
        made = found() if callable(found) else found
    except Exception as error:
        raise ImproperlyConfigured(f"ZMSCHED: {what} {path!r} cannot be used: {error}") from error
    for method in methods:
        if not callable(getattr(made, method, None)):
            raise ImproperlyConfigured(f"ZMSCHED: {what} {path!r} has no {method}() method")
    return made


def lease_store() -> Any:
    return build(settings().lease_store, "LEASE_STORE", "acquire", "renew", "release")


def transport(queue: str) -> Any:
    path = settings().queues[queue].transport
    return path and build(path, f"the transport of queue {queue!r}", "publish")
