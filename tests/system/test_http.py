"""`runscheduler --http`: the probes, the metrics and the alert rules."""

import json
import re
import shutil
import socket
import subprocess
import time
from datetime import timedelta
from http.client import HTTPConnection
from itertools import product

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from prometheus_client.parser import text_string_to_metric_families

from django_zmsched.models import Job, PausedQueue
from django_zmsched.runtime.meter import Meter
from django_zmsched.runtime.monitoring import metrics
from django_zmsched.store.jobs import claims, gauges
from django_zmsched.store.snapshots import Snapshot
from django_zmsched.store.vendors.base import SnapshotHolder
from tests.app import tasks
from tests.app.observed import MARKER
from tests.support.proxy import Proxy
from tests.support.replicas import ROOT, database_of
from tests.support.servers import HOST, free_port
from tests.support.threads import uncommitted
from tests.support.waiting import until

ALERTS = ROOT / "docs" / "alerts.yml"


class Served:
    def __init__(self, fleet, *flags, **options):
        self.port = free_port()
        self.process = fleet.start("--http", f"{HOST}:{self.port}", *flags, **options)

    def get(self, path):
        client = HTTPConnection(HOST, self.port, timeout=20)
        try:
            client.request("GET", path)
            response = client.getresponse()
            return response.status, response.read().decode()
        except ConnectionError:
            return None, ""
        finally:
            client.close()

    def answers(self, path, status):
        until(lambda: self.get(path)[0] == status, explain=lambda: self.get(path))
        return self.get(path)[1]

    def metric(self, name, /, **labels):
        for family in text_string_to_metric_families(self.get("/metrics")[1]):
            for sample in family.samples:
                if (sample.name, sample.labels) == (f"zmsched_{name}", labels):
                    return sample.value
        return None


@pytest.mark.once
@pytest.mark.parametrize("flags", [[], ["--processes=2", "--max-jobs=2"]], ids=["one", "many"])
def test_a_working_replica_is_ready_and_counts_its_jobs(fleet, flags):
    for _ in range(4):
        tasks.record.enqueue(MARKER)
    tasks.fail.enqueue()
    served = Served(fleet, *flags)

    until(lambda: served.metric("attempts_total", name="record", outcome="done") == 4)
    until(lambda: served.metric("attempts_total", name="fail", outcome="retry") == 1)
    for histogram in ("due_lag", "send_lag", "run"):
        assert served.metric(f"{histogram}_seconds_count", name="record") == 4
    served.answers("/readyz", 200)
    assert served.get("/livez/?probe=1") == (200, "ok\n")
    assert served.get("/")[0] == 404
    assert served.metric("database_up") == 1 and 0 < served.metric("uptime_seconds") < 120
    assert MARKER not in served.get("/metrics")[1] + served.process.output
    assert served.process.stop() == 0


@pytest.mark.once
def test_a_stuck_handler_fails_both_probes_and_a_missing_extra_is_named(fleet):
    absent = "import sys; sys.modules['prometheus_client'] = None"
    served = Served(fleet, zmsched={"GRACE": 0.1}, prelude=absent)
    served.answers("/readyz", 200)
    assert "django-zmsched[prometheus]" in served.answers("/metrics", 501)
    tasks.stuck.enqueue()

    assert "stuck past its timeout" in served.answers("/livez", 503)
    assert served.get("/readyz")[0] == 503


@pytest.mark.only("postgresql")
def test_without_the_database_it_is_alive_unready_and_still_scraped(fleet):
    with Proxy(int(connection.settings_dict["PORT"])) as proxy:
        served = Served(fleet, database=database_of(connection, HOST=HOST, PORT=proxy.port))
        served.answers("/readyz", 200)
        proxy.refuse()
        proxy.cut()
        assert "database" in served.answers("/readyz", 503)
        assert served.get("/livez")[0] == 200
        assert (served.metric("database_up"), served.metric("stale_claims")) == (0, None)
        proxy.refuse(False)
        served.answers("/readyz", 200)
        assert served.metric("database_up") == 1


@pytest.mark.only("postgresql")
def test_a_query_that_hangs_does_not_hang_the_scrape(transactional_db, monkeypatch):
    monkeypatch.setattr(metrics, "PATIENCE", 0.1)
    with uncommitted(lambda: connection.cursor().execute(f"LOCK {Job._meta.db_table}")):
        began = time.monotonic()
        assert "zmsched_database_up 0.0" in metrics.render(Meter().snapshot())
        assert time.monotonic() - began < 5
    until(lambda: "zmsched_database_up 1.0" in metrics.render(Meter().snapshot()))


@pytest.mark.django_db
@pytest.mark.once
def test_an_address_that_is_bad_or_taken_is_refused():
    with socket.create_server((HOST, 0)) as taken:
        address = f"{HOST}:{taken.getsockname()[1]}"
        with pytest.raises(CommandError, match=f"cannot listen on {address}: Address already"):
            call_command("runscheduler", "--burst", http=address)
    for address in ("9100", ":9100", HOST, f"{HOST}:http", f"{HOST}:70000", ""):
        with pytest.raises(CommandError, match="must be HOST:PORT"):
            call_command("runscheduler", "--burst", http=address)


def test_the_gauges_see_what_waits_and_what_is_stranded(db, clock):
    assert gauges.read() == (0, 0, 0, 0, {"default": 0}, {"default": 0}, None)
    tasks.record.using(queue="paused").enqueue("paused")
    PausedQueue.objects.create(name="paused", paused_at=clock.now())
    tasks.record.using(delay=100).enqueue("never promoted")
    tasks.record.using(delay=timedelta(days=1)).enqueue("far off")
    clock.advance(130)
    assert gauges.read().oldest_due_seconds == 30

    tasks.record.using(priority=-1, due_at=clock.now() - timedelta(seconds=50)).enqueue("starved")
    for _ in range(3):
        tasks.record.enqueue("urgent")
    claims.claim("gone", "default", ["record"], 1)
    claims.claim("gone", "default", ["record"], 1, to_run=False)
    found = gauges.read()
    assert found[:4] == (50, 2, 1, 0)
    assert found.queue_due_jobs == {"default": 3, "paused": 0}
    assert found.queue_oldest_due_seconds == {"default": 50, "paused": 0}


@pytest.fixture
def exposition(monkeypatch):
    """Every metric, with one series each."""
    snapshot = Snapshot(SnapshotHolder("session", 7, application="pg_dump"), 90, "exact")
    found = gauges.Gauges(0, 0, 0, 0, {"default": 0}, {"default": 0}, snapshot)
    monkeypatch.setattr(metrics._reader, "read", lambda: found)
    meter = Meter()
    for key, (*_, labels) in metrics._COUNTERS.items():
        meter.count(key, *labels)
    for key, (*_, labels) in metrics._HISTOGRAMS.items():
        meter.observe(key, *labels, seconds=[0.5, 10**6])
    return metrics.render(meter.snapshot())


def test_the_rules_and_the_manual_name_the_metrics_that_exist(exposition):
    def names(text):
        return set(re.findall(r"zmsched_[a-z_]+", text))

    assert names(ALERTS.read_text()) <= names(exposition)
    declared = set(re.findall(r"# TYPE (\S+)", exposition))
    assert declared == names((ROOT / "docs" / "monitoring.rst").read_text())
    assert 'zmsched_run_seconds_bucket{le="0.5",name="name"} 1.0' in exposition
    assert 'zmsched_run_seconds_bucket{le="+Inf",name="name"} 2.0' in exposition


def snapshot_cases():
    """A snapshot raises the alert when it is old, or when its age has long been unknown."""
    summary = "An old snapshot holds vacuum back. `manage.py zmsched status` says whose it is."
    held = {"exp_labels": {"severity": "warning"}, "exp_annotations": {"summary": summary}}
    for series, values, alerts in [
        ("zmsched_oldest_snapshot_seconds", "60+60x40", [held]),
        ("zmsched_oldest_snapshot_seconds", "120x40", []),
        ('zmsched_oldest_snapshot_info{precision="unknown"}', "1x40", [held]),
    ]:
        check = {"alertname": "ZmschedOldSnapshot", "eval_time": "35m", "exp_alerts": alerts}
        inputs = [{"series": series, "values": values}]
        yield {"interval": "1m", "input_series": inputs, "alert_rule_test": [check]}


COUNTED = {
    "ZmschedJobsDead": ("attempts", 'outcome="dead"', "Jobs of mail have died."),
    "ZmschedScheduleFailed": (
        "schedule_runs",
        'outcome="lost"',
        "A run of mail failed, timed out or was lost.",
    ),
    "ZmschedScheduleMissed": ("schedule_skips", 'reason="missed"', "mail missed an instant."),
}
#: One scrape a minute: a digit is the count, "." has no such series, and "x" fails. The replica is
#: a day old, or starts anew at "|". With each story are the minutes in which the alert fires.
SCRAPES = {
    "the first event": ("." * 20 + "1" * 30, range(20, 35)),
    "the second": ("1" * 20 + "2" * 30, range(20, 35)),
    "a failed scrape": ("3" * 20 + "x" + "3" * 30, []),
    "a long gap": ("3" * 20 + "x" * 40 + "3" * 30, []),
    "a failed scrape while it fires": ("." * 20 + "111x" + "1" * 30, range(20, 35)),
    "an event in a long gap": ("3" * 20 + "x" * 40 + "4" * 30, range(60, 75)),
    "the first event in a long gap": ("." * 20 + "x" * 40 + "1" * 30, range(60, 75)),
    "a restart": ("3" * 20 + "x|" + "." * 30, []),
    "the same count after a restart": ("1" * 20 + "|" + "." * 30 + "1" * 30, range(50, 65)),
    "the same count at once": ("1" * 20 + "|" + "1" * 30, range(20, 35)),
    "a new replica": ("x" * 20 + "|" + "." * 30, []),
    "an event before its first scrape": ("x" * 20 + "|" + "1" * 30, range(20, 35)),
    "a new Prometheus": ("x" * 20 + "3" * 30, []),
}


def counter_cases():
    for (story, (scrapes, firing)), alert in product(SCRAPES.items(), COUNTED):
        counter, label, summary = COUNTED[alert]
        before, _, after = scrapes.partition("|")
        ages = [86400] * len(before) + [30 + 60 * minute for minute in range(len(after))]
        seen = list(zip(before + after, ages, strict=True))
        series = {
            f'{counter}_total{{job="a",name="mail",{label}}}': [n.strip(".x") for n, _ in seen],
            'database_up{job="a"}': ["1" * (n != "x") for n, _ in seen],
            'uptime_seconds{job="a"}': [str(age) * (n != "x") for n, age in seen],
        }
        raised = {
            "exp_labels": {"name": "mail", "severity": "warning"},
            "exp_annotations": {"summary": summary},
        }
        yield {
            "name": f"{alert}: {story}",
            "interval": "1m",
            "input_series": [
                {"series": f"zmsched_{name}", "values": " ".join(n or "stale" for n in values)}
                for name, values in series.items()
            ],
            "alert_rule_test": [
                {"alertname": alert, "eval_time": f"{at}m", "exp_alerts": [raised] * (at in firing)}
                for at in range(len(seen))
                if at != 15 + min(firing, default=-99)  # Prometheus 2 and 3 differ at the edge.
            ],
        }


def test_promtool_accepts_the_metrics_and_sees_the_alerts_fire(require, exposition, tmp_path):
    require(shutil.which("promtool"), "promtool")
    summary = {"summary": "The workers are not keeping up with the jobs that are published."}
    behind = {"exp_labels": {"severity": "warning"}, "exp_annotations": summary}
    wavering = {
        "interval": "1m",
        "input_series": [{"series": "zmsched_published_jobs", "values": "1000 999 930 " * 9 + "0"}],
        "alert_rule_test": [
            {"alertname": "ZmschedFleetBehind", "eval_time": "25m", "exp_alerts": [behind]}
        ],
    }
    cases = {"rule_files": [str(ALERTS)], "tests": [wavering, *snapshot_cases(), *counter_cases()]}
    (tmp_path / "test.yml").write_text(json.dumps(cases))

    for command in (
        ["check", "metrics"],
        ["check", "rules", ALERTS],
        ["test", "rules", tmp_path / "test.yml"],
    ):
        run = subprocess.run(
            ["promtool", *command], input=exposition, text=True, capture_output=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
