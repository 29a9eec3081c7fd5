"""`python -m tests.bench.trials module.function ARGUMENTS RESULT_FILE`, both in JSON."""

import json
import sys
from importlib import import_module
from pathlib import Path

import django
from django.conf import settings

name, arguments, result_file = sys.argv[1:]
module, function = name.split(".")

django.setup()
system = import_module(f"tests.bench.systems.{settings.SYSTEM.replace('-', '_')}").Adapter()
trial = getattr(import_module(f"tests.bench.trials.{module}"), function)
Path(result_file).write_text(json.dumps(trial(system, **json.loads(arguments))))
