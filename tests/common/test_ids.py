import time
from uuid import RFC_4122, UUID

from django_zmsched.common import ids


def test_ids_are_version_7_uuids_that_begin_with_the_time_and_ascend():
    began = time.time_ns() // 1_000_000
    made = [ids.new() for _ in range(5000)]
    assert made == sorted(set(made))
    assert {(UUID(each).version, UUID(each).variant) for each in made} == {(7, RFC_4122)}
    assert began <= int(made[0][:12], 16) < began + 60_000
