"""Processes that run one release or the other."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.support.replicas import ROOT, Fleet

OLD_RELEASE, OLD_COMMIT = "1.1", "1dbac3d"
#: The environment has this tree installed, so a process proves which one it has imported.
_ENTER = """
import os, sys
os.chdir({root!r})
sys.path.insert(0, {root!r})
import django_zmsched
assert os.path.samefile(django_zmsched.__path__[0], "django_zmsched"), django_zmsched.__path__
"""


def unpack_old(folder):
    """The last release, with its own load. False if the history does not reach it."""
    if not shutil.which("git"):
        return False
    archive = subprocess.run(["git", "archive", OLD_COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return False
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        files.extractall(folder)
    # Both get the same handlers, since a workflow passes from one release to the other.
    shutil.copy(ROOT / "tests/chaos/tasks.py", folder / "tests/chaos")
    shutil.copytree(Path(__file__).parent, folder / "tests/chaos/upgrade", dirs_exist_ok=True)
    return True


class Release(Fleet):
    def __init__(self, root, logs, database, settings):
        logs.mkdir()
        super().__init__(logs, database)
        self._enter, self._settings = _ENTER.format(root=str(root)), settings

    def manage(self, *arguments, prelude="", zmsched=None, **options):
        options = {**self._settings, **options}
        options["zmsched"] = {**self._settings["zmsched"], **(zmsched or {})}
        return super().manage(*arguments, prelude=self._enter + prelude, **options)

    def call(self, module, function, *arguments):
        """Start a function of this package in a process of its own."""
        call = f"from {__package__} import {module}; {module}.{function}(*{arguments!r})"
        return self.manage(prelude=f"import django; django.setup()\n{call}\nsys.exit()")


def succeed(process, timeout=120):
    assert process.wait(timeout) == 0, process.output
