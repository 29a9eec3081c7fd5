"""What the driver has chosen for this run. All its processes read the same."""

import json
import os
from pathlib import Path

_given = json.loads(os.environ["DIFFERENTIAL"])
#: "celery", "adopted" with the same result backend, or "bare": adopted, and with no backend.
SIDE = _given["side"]
SESSION, REDIS, DATABASE = _given["session"], _given["redis"], _given["database"]
FOLDER = Path(_given["folder"])
