import subprocess
import sys

#: Django applies LOGGING before it imports any app, so this needs a process of its own.
PROGRAM = """
import logging
logging.getLogger("django_zmsched").addFilter(lambda record: print(vars(record).get("job_id")))
from django_zmsched.common.logs import logger
logger.error("a line", extra={"job_id": "7"})
"""


def test_a_filter_that_was_there_before_our_import_sees_our_fields():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "7\n"
