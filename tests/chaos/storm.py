"""One run: start the replicas, load them, harm them, let them finish, and audit."""

import math
import time
from collections import Counter

from django.core.management import call_command
from django.db import connection
from django.db.models import Count, Max, Q
from django.utils.timezone import now

from django_zmsched.models import Batch, Job, Run
from django_zmsched.models.jobs import UNFINISHED
from tests.support.threads import in_thread

from . import encryption, snapshot
from .audit import recoveries
from .bulk.audit import BulkAudit, await_pruning
from .bulk.load import BulkLoad
from .faults import LEASE, POLL, SABOTAGE, UNRULY_LOGGING, Faults
from .load import persist
from .watch import Watch

CALM_KILLS = 3
#: Seconds past the last date in the table without a job finishing. The rest is then lost.
STALLED = 10 * LEASE


def run(options, fleet, server, relay, starts):
    call_command("migrate", verbosity=0)

    def start(seat):
        sabotage = SABOTAGE.get(options.without, "")
        return fleet.start(
            database={**fleet.database, "PORT": seat.proxy.port} if seat.proxy else None,
            prelude=f"import django; django.setup()\n{UNRULY_LOGGING}{snapshot.PRELUDE}{sabotage}",
            env={"CHAOS_SEAT": str(seat.number)},
            **options.settings,
        )

    began = time.monotonic()
    rekeying = encryption.Rekeying(fleet, options.settings) if options.encrypted else None
    with Faults(start, options.replicas, server, options.seed, relay) as faults:
        load = BulkLoad(options.jobs, options.seconds, options.seed, relay=bool(relay))
        loading, deadline = in_thread(load.run), time.monotonic() + options.seconds
        watch = Watch(faults.seats)
        has_bookmarks = connection.vendor == "postgresql"
        old = snapshot.OldSnapshot(faults.seats, options.seconds) if has_bookmarks else None
        for turn in range(min(CALM_KILLS, options.faults // 5)):
            faults.calm_kill(turn)
        while (left := options.faults - faults.injected.total()) > 0:
            if len(faults.forgotten) < options.failovers * (1 - (left - 1) / options.faults) - 0.5:
                faults.fail_over(load)
            else:
                faults.inject()
            time.sleep(max(0, deadline - time.monotonic()) / (left + 1))
        faults.settle(), loading.result(options.seconds + 600)
        await_the_end(endless=["durable"])
        await_pruning(STALLED)
        if old:
            old.wait()
        watch.stop()
        if rekeying:
            rekeying.stop()
        faults.unclean_exits += filter(None, [seat.process.stop() for seat in faults.seats])
    print(f"\n{connection.display_name}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    if relay and relay.exits:
        print(f"Celery:    its worker exited, and was started again, {relay.exits} times")
    audit = BulkAudit(load.promises, starts, faults.forgotten, faults.touches)
    return _report(audit, faults, watch, old, rekeying)


def await_the_end(endless):
    """Of all jobs but those with the `endless` names."""

    def look():
        jobs = (
            Job.objects.filter(state__in=UNFINISHED)
            .exclude(name__in=endless)
            .exclude(queue="probes")
        )
        # A message that the broker lost is sent again at this time, which can be a minute away.
        last = Max("next_attempt_at", filter=Q(waits_for=None))
        found = jobs.aggregate(count=Count("pk"), last=last)
        last = found["last"] or now()  # On MariaDB, Max(default=...) returns a date as text.
        return found["count"] + Batch.objects.filter(state="open").count(), last

    fewest = deadline = math.inf
    while fewest and time.time() < deadline:
        left, last = persist(look)
        if left < fewest:
            fewest, deadline = left, max(time.time(), last.timestamp()) + STALLED
        time.sleep(0.25)


def listed(counts):
    return ", ".join(f"{count:,} {what}" for what, count in counts.most_common())


def _report(audit, faults, watch, old, rekeying):
    instants = Counter()
    for outcome, count in Run.objects.values_list("outcome", "count"):
        instants[outcome] += count
    promises = audit.promises
    reruns = sum(len(each) - 1 for key, each in audit.effects.items() if key.startswith("plain"))
    taken_back = Job.objects.filter(history_json__contains='"lost"').count()
    print(f"Faults:    {faults.injected.total()}: {listed(faults.injected)}")
    print(
        f"Jobs:      {len(promises.accepted):,} accepted: {listed(Counter(audit.states.values()))}"
    )
    print(f"           {len(promises.moved):,} moved, {Batch.objects.count():,} batches")
    print(f"           {Job.objects.filter(name='flow').count():,} workflows")
    print(f"           {taken_back:,} taken back from a dead replica")
    sizes = [items for items, _ in audit.calls()]
    print(f"Bulk:      {sum(sizes):,} items in {len(sizes):,} calls, {len(promises.doomed)} doomed")
    print(f"           {audit.changed_in_a_call():,} cancelled or moved during a call")
    print(f"Keep:      {len(promises.unkeyed):,} jobs with no key")
    print(f"Plain:     {audit.undisturbed.total():,} jobs and steps ran with no fault near")
    print(f"           {reruns:,} reruns in all")
    print(f"Instants:  {listed(instants)}")
    waits = list(recoveries(faults.kills))
    if calm := [wait for was_calm, wait in waits if was_calm]:
        (seconds, name), target = max(calm), LEASE + 2 * POLL
        print(f"Recovery:  {seconds:.2f} s at worst from a kill alone ({name}; target {target} s)")
    if waits:
        seconds, name = max(wait for _, wait in waits)
        print(f"           {seconds:.2f} s at worst amid the other faults ({name})")
    print(f"Probes:    {watch.answered:,} answered by the one replica that could")
    checks = {
        **audit.checks(),
        "no replica stood still while it reported health": [*watch.stood_still.values()],
        "no limit gave out more room than it has": watch.overfull,
        "SIGTERM ended with status 0": faults.unclean_exits,
    }
    if old:
        print(f"Snapshot:  {old.summary()}")
        checks["each replica worked by bookmarks under the old snapshot"] = old.breaches()
    if rekeying:
        print(f"Rekey:     {rekeying.rewritten:,} rows rewritten in {rekeying.runs} runs")
        checks |= rekeying.checks()
    return judge(checks)


def judge(checks):
    """Print each promise with what breaks it, and return those that are broken."""
    for promise, breaches in checks.items():
        print(
            f"FAILED  {promise}: {len(breaches)}, as {breaches[:3]}"
            if breaches
            else f"ok      {promise}"
        )
    return [promise for promise, breaches in checks.items() if breaches]
