"""Fair keys, several limits, debounce and clean-ups, wherever the jobs of `paired` may run."""

from itertools import pairwise

from tests.app import paired
from tests.app.models import Effect

from .waiting import until


def _effects():
    return list(Effect.objects.order_by("pk").values_list("key", flat=True))


def check_tenants(queue, start):
    """`start` begins the processes that serve the queue."""
    tasks = [each.using(queue=queue) for each in paired.IN_TURNS]
    sent = [tasks[n % 4].enqueue("a", n) for n in range(8)]
    sent += [tasks[n].using(debounce_key="k", delay=0).enqueue("b", n) for n in (2, 3, 2)]
    start()
    spans = sorted(each.wait(60).result for each in set(sent))
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert len(ran := _effects()) == 10 and {"b2", "b3"} <= {*ran[:6]}

    reserve = paired.reserves.using(queue=queue, dedupe_key="k", replace=True).enqueue
    for seat in "12":
        reserve(seat, queue)
        until(lambda seat=seat: f"taken {seat}" in _effects())
    assert _effects()[10:] == ["taken 1", "released 1", "taken 2"]
