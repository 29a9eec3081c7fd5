"""A clock that has been ahead and goes back."""

from datetime import timedelta

import pytest
from django.core.management import call_command

from django_zmsched.models import Run
from tests.runtime.test_scheduler import Probe, at, step
from tests.support import scenes


@pytest.fixture
def probe(running, clock):
    return Probe(running)


def set_back(clock, seconds):
    clock._now -= timedelta(seconds=seconds)


def test_skipped_instants_fire_at_their_true_time_and_those_that_ran_do_not(probe, clock, capsys):
    scheduler = probe.replica("*/10 * * * *")
    step(clock, 1800, scheduler), step(clock, 600, scheduler)
    assert probe.fired == [at("10:30"), at("10:40")]
    set_back(clock, 2400), scheduler.shutdown()

    scheduler = probe.replica("*/10 * * * *")
    step(clock, 600, scheduler), step(clock, 600, scheduler)
    scenes.replica(schedules={"task": "f"}), call_command("zmsched", "status")
    assert "Schedule task is silent until 2026-01-14 10:50" in capsys.readouterr().out
    for _ in range(3):
        step(clock, 600, scheduler)
    assert probe.fired[2:] == [at("10:10"), at("10:20"), at("10:50")]
    assert list(Run.objects.values_list("outcome", "count")) == [("done", 1)] * 5


@pytest.mark.parametrize("runs", ["once-per-cluster", "once-per-replica"])
def test_an_interval_goes_on(probe, clock, runs):
    scheduler = probe.replica(60, runs=runs)
    step(clock, 3600, scheduler)
    set_back(clock, 3600), scheduler.shutdown(), scheduler.tick()
    step(clock, 60, scheduler), step(clock, 60, scheduler)
    assert len(probe.fired) >= 2 and probe.fired[-1] == at("10:02")
