import argparse
import gc
import json
import logging
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import django
import pytest
from django.core.management import call_command

from tests.support.databases import IN_MEMORY, from_url
from tests.support.servers import MariaDB, Postgres

from . import guards
from .bulk import generator as bulk_generator
from .calendars import language as calendars
from .generator import generate
from .turns import language as turns

SERVERS = {"sqlite": None, "postgres": Postgres, "mysql": MariaDB}
_SHARED = {"act": "actions", "lose": "crashes", "call_back": "callbacks", "rest": "comparisons"}
#: For each model, the moves that its summary counts.
COUNTED = {
    "workflows": {"begin": "runs", "enter": "steps", "deadlock": "deadlocks", **_SHARED},
    "bulk": {"begin": "calls", "raise_": "of them raised", "leave": "parents", **_SHARED},
    "turns": {"start": "starts", "act": "actions"},
    "calendars": {"record": "records", "act": "actions"},
}


def parse():
    parser = argparse.ArgumentParser("python -m tests.model")
    add = parser.add_argument
    add("database", nargs="?", default="sqlite", choices=SERVERS)
    add("--model", choices=COUNTED, help="run this one alone")
    add("--programs", type=int, default=500, help="for each model")
    add("--seed", type=int, default=1, help="of the first program; the next has the next")
    add("--failures", type=int, default=3, help="stop after so many")
    add("--no-shrink", action="store_true", help="show a failing program as it was generated")
    add("--without", choices=guards.GUARDS, help="take a fix out of the product")
    add("--bookmarks", action="store_true", help="scan by bookmarks alone, on PostgreSQL")
    options = parser.parse_args()
    if options.bookmarks and options.database != "postgres":
        parser.error("only postgres has bookmarks")
    return options


def set_up(kind, stack):
    memory = IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else None
    folder = stack.enter_context(TemporaryDirectory(prefix="zmsched-model-", dir=memory))
    url = stack.enter_context(kind()).url if kind else f"sqlite://{folder}/model.sqlite3"
    settings = {
        "INSTALLED_APPS": ["django_zmsched", "tests.app"],
        "ROOT_URLCONF": None,
        "DATABASES": {"default": from_url(url)},
    }
    os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", TEST_SETTINGS=json.dumps(settings))
    django.setup()
    logging.disable()
    call_command("migrate", verbosity=0)
    gc.freeze()  # Or each full collection would go through all of Django.


def run(options, model):
    from . import shrinking, trial
    from .bulk import trial as bulk_trial
    from .calendars import trial as calendars_trial
    from .turns import trial as turns_trial

    make, try_out, shrink = {
        "workflows": (generate, trial.run, shrinking.shrink),
        "bulk": (bulk_generator.generate, bulk_trial.run, bulk_trial.shrink),
        "turns": (turns.generate, turns_trial.run, turns_trial.shrink),
        "calendars": (calendars.generate, calendars_trial.run, calendars_trial.shrink),
    }[model]
    began, moves, left_open, failures, ran = time.monotonic(), Counter(), Counter(), 0, 0
    while ran < options.programs and failures < options.failures:
        seed, ran = options.seed + ran, ran + 1
        verdict = try_out(program := make(seed))
        moves.update(move[0] for move in verdict.moves)
        left_open.update(filter(None, [verdict.left_open]))
        if verdict.breach:
            failures += 1
            if not options.no_shrink:
                program, verdict = shrink(program, verdict)
            print(shrinking.report(seed, program, verdict), end="\n\n", flush=True)
    seconds = time.monotonic() - began
    print(
        f"{model}: {ran:,} programs in {seconds:.0f} s ({1000 * seconds / ran:.0f} ms each): ",
        end="",
    )
    print(f"{failures} failed, {left_open.total()} followed only until nothing was promised")
    print(", ".join(f"{moves[move]:,} {what}" for move, what in COUNTED[model].items()))
    for why, times in left_open.most_common():
        print(f"{times:6} left open: {why}")
    return int(bool(failures))


def main(options):
    kind = SERVERS[options.database]
    if kind and not kind.installed():
        return f"{kind.__name__} is not installed."
    with ExitStack() as stack:
        set_up(kind, stack)
        if options.without:
            stack.enter_context(guards.without(options.without))
        if options.bookmarks:
            from tests.support.bookmarks import by_bookmarks

            stack.enter_context(by_bookmarks(pytest.MonkeyPatch()))
        return max([run(options, model) for model in COUNTED if options.model in (None, model)])


if __name__ == "__main__":
    sys.exit(main(parse()))
