"""What an operator types for an adopted task is read by that task's own parameters."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from django_zmsched.testing import drain
from tests.management.test_zmsched import refusal, zmsched  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.django_db


@pytest.fixture
def got(app):
    got = []

    @app.task(name="bill", bind=True, shared=False)
    def bill(self, period: datetime, amount: Decimal = 0, tags: set[str] = ()):
        got.append((period, amount, tags))

    return got


def test_values_arrive_as_celery_would_carry_them(got, zmsched):
    zmsched("enqueue", "bill", '{"period": "2027-01-01T00:00:00Z", "amount": 1.10, "tags": ["a"]}')
    zmsched("enqueue", "bill", '{"*": ["as it is"], "$options": {"priority": 3}}')
    drain()
    assert (datetime(2027, 1, 1, tzinfo=UTC), Decimal("1.10"), ["a"]) in got
    assert ("as it is", 0, ()) in got


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [('{"period": 7}', "must be datetime"), ('{"peroid": 7}', "did you mean"), ("{}", "missing")],
)
def test_a_payload_that_would_fail_is_refused(got, refusal, typed, complaint):
    said = refusal("enqueue", "bill", typed)[1]
    assert complaint in said and "takes period: datetime, amount: Decimal (optional)" in said
