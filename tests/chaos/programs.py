"""Runs generated programs on real replicas, and holds them against the model.

Runs overlap here, so the model cannot follow them move by move. Instead only those programs are
used whose outcome is the same in whatever order the model plays them.
"""

import time
from collections import Counter
from itertools import count, islice

from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Q

from django_zmsched.models import Job, Replica
from django_zmsched.store.jobs import sweeps
from tests.model.generator import generate
from tests.model.language import Settle
from tests.model.reference.simulation import Simulation
from tests.model.reference.state import Open
from tests.model.site import Site, differences
from tests.support.waiting import until

from . import contention
from .faults import POLL, SABOTAGE
from .storm import judge

#: So many orders are tried before a program is used, and so many before it is said to have failed.
ORDERS, ORDERS_IN_DOUBT = 12, 1000
#: Seconds with nothing to do, after which what is still missing will not come.
PATIENCE = 12 * POLL
#: No fault is injected, so no replica may be taken for dead, however busy the machine is.
LEASE = 60


def outcomes(program, orders):
    """How the jobs stand after each round, in each order. `None` if nothing is promised."""
    for order in range(orders):
        try:
            yield Simulation(program, order).rests
        except Open:
            yield None


class Play:
    """One program. A round is its actions up to the next `Settle`."""

    def __init__(self, seed, program, rests, folder):
        self.seed, self.program, self.rests = seed, program, rests
        self._site, self._actions = Site(program, folder), iter(program.actions)

    def act(self):
        for action in iter(self._actions.__next__, Settle()):
            self._site.act(action, self._site.rows())

    def amiss(self, round):
        return list(differences(self.rests[round], self._site.look(self._site.rows())))

    def depends_on_the_order(self):
        return any(each != self.rests for each in outcomes(self.program, ORDERS_IN_DOUBT))


def plays(first_seed, folder):
    for seed in count(first_seed):
        others = outcomes(program := generate(seed, for_replicas=True), ORDERS)
        if (rests := next(others)) and all(each == rests for each in others):
            yield Play(seed, program, rests, folder)


def is_idle():
    agenda = sweeps.agenda()
    chores = [agenda.promote, agenda.admit, agenda.deliver, agenda.wake]
    at_work = Job.objects.filter(Q(state="running") | Q(state="pending", stage="ready"))
    return not (any(at and at <= agenda.now for at in chores) or at_work.exists())


def await_idleness():
    """Several looks in a row, since work can pass between two tables as they are read."""
    until(lambda: all(is_idle() for _ in range(5)), timeout=300)


def play_round(playing, round):
    """Returns the plays that do not come to stand as the model says, and how they differ."""
    with transaction.atomic():  # So that their jobs are due at once, and share claims.
        for play in playing:
            play.act()
    amiss, deadline = dict.fromkeys(playing), None
    while amiss and (deadline is None or time.monotonic() < deadline):
        await_idleness()
        before, amiss = amiss, {play: found for play in amiss if (found := play.amiss(round))}
        if amiss != before:
            deadline = time.monotonic() + PATIENCE
    await_idleness()
    return amiss


def play_all(chosen):
    """Returns a line for each program that failed, and how many turned out to be open."""
    failures, left_open, playing = [], 0, chosen
    for round in range(max(len(play.rests) for play in chosen)):
        playing = [play for play in playing if round < len(play.rests)]
        for play, found in play_round(playing, round).items():
            playing.remove(play)
            if play.depends_on_the_order():
                left_open += 1
            else:
                failures.append(f"seed {play.seed}")
                print(f"\nSeed {play.seed}, round {round}:", *found, play.program, sep="\n")
    return failures, left_open


def largest_claim():
    claims = Counter(Job.objects.exclude(claim_id=None).values_list("claim_id", flat=True))
    return max(claims.values(), default=0)


def run(options, fleet, apps, folder):
    call_command("migrate", verbosity=0)
    began = time.monotonic()
    prelude = f"import django; django.setup()\n{SABOTAGE.get(options.without, '')}"
    settings = {**apps, "zmsched": {"LEASE": LEASE, "POLL_INTERVAL": POLL}}
    replicas = [fleet.start(prelude=prelude, **settings) for _ in range(options.replicas)]
    # Seeds far apart, or two runs would have nearly the same programs.
    chosen = list(islice(plays(options.seed * 100_000, folder), options.programs))
    until(lambda: Replica.objects.count() == len(replicas), timeout=60)

    failures, left_open = play_all(chosen)
    jobs, claim = Job.objects.count(), largest_claim()
    storm = contention.Contention(options.seed, folder)
    storm.run()
    exits = [status for each in replicas if (status := each.stop())]

    print(f"\n{connection.display_name}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    print(f"Programs:  {len(chosen):,}, with {jobs:,} jobs and up to {claim} to a claim")
    print(f"           {left_open} turned out to depend on the order")
    print(f"Steps:     {storm.summary()}")
    return judge(
        {
            "each program kept to the model": failures,
            "jobs shared claims": [claim] * (claim < 2),
            **storm.checks(),
            "SIGTERM ended with status 0": exits,
        }
    )
