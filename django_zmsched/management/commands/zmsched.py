import json
from argparse import Namespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import Error

from ...common import current
from ...reports import words
from ..cli import arguments
from ..cli.output import Answer, as_json, printable
from ..startup import require_tables


class Command(BaseCommand):
    help = "Look at jobs, schedules and replicas, and act on them."
    # Skip Django's system checks: a failing one must not break health probes or lock operators out.
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        arguments.add_to(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        with current.acting_as("command"), words.in_one_language():
            answer = self._answer(Namespace(**{**options, "stderr": self.stderr}))
        lines = [printable(line).rstrip() for line in answer.lines]
        if options["json"]:
            self.stdout.write(json.dumps(answer.data, indent=2, default=as_json))
        elif answer.ok:
            self.stdout.write("\n".join(lines))
        if not answer.ok:
            raise CommandError("\n".join(lines))

    def _answer(self, options: Namespace) -> Answer:
        try:
            answer: Answer = options.run(options)
        except (ValueError, OverflowError) as error:
            raise CommandError(printable(str(error)), returncode=2) from error
        except ImproperlyConfigured as error:
            raise CommandError(error) from error
        except Error as error:
            try:
                require_tables()  # If migrations are missing, this raises a clearer error.
            except Error:
                raise CommandError(f"the database cannot be reached: {error}") from error
            raise CommandError(f"the database refused: {error}") from error
        return answer
