import traceback

import pytest

from django_zmsched import job
from django_zmsched.common import tracebacks
from django_zmsched.testing import drain
from tests.support.scenes import fresh


def caught(source, filename="<handler>"):
    try:
        exec(compile(source, filename, "exec"), {"caught": caught})
    except BaseException as error:
        return error


@pytest.mark.parametrize(
    "source",
    [
        "import json; json.loads('[{')",
        "try: 1 / 0\nexcept Exception as e: raise KeyError('a') from e",
        "try: 1 / 0\nexcept Exception: raise KeyError('a')",
        "try: 1 / 0\nexcept Exception: raise KeyError('a') from None",
        "raise ExceptionGroup('both', [caught('1 / 0'), ExceptionGroup('one', [caught('x')])])",
        "e = ValueError(); e.add_note('noted'); e.__cause__ = e; raise e",
        "def again(): again()\nagain()",
        "pritn()",
        "1 +",
    ],
)
def test_the_text_is_pythons_own_also_the_second_time(source):
    for filename in ("<first>", "<first>", "<second>"):
        error = caught(source, filename)
        assert tracebacks.text_of(error) == "".join(traceback.format_exception(error))


def test_a_jobs_traceback_begins_at_its_handler(db):
    @job(attempts=1)
    def divide():
        return 1 / 0

    sent = divide.enqueue()
    drain(on_error=lambda *_: None)
    assert fresh(sent).error.splitlines()[1].endswith("in divide")
