"""For the suite, and for the processes that it starts, which get their changes as JSON."""

import json
import os

from testproject.settings import *  # noqa: F403
from testproject.settings import INSTALLED_APPS
from tests.support.databases import from_url

DEBUG = False
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "testserver"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
_DEMO_ONLY = ("testproject.billing", "testproject.showcase")
INSTALLED_APPS = [*(app for app in INSTALLED_APPS if app not in _DEMO_ONLY), "tests.app"]
DATABASES = {
    "default": from_url(os.environ.get("TEST_DATABASE_URL", "sqlite:"), f"zmsched_{os.getpid()}")
}

globals().update(json.loads(os.environ.get("TEST_SETTINGS", "{}")))
