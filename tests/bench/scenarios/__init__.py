"""A scenario runs trials, and yields their figures with the targets that they should meet."""

from tests.bench.scenarios import (
    coordination,
    databases,
    peers,
    processes,
    replicas,
    schedules,
    shaped,
    volume,
)

SCENARIOS = {
    "throughput": peers.throughput,
    "latency": peers.latency,
    "enqueue": peers.enqueue,
    "names": shaped.names,
    "queues": shaped.queues,
    "limits": shaped.limits,
    "failures": shaped.failures,
    "waits": shaped.waits,
    "trickle": shaped.trickle,
    "chain": shaped.chain,
    "dates": shaped.dates,
    "isolation": shaped.isolation,
    "isolated": processes.isolated,
    "soak": shaped.soak,
    "enqueue-many": volume.enqueue_many,
    "tenfold": volume.tenfold,
    "memory": volume.memory,
    "unserved": volume.unserved,
    "replicas": replicas.replicas,
    "idle": schedules.idle,
    "lateness": schedules.lateness,
    "due-together": schedules.due_together,
    "limit": coordination.limit,
    "batch": coordination.batch,
    "pgbouncer": databases.pgbouncer,
    "sqlite": databases.sqlite,
    "mariadb": databases.mariadb,
    "admin-in-trouble": volume.admin_in_trouble,
    # These share a large database, and come last so that its upkeep disturbs no other.
    "million": volume.million,
    "admin": volume.admin,
    "snapshot": volume.snapshot,
}
WITH_PEERS = ("throughput", "latency", "enqueue")
