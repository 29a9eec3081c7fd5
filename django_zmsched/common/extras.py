from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def required(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional library, so that its absence says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{feature} needs an extra: pip install "django-zmsched[{extra}]" ({error})',
            name=error.name,
        ) from error
