import re

import pytest

from . import guards, shrinking
from .bulk import trial
from .bulk.generator import generate

SEEDS = [
    pytest.param(range(10), id="a few"),
    pytest.param(range(10, 100), id="many", marks=pytest.mark.slow),
]


def hold_to_the_model(seeds):
    for seed in seeds:
        verdict = trial.run(program := generate(seed))
        if verdict.breach:
            pytest.fail(shrinking.report(seed, *trial.shrink(program, verdict)), pytrace=False)


def assert_noticed(guard, needs, breach):
    programs = (each for each in map(generate, range(500)) if re.search(needs, repr(each)))
    with guards.without(guard):
        broken = (each for each in programs if re.search(breach, trial.run(each).breach or ""))
        program = next(broken, None)
    assert program and not trial.run(program).breach


@pytest.mark.parametrize("seeds", SEEDS)
def test_generated_programs_keep_to_the_model(transactional_db, seeds):
    hold_to_the_model(seeds)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("seeds", SEEDS)
def test_generated_programs_keep_to_the_model_by_bookmarks(transactional_db, bookmarks, seeds):
    hold_to_the_model(1000 + seed for seed in seeds)


@pytest.mark.once
@pytest.mark.parametrize(
    ("guard", "needs", "breach"),
    [
        ("halving", "raises", r"the model has \('pending', '', 0"),
        ("waiting", "wait=30", r"before it was full or had waited"),
        ("need", "keep=0.*Parent", r"Prune\(\) answered"),
    ],
)
def test_the_model_notices_when_a_guard_is_taken_out(transactional_db, guard, needs, breach):
    assert_noticed(guard, needs, breach)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("guard", "needs", "breach"),
    [
        (
            "bulk-fence",
            r"atomic=True.*meanwhile=\(Cancel",
            r"the model has None, and the product 1",
        ),
        ("stamp", "Move", r"is due, and was left"),
    ],
)
def test_the_model_notices_a_missing_fence_or_stamp(
    transactional_db, bookmarks, guard, needs, breach
):
    assert_noticed(guard, needs, breach)
