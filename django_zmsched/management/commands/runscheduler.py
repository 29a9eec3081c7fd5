import argparse
import gc
import os
import sys
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser

from ... import compat, conf
from ...common import pipes, processes, values
from ...declare import registry
from ...exceptions import InvalidOption
from ...execution.observers import Observers
from ...execution.runners.isolated import program
from ...runtime.monitoring import http
from ...runtime.scheduler.service import SchedulerService
from ...runtime.service import LINGER
from ...runtime.supervisor import exiting, init, parent
from ...runtime.supervisor.process import Process
from ...runtime.supervisor.stop_requests import StopRequests
from ...runtime.worker.service import WorkerService
from .. import console, startup


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


class Command(BaseCommand):
    help = "Fire schedules and run jobs. Run it in every replica."
    # Run only our checks, since Django's model checks may query a database that is not up yet.
    requires_system_checks = ["zmsched"]

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--queues", action="append", metavar="A,B", help="Serve only these queues.")
        add("--concurrency", type=_count, metavar="N", help="Jobs at a time, in each process.")
        add("--processes", type=_count, metavar="N", help="Run N processes under a supervisor.")
        add("--no-schedules", action="store_true", help="Fire no schedules.")
        add("--no-jobs", action="store_true", help="Run no jobs.")
        add("--burst", action="store_true", help="Exit once nothing is due.")
        add("--max-seconds", type=float, metavar="N", help="Stop, as on SIGTERM, after N seconds.")
        add("--max-jobs", type=_count, metavar="N", help="End a process after N jobs.")
        add("--max-memory", type=_count, metavar="MB", help="End a process that grows past this.")
        add("--http", metavar="HOST:PORT", help="Serve /livez, /readyz and /metrics.")
        add("--reload", action="store_true", help="Restart when the code changes (development).")

    def execute(self, *args: Any, **options: Any) -> Any:
        if sys.platform == "linux" and os.getpid() == 1 and compat.owns_process(self):
            init.become()
        if program.DESCRIPTORS not in os.environ:
            return super().execute(*args, **options)
        from ...execution.runners.isolated.serving import serve  # Windows cannot import it.

        # This process was started by a replica to run its isolated jobs, so do only that.
        with console.logging_here(options["verbosity"]):
            return serve(*program.inherited())

    def handle(self, *args: Any, **options: Any) -> None:
        if options["no_schedules"] and options["no_jobs"]:
            raise CommandError("--no-schedules and --no-jobs together leave nothing to do.")
        if options["max_memory"] and sys.platform == "win32":
            raise CommandError("--max-memory is not available on Windows; use --max-jobs.")
        report_to = pipes.take(parent.REPORT_TO)
        # The supervisor keeps the time for its children, which may have started long after it.
        requests = StopRequests(None if report_to else _seconds(options["max_seconds"]))
        if stop_pipe := processes.take_stdin() if report_to else pipes.take(init.STOP_PIPE):
            requests.from_parent(stop_pipe)
        try:
            with (
                requests.from_signals(),
                console.logging_here(options["verbosity"]),
                http.serving(None if report_to else options["http"]) as self._probes,
            ):
                self._run(requests, report_to, options)
        except (ImproperlyConfigured, InvalidOption) as error:
            raise CommandError(error) from None

    def _run(self, requests: StopRequests, report_to: int | None, options: dict[str, Any]) -> None:
        tasks, queues = registry.load(None), _queues(options["queues"])
        database = startup.DatabaseCheck()
        database.verify()
        if not report_to and options["verbosity"]:
            self._describe(tasks, database, queues, options)
        while options["burst"] and not database.verify():
            if requests.is_out_of_time:
                raise CommandError("The database did not answer within --max-seconds.")
            if requests.stop:
                return
            requests.wait(0.1)

        if not report_to and (options["processes"] or options["reload"]):
            command = compat.own_command_line()
            size = options["processes"] or 1
            isolated = [spec for spec in tasks.jobs.values() if spec.may_be_isolated]
            kill_after = max((spec.kill_after for spec in isolated), default=0)
            children = parent.Supervisor(
                command, size, requests, burst=options["burst"], kill_after=kill_after
            )
            self._probes.status = children.status
            children.run()
            return
        scheduler = worker = None
        if not options["no_jobs"]:
            tasks = registry.load(registry.after_set_up(tasks, isolated=False))
        if not options["no_schedules"]:
            scheduler = SchedulerService(tasks, conf.lease_store(), Observers())
        if not options["no_jobs"]:
            worker = WorkerService(
                tasks,
                Observers(),
                concurrency=options["concurrency"],
                queues=queues,
                max_jobs=options["max_jobs"],
                owns_process=compat.owns_process(self),
            )
        process = Process(
            scheduler,
            worker,
            requests,
            verify=database.verify,
            report_to=report_to,
            **{each: options[each] for each in ("burst", "reload", "max_memory")},
        )
        self._probes.status = process.status
        if compat.owns_process(self):
            gc.freeze()  # Spare the garbage collector from rescanning the loaded modules.
        process.run()
        self._exit(process, parent.RECYCLED if report_to and process.recycled else 0)

    def _describe(
        self,
        tasks: registry.Registry,
        database: startup.DatabaseCheck,
        queues: list[str] | None,
        options: dict[str, Any],
    ) -> None:
        lines: list[str] = []
        if not options["no_schedules"]:
            lines += startup.schedule_lines(tasks, database.next_instants)
        if not options["no_jobs"]:
            lines += startup.job_lines(tasks, queues, options["concurrency"])
        lines += startup.warning_lines(tasks)
        self.stdout.write("\n".join(lines))
        self.stdout.flush()

    def _exit(self, process: Process, status: int) -> None:
        if compat.owns_process(self):
            if process.abandons_handlers():
                exiting.at_once(status)
            # An aborted handler may have left behind a thread or process that never ends. So if any
            # handler was aborted, wait only briefly before forcing the exit.
            exiting.within(LINGER if process.aborted_handlers() else conf.settings().grace, status)
        if status:
            sys.exit(status)


def _seconds(given: object) -> float | None:
    try:
        return None if given is None else values.seconds(given, "--max-seconds")
    except InvalidOption as error:
        raise CommandError(error) from None


def _queues(given: str | list[str] | None) -> list[str] | None:
    if given is None:
        return None
    listed = given if isinstance(given, str) else ",".join(given)
    names = [values.queue(each, "a queue") for each in listed.split(",") if each.strip()]
    if not names:
        raise CommandError("--queues names no queue.")
    return names
