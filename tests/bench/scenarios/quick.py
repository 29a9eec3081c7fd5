"""The README's table and chart, and one figure under an old snapshot, in under ten minutes."""

from collections.abc import Iterator

from tests.bench.lab import Lab, TrialError
from tests.bench.report import Figure
from tests.bench.scenarios import peers, shaped, snapshots


def quick(lab: Lab) -> Iterator[Figure]:
    # Every system gets half its usual backlog. With two rounds, the second in reverse order, a
    # machine that speeds up or slows down favours none of them.
    brief = lab.reduced(scale=0.5, rounds=2)
    comparisons = (peers.throughput, shaped.names, peers.latency, peers.enqueue)
    failures = []
    for scenario, its_lab in (*((each, brief) for each in comparisons), (snapshots.briefly, lab)):
        try:
            yield from scenario(its_lab)
        except TrialError as error:
            failures.append(error)
    peers.raise_any(failures)
