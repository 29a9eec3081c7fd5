from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from datetime import datetime

from ...reports import reading
from ...reports.jobs import STATES
from ...reports.names import ORDERS
from . import acting, explaining, rekeying, showing, timetable
from .output import Answer


def _instant(text: str) -> datetime:
    try:
        return reading.read_instant(text)
    except ValueError as error:
        raise ArgumentTypeError(error) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 100_000:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 100000")
    return int(text)


def _filters(parser: ArgumentParser) -> None:
    parser.add_argument("--state", help=f"One of {', '.join(STATES)}.")
    parser.add_argument("--name", help="The job's name.")
    parser.add_argument("--queue")
    parser.add_argument("--error", help="The type of the last error, such as ValueError.")
    parser.add_argument("--batch", metavar="ID")
    parser.add_argument("--parent", metavar="ID", help="The children of this workflow.")


def add_to(command: ArgumentParser) -> None:
    subcommands = command.add_subparsers(dest="subcommand", required=True, metavar="subcommand")

    def add(name: str, run: Callable[[Namespace], Answer], help: str) -> ArgumentParser:
        parser = subcommands.add_parser(name, help=help, description=help)
        parser.set_defaults(run=run)
        parser.add_argument("--json", action="store_true", help="Print JSON.")
        # Accept Django's own options after the subcommand too, where people tend to put them.
        for option in ("--settings", "--pythonpath"):
            parser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
        return parser

    def add_action(name: str, run: Callable[[Namespace], Answer], help: str) -> ArgumentParser:
        parser = add(name, run, help)
        parser.add_argument("target", nargs="?", help="A job's id or key.")
        parser.add_argument("--all", action="store_true", help="Every job that the filters match.")
        _filters(parser)
        return parser

    add("status", showing.status, "Say what is wrong, and show the queues and the replicas.")
    add("health", showing.health, "Exit 0 only while some replica is working.")

    parser = add("schedules", showing.schedules, "List the cluster's schedules.")
    parser.add_argument("search", nargs="?", default="", help="Part of a name.")

    parser = add("next", timetable.next_instants, "Show when a cron expression or a rule fires.")
    parser.add_argument("expression")
    parser.add_argument("--time-zone", default="UTC")
    parser.add_argument("--starts-at", metavar="DATE", help="A day or a time. A rule needs it.")
    parser.add_argument("--ends-at", metavar="DATE")
    parser.add_argument("--after", type=_instant, metavar="DATE", help="Default: now.")
    parser.add_argument("--count", type=_count, default=5)

    add("leases", showing.leases, "List the leases.")
    parser = add("release", acting.release, "Take a lease from its holder, and fence its run.")
    parser.add_argument("name")

    parser = add("limits", showing.limit_keys, "List the busiest limit keys, and the resized ones.")
    parser.add_argument("search", nargs="?", default="", help="Part of a key.")
    resize = add("set-limit", acting.set_limit, "Give one key of a limit a size of its own.")
    reset = add("unset-limit", acting.unset_limit, "Put a key back to the size in the code.")
    for parser in (resize, reset):
        parser.add_argument("limit", help="The limit's name.")
        parser.add_argument("key", nargs="?", default="", help="Such as a tenant's id.")
    resize.add_argument("--running", type=int, help="How many jobs at a time.")
    resize.add_argument("--rate", help="Such as 100/m or 5/10s.")

    parser = add("jobs", showing.jobs, "List jobs.")
    parser.add_argument("target", nargs="?", metavar="search", help="Id, key or correlation id.")
    parser.add_argument("--count", type=_count, default=50)
    _filters(parser)

    parser = add("names", showing.job_names, "Say which kinds of job are failing or slow.")
    parser.add_argument("search", nargs="?", default="", help="Part of a name.")
    parser.add_argument("--order", choices=ORDERS, default="failing", type=str.lower)

    parser = add(
        "explain", explaining.explain, "Say where a job stands, why, and how it got there."
    )
    parser.add_argument("target", help="An id, a key or a correlation id.")

    parser = add("enqueue", acting.enqueue, "Enqueue a job.")
    parser.add_argument("name")
    parser.add_argument("payload", nargs="?", default="{}", help="Arguments, as a JSON object.")
    parser.add_argument("--due-at", type=_instant, metavar="DATE")
    parser.add_argument("--dedupe-key")
    parser.add_argument("--queue")
    parser.add_argument("--priority", type=int)

    parser = add("send", acting.send, "Send an event to an unfinished job.")
    parser.add_argument("target", help="The job's id or key.")
    parser.add_argument("event", help="The event's name.")
    parser.add_argument("value", nargs="?", default="null", help="As JSON.")
    parser.add_argument("--name", help="The job's name, if several have that key.")
    parser.add_argument("--dedupe-key", help="A repeat with the same key adds nothing.")

    add_action("run", acting.run, "Run waiting jobs now, or the schedule that the target names.")
    add_action("cancel", acting.cancel, "Cancel unfinished jobs.")
    parser = add_action("move", acting.move, "Give unfinished jobs a new date.")
    parser.add_argument("--due-at", type=_instant, metavar="DATE", required=True)
    add_action("replay", acting.replay, "Revive dead jobs.")

    for name in ("pause", "resume"):
        parser = add(name, acting.pause_or_resume, f"{name.title()} a schedule or a queue.")
        either = parser.add_mutually_exclusive_group(required=True)
        either.add_argument("schedule", nargs="?")
        either.add_argument("--queue")

    add("prune", acting.prune, "Delete now what has outlived its retention.")
    add("rekey", rekeying.rekey, "Rewrite what is encrypted, or should be, under the first key.")

    parser = add("import-beat", acting.import_beat, "Take over django-celery-beat's rows.")
    parser.add_argument("--dry-run", action="store_true", help="Say what would happen.")
