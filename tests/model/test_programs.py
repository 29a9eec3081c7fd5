import subprocess
import sys

import pytest

from . import shrinking, trial
from .generator import generate

PROGRAMS, AT_A_TIME = 100, 20


@pytest.mark.parametrize("first", range(0, PROGRAMS, AT_A_TIME))
def test_generated_programs_keep_to_the_model(transactional_db, first):
    for seed in range(first, first + AT_A_TIME):
        verdict = trial.run(program := generate(seed))
        if verdict.breach:
            pytest.fail(shrinking.report(seed, *shrinking.shrink(program, verdict)), pytrace=False)


def test_the_model_shares_no_code_with_the_product():
    program = "import sys, tests.model.generator; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "tests.model.reference.model" in modules
    assert not [each for each in modules if each.startswith("django")]
