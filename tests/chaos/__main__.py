import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import django

from tests.model import guards
from tests.support.databases import from_url
from tests.support.replicas import Fleet
from tests.support.servers import MariaDB, Postgres

SERVERS = {"postgres": Postgres, "mysql": MariaDB, "sqlite": None}
#: The promise that each guard keeps.
GUARDS = {
    "fence": {
        "each atomic effect is there exactly once",
        "no job cancelled in time had an effect",
        "a moved job took effect on its new date alone",
    },
    "claim-id": {"each atomic effect is there exactly once"},
    "bulk-fence": {"no job cancelled in time had an effect"},
    "start-record": {"a job with rerun=False started once, or is dead as crashed"},
    "containment": {"each damaged job is dead, and says why"},
    "health": {"no replica stood still while it reported health"},
    "cursor": {"no instant started twice"},
    "reaper": {"each accepted job has finished"},
    "plain-step": {"no plain job or step reran unless a fault touched its replica"},
}
PROGRAM_GUARDS = {
    "checkpoint": {"no plain step ran twice"},
    "branch": {"each program kept to the model"},
    "revival": {"each program kept to the model"},
}
UPGRADE_GUARDS = {
    "rate-memory": {"a rate that was half used gave out the other half alone"},
    "batch-search": {"a batch called back in the stage in which its last member ran"},
}
ALL_GUARDS = GUARDS | PROGRAM_GUARDS | UPGRADE_GUARDS
SHORT_PROGRAMS = "postgres --scenario programs --programs 150"
SHORT = "--jobs 1500 --faults 6 --seconds 15"
SHORT_UPGRADE = "postgres --scenario upgrade --seconds 10"
UPGRADE = [f"{database} --scenario upgrade --seconds 40" for database in SERVERS]
PROGRAMS = [
    "postgres --scenario programs --programs 1000",
    "mysql --scenario programs --programs 300",
    "sqlite --scenario programs --programs 150",
]
ENCRYPTED = [
    "postgres --encrypted --jobs 10000 --faults 30 --failovers 1 --seconds 55 --relay",
    "mysql --encrypted --jobs 3000 --faults 20 --seconds 40",
    "sqlite --encrypted --jobs 1500 --faults 10 --seconds 30",
]
MIGRATION = [
    "postgres --scenario migration --jobs 2000000",
    "mysql --scenario migration --jobs 200000",
    "sqlite --scenario migration --jobs 200000",
]
PLANS = {
    "full": [
        "postgres --jobs 100000 --faults 200 --failovers 5 --seconds 330 --relay",
        "mysql --jobs 3000 --faults 20 --seconds 40",
        "sqlite --jobs 1500 --faults 10 --seconds 30",
        *ENCRYPTED,
        *PROGRAMS,
        *UPGRADE,
        *MIGRATION,
    ],
    "minute": [
        "postgres --jobs 10000 --faults 30 --failovers 1 --seconds 55 --relay",
        SHORT_PROGRAMS,
        SHORT_UPGRADE,
    ],
    "programs": PROGRAMS,
    "encrypted": ENCRYPTED,
    "upgrade": UPGRADE,
    "migration": MIGRATION,
    "guards": [
        f"postgres {SHORT} --without {guard} --failovers {int(guard == 'claim-id')}"
        for guard in GUARDS
    ]
    + [f"{SHORT_PROGRAMS} --without {guard}" for guard in PROGRAM_GUARDS]
    + [f"{SHORT_UPGRADE} --without {guard}" for guard in UPGRADE_GUARDS],
}


def parse():
    parser = argparse.ArgumentParser("make chaos ARGS=...")
    add = parser.add_argument
    add("what", nargs="?", default="full", choices=[*PLANS, *SERVERS], help="a plan or a database")
    add("--scenario", default="storm", choices=["storm", "programs", "upgrade", "migration"])
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=10_000)
    add("--programs", type=int, default=150, help="how many to hold against the model")
    add("--faults", type=int, default=30)
    add("--failovers", type=int, default=0, help="so many of the faults, on PostgreSQL")
    add("--seconds", type=float, default=60, help="how long the load lasts")
    add("--replicas", type=int, default=3)
    add("--encrypted", action="store_true", help="encrypt every job, and rekey throughout")
    add("--relay", action="store_true", help="run some of the jobs on Celery")
    add(
        "--without",
        choices=ALL_GUARDS,
        help="remove a guard, and succeed only if the audit fails",
    )
    return parser.parse_args()


def run_storm(options, folder, database, apps, starts, server, stack):
    from . import encryption, faults, relay, storm

    options.settings = {
        **apps,
        "zmsched": {"LEASE": faults.LEASE, "POLL_INTERVAL": faults.POLL},
    }
    if options.encrypted:
        options.settings["zmsched"] |= encryption.settings_for(encryption.OF_REPLICAS)
    fleet = Fleet(folder, database)
    stack.callback(fleet.kill)
    celery = options.relay and stack.enter_context(relay.Celery(fleet, options.settings))
    broken = storm.run(options, fleet, server, celery, starts)
    if broken and not options.without:
        fleet.close()
    return broken


def main(options):
    if options.what in PLANS:
        command = [sys.executable, "-m", "tests.chaos", "--seed", str(options.seed)]
        return max([subprocess.call([*command, *run.split()]) for run in PLANS[options.what]])

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zmsched-chaos-")))
        kind = SERVERS[options.what]
        if kind and not kind.installed():
            return f"{kind.__name__} is not installed."
        server = kind and stack.enter_context(kind(durable=True))
        database = from_url(server.url if server else f"sqlite://{folder}/chaos.sqlite3")
        (starts := folder / "starts").mkdir()
        apps = {
            "INSTALLED_APPS": ["django_zmsched", "tests.app", "tests.chaos"],
            "ROOT_URLCONF": None,
        }
        if options.scenario == "programs":
            apps["INSTALLED_APPS"].append("tests.model")
        elif options.scenario == "storm":
            apps["INSTALLED_APPS"].append("tests.chaos.bulk")
        else:
            apps["INSTALLED_APPS"].append("tests.chaos.upgrade")
        os.environ.update(
            CHAOS_STARTS=str(starts),
            DJANGO_SETTINGS_MODULE="tests.settings",
            TEST_SETTINGS=json.dumps({**apps, "DATABASES": {"default": database}}),
        )
        django.setup()
        if options.scenario == "storm":
            broken = run_storm(options, folder, database, apps, starts, server, stack)
        elif options.scenario == "programs":
            from . import programs

            if options.without in PROGRAM_GUARDS:  # The operator's actions happen in this process.
                stack.enter_context(guards.without(options.without))
            stack.callback((fleet := Fleet(folder, database)).kill)
            broken = programs.run(options, fleet, apps, folder)
        else:
            from .upgrade import scenarios

            if (broken := scenarios.run(options, folder, database, apps, starts)) is None:
                return 0
    if options.without:
        caught = ALL_GUARDS[options.without].intersection(broken)
        print(f"Without the {options.without}, the audit {'fails' if caught else 'STILL PASSES'}.")
        return int(not caught)
    return int(bool(broken))


sys.exit(main(parse()))
