"""Sets the two releases up for a scenario."""

from contextlib import ExitStack

from tests.app.celery import RELAYED
from tests.support.replicas import ROOT
from tests.support.servers import Redis

from . import rollout, stalls
from .releases import OLD_COMMIT, OLD_RELEASE, Release, unpack_old

MISSING = f"""
{"!" * 100}
NOT RUN: this scenario needs release {OLD_RELEASE}, and `git archive {OLD_COMMIT}` fails here.
Run it in a clone that has the whole history: git fetch --unshallow
{"!" * 100}
"""


def run(options, folder, database, apps, starts):
    """The promises that were broken, or None if the last release is not to be had."""
    if not unpack_old(old_root := folder / OLD_RELEASE):
        return print(MISSING)
    with ExitStack() as stack:
        settings = {**apps, "zmsched": {"LEASE": 30, "POLL_INTERVAL": 0.1}}
        old = Release(old_root, folder / "old logs", database, settings)
        new = Release(ROOT, folder / "new logs", database, settings)
        stack.callback(old.kill), stack.callback(new.kill)
        broken = True
        try:
            if options.scenario == "migration":
                broken = stalls.run(options, old, new, folder)
            else:
                broker = stack.enter_context(Redis())
                settings["CELERY_BROKER_URL"] = broker.url
                settings["zmsched"] |= {**RELAYED, "LEASE": 5}
                broken = rollout.run(options, old, new, broker, starts)
        finally:
            if broken and not options.without:
                old.close(), new.close()
        return broken
