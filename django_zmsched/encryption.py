"""Encrypts a text under the first of ZMSCHED["ENCRYPTION_KEYS"], and decrypts it under any.

An encrypted text is `$fernet$`, a fingerprint of its key, `$` and a Fernet token. No JSON begins
like that, so each value says for itself whether it is encrypted. The fingerprint tells a key that
this process lacks from a value that has been changed.
"""

import hashlib
import json
from typing import TYPE_CHECKING, NamedTuple, overload

from django.core.exceptions import ImproperlyConfigured

from . import conf
from .exceptions import InvalidPayload

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

PREFIX = "$fernet$"
_DIGITS = 8
_HEADER = len(PREFIX) + _DIGITS + 1
NEEDS_KEY = 'encrypted=True needs a key in ZMSCHED["ENCRYPTION_KEYS"]'


class Unreadable(InvalidPayload):
    """An encrypted value cannot be decrypted."""


class Tampered(Unreadable):
    def __init__(self, message: str = "an encrypted value has been changed in the database"):
        super().__init__(message)


class MissingKey(Unreadable):
    def __init__(self, fingerprint: str) -> None:
        super().__init__(fingerprint)
        self.fingerprint = fingerprint

    def __str__(self) -> str:
        return f"it is encrypted under the key {self.fingerprint}, which ENCRYPTION_KEYS lacks"


class Decrypted(str):
    """A text that remembers its encrypted form, so that copying or saving it leaks nothing."""

    stored: str


class _Keys(NamedTuple):
    fernet: "MultiFernet"
    fingerprints: tuple[str, ...]


@conf.cached
def _keys() -> _Keys | None:
    if not (keys := conf.settings().encryption_keys):
        return None
    from cryptography.fernet import Fernet, MultiFernet

    marks = tuple(hashlib.sha256(key).hexdigest()[:_DIGITS] for key in keys)
    return _Keys(MultiFernet(map(Fernet, keys)), marks)


def fingerprints() -> tuple[str, ...]:
    """Return the fingerprint of each key of this process, in the order of the setting."""
    return keys.fingerprints if (keys := _keys()) else ()


def is_encrypted(text: str | None) -> bool:
    return text is not None and text.startswith(PREFIX)


def is_under_first_key(text: str) -> bool:
    return any(text.startswith(_header(first)) for first in fingerprints()[:1])


def _header(fingerprint: str) -> str:
    return f"{PREFIX}{fingerprint}$"


def encrypt(text: str) -> str:
    """Encrypt a text under the first key, unless it is empty or is encrypted already."""
    if not text or text.startswith(PREFIX):
        return text
    if (keys := _keys()) is None:
        invalid = [each for each in conf.read()[1] if "ENCRYPTION_KEYS" in each]
        raise ImproperlyConfigured(invalid[0] if invalid else NEEDS_KEY)
    return _header(keys.fingerprints[0]) + keys.fernet.encrypt(text.encode()).decode()


@overload
def decrypt(text: str) -> str: ...
@overload
def decrypt(text: str | None) -> str | None: ...
def decrypt(text: str | None) -> str | None:
    """Return the plain form of a stored text, or raise `MissingKey` or `Tampered`."""
    if text is None or not text.startswith(PREFIX):
        return text
    fingerprint, plain = text[len(PREFIX) : _HEADER - 1], _opened(text[_HEADER:])
    is_ours = fingerprint in fingerprints()
    is_whole = text.startswith(_header(fingerprint)) and not fingerprint.strip("0123456789abcdef")
    if plain is not None and is_ours and is_whole:
        return plain
    raise MissingKey(fingerprint) if plain is None and is_whole and not is_ours else Tampered()


def _opened(token: str) -> str | None:
    if (keys := _keys()) is None:
        return None
    from cryptography.fernet import InvalidToken

    try:
        return keys.fernet.decrypt(token.encode()).decode()
    except InvalidToken:
        return None


def decrypt_json(text: str) -> str:
    """Like `decrypt`, for JSON of an encrypted job. It notices a change to the prefix, too."""
    if is_encrypted(text):
        return decrypt(text)
    try:
        json.loads(text)  # It may have been stored before the job was encrypted.
    except (ValueError, RecursionError):
        raise Tampered from None
    return text


def most_stored(size: int, texts: int) -> int:
    """Return how many bytes so many texts of this size in all can take, if they are encrypted."""
    return size * 4 // 3 + 120 * texts if _keys() else size


def shown(text: str | None) -> str:
    """Return a stored text for people to read or, if it cannot be decrypted, the reason."""
    try:
        return decrypt(text or "")
    except Unreadable as error:
        return f"(This cannot be shown: {error}.)"


def disarmed(text: str) -> str:
    """Put a blank before a plain text, such as an error's, that would be taken for encrypted."""
    return f" {text}" if text.startswith(PREFIX) else text
