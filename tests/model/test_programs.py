import re
import subprocess
import sys

import pytest

from . import guards, keys, shrinking, trial
from .generator import generate

PROGRAMS, AT_A_TIME = 100, 20
LATER = [pytest.param(n, marks=pytest.mark.slow) for n in range(AT_A_TIME, PROGRAMS, AT_A_TIME)]


def hold_to_the_model(seeds):
    for seed in seeds:
        verdict = trial.run(program := generate(seed))
        if verdict.breach:
            pytest.fail(shrinking.report(seed, *shrinking.shrink(program, verdict)), pytrace=False)


@pytest.mark.parametrize("first", [0, *LATER])
def test_generated_programs_keep_to_the_model(transactional_db, first):
    hold_to_the_model(range(first, first + AT_A_TIME))


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("count", [5, pytest.param(40, marks=pytest.mark.slow)])
def test_generated_programs_keep_to_the_model_by_bookmarks(transactional_db, bookmarks, count):
    hold_to_the_model(range(PROGRAMS, PROGRAMS + count))


@pytest.mark.parametrize("count", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_generated_programs_keep_to_the_model_while_encryption_changes(transactional_db, count):
    breaches = {seed: keys.run(generate(seed)).breach for seed in range(10 * count, 11 * count)}
    assert breaches == dict.fromkeys(breaches)


@pytest.mark.once
@pytest.mark.parametrize(
    ("guard", "needs", "breach"),
    [
        ("checkpoint", "meanwhile", r"after it had lost its claim"),
        ("branch", "patient", r"ran step \S+task\S+ again"),
        ("revival", "Replay", r"ended too soon"),
        ("undoing", "OnCancel", r"."),
        ("overtaking", "OnCancel", r"before its clean-ups"),
        ("debounce", "debounce", r"its limit puts"),
    ],
)
def test_the_model_notices_when_a_fix_is_taken_out(transactional_db, guard, needs, breach):
    programs = (each for each in map(generate, range(1000)) if needs in repr(each))
    with guards.without(guard):
        broken = (each for each in programs if re.search(breach, trial.run(each).breach or ""))
        program = next(broken, None)
    assert program and not trial.run(program).breach


def test_the_model_shares_no_code_with_the_product():
    program = "import sys, tests.model.generator, tests.model.bulk.reference; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "tests.model.reference.model" in modules
    assert not [each for each in modules if each.startswith("django")]
