import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_zmsched.runtime.meter import BOUNDS, Meter


@settings(derandomize=True)
@given(st.lists(st.sampled_from(BOUNDS) | st.floats(-1, 1) | st.floats(0, 200_000)))
def test_a_value_counts_under_the_first_bound_that_it_does_not_pass(values):
    meter = Meter()
    meter.observe("run", seconds=values)
    [[_, [*buckets, total]]] = meter.snapshot()["histograms"]
    places = [sum(value > bound for bound in BOUNDS) for value in values]
    assert buckets == [places.count(place) for place in range(len(BOUNDS) + 1)]
    assert total == pytest.approx(sum(max(value, 0) for value in values))
