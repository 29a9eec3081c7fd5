import pytest

from tests.support.keys import key


@pytest.fixture
def keys(settings):
    """Sets ENCRYPTION_KEYS to the keys with these numbers. A test begins with key 1."""

    def use(*numbers, **more):
        own = {"ENCRYPTION_KEYS": [*map(key, numbers)], "MODULES": ["tasks", "guarded"]}
        settings.ZMSCHED = own | more

    use(1)
    return use
