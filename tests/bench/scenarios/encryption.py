"""Encrypted jobs against plain ones."""

from collections.abc import Iterator
from functools import partial

from tests.bench.lab import Lab
from tests.bench.report import Figure
from tests.bench.scenarios.shaped import against_plain


def encrypted(lab: Lab) -> Iterator[Figure]:
    def rate(handler: str) -> float:
        with lab.site() as site:
            load = {"handler": handler, "count": lab.backlog()}
            return site.using(BENCH_MODULE="encrypted").run("encryption.drain", **load)

    loads = {
        "Encrypted no-ops": (partial(rate, "encrypted"), 0.5),
        "The same, with a result": (partial(rate, "encrypted_echo"), 0.5),
    }
    return against_plain(lab, loads)
