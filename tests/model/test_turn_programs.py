import re

import pytest

from . import guards, shrinking
from .turns import trial
from .turns.language import generate


def hold_to_the_model(seeds):
    for seed in seeds:
        if (verdict := trial.run(program := generate(seed))).breach:
            pytest.fail(shrinking.report(seed, *trial.shrink(program, verdict)), pytrace=False)


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 16), marks=pytest.mark.slow)])
def test_generated_programs_keep_to_the_model(transactional_db, seeds):
    hold_to_the_model(seeds)


@pytest.mark.only("postgresql")
def test_generated_programs_keep_to_the_model_by_bookmarks(transactional_db, bookmarks):
    hold_to_the_model(range(16, 24))


@pytest.mark.once
@pytest.mark.parametrize(
    ("guard", "breach"),
    [
        ("ring", "had turns while"),
        ("teams", "had turns while"),
        ("users", "was full"),
        ("marks", "idles"),
    ],
)
def test_the_model_notices_when_a_fix_is_taken_out(transactional_db, guard, breach):
    with guards.without(guard):
        programs = map(generate, range(100))
        program = next((e for e in programs if re.search(breach, trial.run(e).breach or "")), None)
    assert program and not trial.run(program).breach
