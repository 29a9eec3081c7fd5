"""Measure django-zmsched beside other job queues, and against its own targets.

The exit status is 1 if a scenario failed. A missed target is only reported: timings are noisy.
"""

import argparse
import os
import platform
import sys
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.bench.lab import Lab, TrialError
from tests.bench.report import Figure
from tests.bench.scenarios import IN_FULL, SCENARIOS, WITH_PEERS, peers
from tests.bench.systems import BACKLOGS, OURS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; default all but quick"
    )
    parser.add_argument(
        "--systems",
        type=lambda names: names.split(","),
        default=list(BACKLOGS),
        help=f"default {','.join(BACKLOGS)}",
    )
    parser.add_argument("--rounds", type=int, help="runs to take a median of; default 3 for most")
    parser.add_argument(
        "--scale", type=float, default=1, help="shrink every count, to try a change"
    )
    parser.add_argument(
        "--passed", type=int, help="jobs to pass in snapshot, snapshot-mariadb and quick"
    )
    parser.add_argument(
        "--chart", type=Path, default=Path("build/bench.svg"), help="default %(default)s"
    )
    arguments = parser.parse_args()
    unknown = {*arguments.scenarios} - {*SCENARIOS} | {*arguments.systems} - {*BACKLOGS}
    if unknown:
        parser.error(f"no such scenario or system: {', '.join(sorted(unknown))}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.passed is not None and not 1 <= arguments.passed <= 1_000_000:
        parser.error("--passed must be from 1 to 1000000")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if not arguments.scenarios:
        arguments.scenarios = list(IN_FULL if OURS in arguments.systems else WITH_PEERS)
    return arguments


def run_scenario(lab: Lab, name: str, figures: list[Figure]) -> bool:
    print(f"\n{name}", flush=True)
    began = time.monotonic()
    try:
        for figure in SCENARIOS[name](lab):
            print(figure, flush=True)
            figures.append(figure)
    except Exception as error:
        print(f"  FAILED: {error if isinstance(error, TrialError) else traceback.format_exc()}")
        return False
    print(f"  took {time.monotonic() - began:.0f} s")
    return True


def main() -> int:
    arguments = parse_arguments()
    print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores")
    figures: list[Figure] = []
    with ExitStack() as cleanup:
        lab = Lab(
            cleanup,
            arguments.systems,
            arguments.scale,
            arguments.chart,
            arguments.rounds,
            arguments.passed,
        )
        failed = [name for name in arguments.scenarios if not run_scenario(lab, name, figures)]
        peers.summarize(lab)
    if targets := [figure for figure in figures if figure.target]:
        print(f"\nTargets: {sum(not figure.missed for figure in targets)} of {len(targets)} met")
        print(*targets, sep="\n")
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
