from collections.abc import Iterator

from tests.bench.lab import Lab
from tests.bench.report import Figure


def replicas(lab: Lab) -> Iterator[Figure]:
    one = lab.run("jobs.share", replicas=1, count=lab.size(480))
    four = lab.run("jobs.share", replicas=4, count=4 * lab.size(480))
    yield Figure("50 ms jobs on one replica", one["rate"], "jobs/s")
    yield Figure("50 ms jobs on four replicas", four["rate"], "jobs/s")
    yield Figure("Four replicas against one", four["rate"] / one["rate"], "x", ("at least", 3.5))
    shares = " ".join(f"{share:.1%}" for share in four["shares"])
    yield Figure(f"Smallest share ({shares})", 100 * min(four["shares"]), "%", ("at least", 20))
