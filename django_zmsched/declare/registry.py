"""Collects declarations into jobs and schedules, and lists what is wrong with them."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import module_has_submodule

from .. import compat, conf, encryption
from ..common import values
from ..common.logs import logger
from . import adapters, djangotasks, jobspec, origins, results, schedulespec
from .handlers import Handler
from .jobspec import DeclaredJob, JobSpec, dotted_path
from .limits import LimitSpec
from .origins import Origin
from .schedulespec import MARK, Declaration, ScheduleSpec


class Registry:
    """Holds the jobs and schedules that some modules, classes, instances and functions declare."""

    def __init__(self, tasks: Iterable[object]) -> None:
        #: Each job is listed under its name and under each alias.
        self.jobs: dict[str, JobSpec] = {}
        self.schedules: dict[str, ScheduleSpec] = {}
        self.limits: dict[str, LimitSpec] = {}
        self.problems: list[str] = []
        #: Each warning names a feature of another library, such as Celery, that is not honoured.
        self.warnings: list[str] = []
        #: The declarations and modules found. `undiscovered` uses them to warn of any we missed.
        self.origins: set[Origin | None] = set()
        self.modules: set[str] = set()
        self._seen: dict[int, object] = {}
        self._names: Counter[tuple[str, str]] = Counter()
        self._wrapped: list[DeclaredJob] = []
        for task in tasks:
            if isinstance(task, ModuleType):
                self._read_module(task)
            elif not self._add(task):
                self.problems.append(f"{task!r} declares no @job, @cron, @interval or @rrule")
        self.problems += [
            f"{name}: {uses} {kind}s have this name or alias; give each its own name="
            for (kind, name), uses in self._names.items()
            if uses > 1
        ]
        self.problems += [
            f"{job.name}: a decorator over @job hides the job; put it below @job"
            for job in self._wrapped
            if job not in self
        ]

    def __contains__(self, declared: object) -> bool:
        return id(declared) in self._seen

    def __iter__(self) -> Iterator[object]:
        return iter(self._seen.values())

    def _read_module(self, module: ModuleType) -> None:
        self.modules.add(module.__name__)
        for found in list(vars(module).values()):
            # Use type(), since isinstance() would evaluate a lazy object, which might run a query.
            if issubclass(type(found), type):
                if not inspect.isabstract(found) and not found.__name__.startswith("_"):
                    self._add(found)
            elif issubclass(type(found), FunctionType | DeclaredJob) or _wraps_schedule(found):
                self._add(found)
            elif djangotasks.function_of(found):
                self._add_django_task(found)

    def _add_django_task(self, task: Any) -> bool:
        if job := djangotasks.job_of(task):
            return self._add(job)
        if _own(task.func):
            self.problems.append(
                f"{task.module_path}: a schedule over @task needs "
                "django_zmsched.backend.ZmschedBackend in TASKS, under any alias"
            )
        return False

    def _add(self, task: Any) -> bool:
        """Add the job or schedules that `task` declares, and return whether it declares any."""
        if task in self:
            return True
        if djangotasks.function_of(task):
            return self._add_django_task(task)
        if inspect.isfunction(task) and _is_job(inner := inspect.unwrap(task, stop=_is_job)):
            self._wrapped.append(inner)
        if isinstance(task, DeclaredJob):
            self._seen[id(task)] = task
            self._add_job(task)
        elif declarations := [] if inspect.isclass(task) else _own(task):
            self._seen[id(task)] = task
            name = dotted_path(task)
            self._add_schedules(declarations, name, self._handler(name, task), None)
        elif not inspect.isroutine(task) and self._add_class(task):
            self._seen[id(task)] = task
        return task in self

    def _add_job(self, declared: DeclaredJob) -> None:
        spec, problems = jobspec.read(declared)
        self.origins.add(jobspec.origin_of(declared))
        self.problems += problems
        self._names["job", declared.name] += 1
        self._add_schedules(_own(declared), declared.name, spec, None)
        if spec is None:
            return
        self._names.update(("job", alias) for alias in spec.aliases)
        self.jobs |= dict.fromkeys(spec.names, spec)
        for limit in spec.limits:
            if self.limits.setdefault(limit.name, limit) != limit:
                self.problems.append(
                    f"{spec.name}: two different limits are named {limit.name!r}; "
                    "share one Limit, or rename one"
                )
        if spec.on_failure:
            self._add(spec.on_failure)

    def _add_class(self, task: Any) -> bool:
        cls = task if inspect.isclass(task) else type(task)
        path = dotted_path(cls)
        declared = _declared_on(cls)
        # Mark the base classes' schedules as found, so that overriding one causes no warning.
        for base in cls.__mro__:
            self.origins.update(each.origin for _, own in _declared_in(base) for each in own)
        # @job on a method is an error. A job defined elsewhere and only assigned here is allowed.
        jobs = [
            name
            for name, each in vars(cls).items()
            if _is_job(each) and dotted_path(jobspec.function_of(each)) == f"{path}.{name}"
        ]
        self.problems += [f"{path}.{name}: @job goes on a function, not a method" for name in jobs]
        if declared and task is cls:
            try:
                compat.signature(cls).bind()
            except TypeError as error:
                self.problems.append(f"{path}: a task class is made without arguments ({error})")
        # The instance is made on first use, so that `check` and web processes run no constructor.
        instance = cache(cls if task is cls else lambda: task)
        for attribute, declarations in declared.items():
            name, method = (f"{path}.{attribute}", attribute) if attribute else (path, "run")
            handler = None
            if callable(function := getattr(cls, method, None)):
                static = inspect.getattr_static(cls, method)
                unbound = not isinstance(static, staticmethod | classmethod)
                handler = self._handler(name, function, unbound=unbound)
            else:
                self.problems.append(f"{name}: the class needs a {method}() method")
            self._add_schedules(declarations, name, handler, partial(_bound, instance, method))
        return bool(declared or jobs)

    def _handler(self, name: str, function: Any, *, unbound: bool = False) -> Handler | None:
        try:
            return Handler.of(function, unbound=unbound)
        except ValueError as error:
            self.problems.append(f"{name}: {error}")
            return None

    def _add_schedules(
        self,
        declarations: Iterable[Declaration],
        path: str,
        target: JobSpec | Handler | None,
        bind: Callable[[], Callable[..., Any]] | None,
    ) -> None:
        for declaration in declarations:
            self.origins.add(declaration.origin)
            given = declaration.options.get("name")
            name = (isinstance(given, str) and given.strip()) or path
            problems = [] if given or len(name) <= 200 else ["its path is too long; give it a name"]
            spec = schedulespec.read(declaration, name, target, bind, problems)
            self.problems += [f"{name}: {problem}" for problem in problems]
            self._names["schedule", name] += 1
            if spec:
                self._names.update(("schedule", alias) for alias in spec.aliases)
                self.schedules[name] = spec

    def job_named(self, name: str) -> JobSpec:
        if name not in self.jobs:
            raise values.unknown("job", name, sorted(self.jobs) or ["none, as no job is declared"])
        return self.jobs[name]


def _is_job(found: object) -> bool:
    return issubclass(type(found), DeclaredJob)


def _bound(instance: Callable[[], object], method: str) -> Any:
    return getattr(instance(), method)


def _own(target: object) -> list[Declaration]:
    """Return the schedules declared on this very object, without those that it inherits."""
    if isinstance(target, staticmethod | classmethod):
        return [*vars(target).get(MARK, ()), *_own(target.__func__)]
    return list(getattr(target, "__dict__", {}).get(MARK, ()))


def _wraps_schedule(found: object) -> bool:
    """Whether this object, such as a `functools.cache` wrapper, has schedules declared on it."""
    return inspect.getattr_static(found, MARK, None) is not None and MARK in vars(found)


def _declared_on(cls: type) -> dict[str, list[Declaration]]:
    """Map the name of each method of the class to the schedules declared on it.

    Schedules declared on the class itself are under "". A subclass's declarations replace those of
    its bases.
    """
    declared = {}
    for base in reversed(cls.__mro__):
        for attribute, declarations in _declared_in(base):
            declared[attribute] = declarations
            if attribute == "run" and not _own(base):
                declared.pop("", None)
    return declared


def _declared_in(cls: type) -> Iterator[tuple[str, list[Declaration]]]:
    if declarations := _own(cls):
        yield "", declarations
    for attribute, member in vars(cls).items():
        is_method = issubclass(type(member), FunctionType | staticmethod | classmethod)
        if is_method and (declarations := _own(member)):
            yield attribute, declarations


def module_paths(entry: str) -> list[str]:
    """Return the module paths that an entry of the MODULES setting stands for.

    An entry such as "tasks" means that module in every installed app that has one. A dotted entry
    that no app has is taken as a full path.
    """
    within = [a.name for a in apps.get_app_configs() if module_has_submodule(a.module, entry)]
    return [f"{app}.{entry}" for app in within] or ([entry] if "." in entry else [])


def _with_submodules(path: str, problems: list[str]) -> Iterator[ModuleType]:
    try:
        module = import_module(path)
    except ImportError as error:
        problems.append(
            f"{path} cannot be imported: {error}. If it is another package's, name your own "
            "modules in full instead, as in ZMSCHED = {'MODULES': ['shop.tasks']}"
        )
        return
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if found.name != "__main__":
            yield from _with_submodules(f"{path}.{found.name}", problems)


def discover(also: Iterable[object] = (), *, thorough: bool = True) -> Registry:
    problems: list[str] = []
    warnings: list[str] = []
    paths = [path for entry in conf.settings().modules for path in module_paths(entry)]
    with origins.discovering():
        modules = [module for path in paths for module in _with_submodules(path, problems)]
        declared = (each.declarations(warnings, thorough=thorough) for each in adapters.libraries)
        foreign = [*chain.from_iterable(declared)]
    found = Registry([*modules, *foreign, *also])
    found.problems += problems
    found.warnings += warnings
    return found


#: The project's cached registry, for looking jobs up by name. A scheduler builds its own.
project = conf.cached(partial(discover, thorough=False))
#: Jobs that this process has enqueued but that no module in the MODULES setting declares, by name.
outsiders: dict[str, DeclaredJob] = {}


def expect(job: DeclaredJob) -> None:
    """Warn once if the job is not in a module that replicas search, as it would never run."""
    if job in project() or outsiders.get(job.name) is job:
        return
    outsiders[job.name] = job
    if job.name not in project().jobs:
        logger.warning(
            "Job %s will wait unhandled, because no replica can discover it. "
            "Import it from %s in %s.",
            job.name,
            jobspec.function_of(job).__module__,
            " or ".join(
                entry if "." in entry else f"the {entry} module of an installed app"
                for entry in conf.settings().modules
            ),
        )


def spec_named(name: str) -> JobSpec | None:
    """Return the project's job of this name, or else one that this process has enqueued."""
    outsider = outsiders.get(name)
    return project().jobs.get(name) or (jobspec.spec_of(outsider) if outsider else None)


def read_result(name: str, text: str | None) -> Any:
    """Decode a job's result, converting it by its handler's annotation if this process has one."""
    text = encryption.decrypt(text)
    spec = spec_named(name) if results.is_typed(text) else None
    return results.load(spec.handler if spec else None, text)


def setting_problems() -> list[str]:
    problems = conf.read()[1] + jobspec.defaults()[1]
    return problems if django_settings.USE_TZ else [*problems, NEEDS_USE_TZ]


NEEDS_USE_TZ = (
    "USE_TZ must be True: without it Django stores local times, which name two instants "
    "when the clocks go back"
)


def after_set_up(found: Registry, *, isolated: bool) -> Registry:
    """Run the worker set-up of libraries such as Celery, and discover again: it may add jobs."""
    for library in adapters.libraries:
        library.worker_initializes(isolated=isolated)
    return discover() if adapters.libraries else found


def load(tasks: Iterable[object] | Registry | None) -> Registry:
    """Return the registry of `tasks`, or of the installed apps. Raise if it has any problem."""
    if tasks is None:
        tasks = discover()
    elif not isinstance(tasks, Iterable):
        tasks = [tasks]
    registry = tasks if isinstance(tasks, Registry) else Registry(tasks)
    if problems := setting_problems() + registry.problems:
        raise ImproperlyConfigured("\n".join(problems))
    return registry
