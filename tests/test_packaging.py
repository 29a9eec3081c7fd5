"""The wheel, in a project that has nothing else."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("library", "module", "extra"),
    [
        ("celery", "contrib.celery", "celery"),
        ("opentelemetry", "contrib.opentelemetry", "opentelemetry"),
        ("sentry_sdk", "contrib.sentry", "sentry"),
        ("django_tenants", "contrib.tenants", "tenants"),
    ],
)
def test_a_feature_whose_extra_is_missing_names_it(monkeypatch, library, module, extra):
    for name in [library, *(each for each in sys.modules if each.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in [each for each in sys.modules if each.startswith(f"django_zmsched.{module}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ModuleNotFoundError, match=rf"django-zmsched\[{extra}\]"):
        __import__(f"django_zmsched.{module}")


def test_the_wheel_has_the_whole_package_and_nothing_else(tmp_path):
    if not (ROOT / "setup.cfg").exists():
        pytest.skip("this run tests a wheel, and has no source")
    clean = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*.sqlite3*")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=clean)
    # The wheel is made from the sdist, so both are tested.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (source / "django_zmsched").rglob("*") if path.is_file())
    assert packed == {path.relative_to(source).as_posix() for path in files}
    assert "django_zmsched/py.typed" in packed
