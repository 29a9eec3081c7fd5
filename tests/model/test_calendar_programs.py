import re

import pytest

from . import guards, shrinking
from .calendars import trial
from .calendars.language import generate


def test_generated_programs_keep_to_the_model(transactional_db):
    for seed in range(6):
        if (verdict := trial.run(program := generate(seed))).breach:
            pytest.fail(shrinking.report(seed, *trial.shrink(program, verdict)), pytrace=False)


@pytest.mark.once
@pytest.mark.parametrize(
    ("guard", "breach"), [("line", "may not be still-running"), ("end", "is no instant|counted")]
)
def test_the_model_notices_when_a_fix_is_taken_out(transactional_db, guard, breach):
    with guards.without(guard):
        programs = map(generate, range(100))
        program = next((e for e in programs if re.search(breach, trial.run(e).breach or "")), None)
    assert program and not trial.run(program).breach
