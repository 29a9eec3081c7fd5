"""Django's settings for a database URL."""

import os
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

#: Where there is one, since waiting for the disk at each commit is much of the suite's time.
IN_MEMORY = "/dev/shm"
ENGINES = {"postgres": "postgresql", "postgresql": "postgresql", "mysql": "mysql"}


def from_url(url, label="zmsched"):
    """`label` keeps apart the test databases of runs that share a server."""
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        # A file, so that other processes can open it. Otherwise these are Django's defaults.
        folder = IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else tempfile.gettempdir()
        path = parts.path or str(Path(folder, f"{label}.sqlite3"))
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "TEST": {"NAME": path}}
    return {
        "ENGINE": f"django.db.backends.{ENGINES[parts.scheme]}",
        "NAME": parts.path.lstrip("/"),
        "USER": unquote(parts.username or ""),
        "PASSWORD": unquote(parts.password or ""),
        "HOST": parts.hostname,
        "PORT": parts.port or "",
        # As many older MySQL databases are. Our tables must not depend on the default.
        "TEST": {"NAME": f"test_{label}", "CHARSET": "latin1" if parts.scheme == "mysql" else None},
    }
