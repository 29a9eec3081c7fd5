"""Encryption keys, and the stored texts as the database has them."""

import base64
import json
from hashlib import sha256
from io import StringIO

from django.apps import apps
from django.core.management import call_command

from .rows import sql

_APPS = ("django_zmsched", "admin")


def key(number):
    """A Fernet key that is the same in every process."""
    return base64.urlsafe_b64encode(sha256(str(number).encode()).digest()).decode()


def rekey():
    call_command("zmsched", "rekey", "--json", stdout=(output := StringIO()))
    return json.loads(output.getvalue())


def everything_stored():
    ours = (each for each in apps.get_models() if each._meta.app_label in _APPS)
    tables = [each._meta.db_table for each in ours]
    return "\n".join(repr(row) for table in tables for row in sql(f"SELECT * FROM {table}"))
