"""Changes the encryption between a program's actions. The model must notice nothing."""

import random

from django.conf import settings
from django.test import override_settings

from django_zmsched import conf
from tests.support.keys import key, rekey

from . import trial


def run(program):
    """Like `trial.run`, while encryption goes on and off, and keys are replaced and dropped."""
    chance, numbers, on = random.Random(repr(program)), [1], True

    def use():
        settings.ZMSCHED.update(
            ENCRYPTION_KEYS=[*map(key, numbers)], JOB_DEFAULTS={"encrypted": on}
        )
        conf.forget()

    def change():
        nonlocal on
        match chance.choice(["nothing", "turn", "add a key", "rekey"]):
            case "turn":
                on = not on
            case "add a key":
                numbers.insert(0, numbers[0] + 1)
            case "rekey":
                rekey()
                del numbers[1:]
        use()

    with override_settings(ZMSCHED={}):
        use()
        return trial.run(program, change)
