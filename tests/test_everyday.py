from pathlib import Path

import pytest

from tests.everyday import ALL, MYSQL, PLACES, POSTGRES, SQLITE, databases_for


def test_every_place_names_a_file_or_folder_that_exists():
    root = Path(__file__).parent.parent
    assert [each for each in PLACES if not (root / each).exists()] == []


@pytest.mark.parametrize(
    ("path", "possible", "expected"),
    [
        ("tests/new/test_new.py", ALL, [SQLITE]),
        ("tests/new/test_new.py", [POSTGRES, MYSQL], [POSTGRES]),
        ("tests/store/test_new.py", ALL, [POSTGRES]),
        ("tests/store/test_new.py", [SQLITE, MYSQL], [SQLITE]),
        ("tests/store/test_engines.py", ALL, [*ALL]),
        ("tests/store/test_engines.py", [], []),
        ("../elsewhere/test_new.py", ALL, [SQLITE]),
    ],
)
def test_a_test_runs_in_its_place_or_else_where_it_can(path, possible, expected):
    assert databases_for(path, possible) == expected
