"""Programs: scripts that jobs run, and the actions of an operator."""

import re
from dataclasses import dataclass, fields, is_dataclass
from zlib import crc32

HOUR, DAY = 3600, 86400
ATTEMPTS = 3
MAX_DELAY = 4 * HOUR
ONCE, UNTIL_MENDED = "once", "until mended"
#: Stands for a result that cannot be read.
MISSING = "missing"

part = dataclass(frozen=True, repr=False)


class Part:
    def __repr__(self):
        return f"{type(self).__name__}({', '.join(_arguments(self, repr))})"


# What a script does.


@part
class Step(Part):
    """Has an effect. With `throws`, its error is its outcome, which the script may `catch`."""

    name: str
    atomic: bool = False
    slow: bool = False
    fails: str | None = None
    throws: bool = False
    catch: bool = False
    #: Actions that happen in the middle of it, the first time that it runs.
    meanwhile: tuple = ()


@part
class Raise(Part):
    """Raises between steps: an ordinary error once, or `GiveUp` until the script is mended."""

    fails: str


@part
class Sleep(Part):
    name: str
    seconds: float


@part
class Receive(Part):
    """With several names, it is `receive_any`."""

    names: tuple
    timeout: float | None = None
    catch: bool = True


@part
class Call(Part):
    """Waits for a job of each script. A failure is raised, caught or listed."""

    name: str
    scripts: tuple
    failure: str = "raised"


@part
class OnCancel(Part):
    """Keeps a clean-up under its name, or withdraws it."""

    name: str
    withdraws: bool = False


@part
class Race(Part):
    """Runs each wait as an asyncio task, and cancels the losers."""

    waits: tuple


@part
class Together(Part):
    """Runs each body as an asyncio task, and waits for all."""

    bodies: tuple
    #: Whether an error in one is raised only when all have ended.
    patient: bool = False


@part
class Loop(Part):
    times: int
    body: tuple


@part
class If(Part):
    """Chooses by all that its branch has seen so far."""

    body: tuple
    otherwise: tuple = ()


@part
class MarkDone(Part):
    """Commits an effect with `mark_done()`. It comes last, and the handler then goes on a while."""

    raises: bool = False
    meanwhile: tuple = ()


@part
class Script(Part):
    """A handler. It returns its argument and every answer that it got."""

    name: str
    body: tuple = ()
    is_async: bool = False
    #: "dedupe", "coalesce" or "debounce". The key is the script's name.
    key: str | None = None
    #: "running" or "ordered". Each has room for one job of the program.
    limit: str | None = None
    #: Whether a parent passes its own argument on, in place of 0.
    inherits: bool = False
    storable: bool = True
    #: Whether it is under one more limit, which `Resize` can give room for two jobs.
    shares: bool = False
    #: Whether its jobs have its name as their fair key.
    is_fair: bool = False

    @property
    def line(self):
        """Jobs of the same line run one at a time, in order. None for a script that has none."""
        own = f"debounce {self.name}" if self.key == "debounce" else None
        return "ordered" if self.limit == "ordered" else own


# What an operator does. An action that names a script is about the newest job of that script.


@part
class Enqueue(Part):
    script: str
    arg: int = 0
    replace: bool = False
    delay: float = 0


@part
class Batch(Part):
    scripts: tuple
    arg: int = 0


@part
class Send(Part):
    script: str
    name: str
    value: int
    #: Sends it again under the same dedupe key.
    twice: bool = False


@part
class Move(Part):
    script: str
    seconds: float


@part
class Cancel(Part):
    script: str


@part
class Replay(Part):
    script: str


@part
class RunNow(Part):
    script: str


@part
class Mend(Part):
    script: str


@part
class Resize(Part):
    """Sets the size of the limit that scripts share, or unsets it."""

    running: int | None


@part
class Pass(Part):
    seconds: float


@part
class Prune(Part):
    pass


@part
class Settle(Part):
    """Lets jobs run until none can."""


@part
class Crash(Part):
    """Kills the replica in mid-run."""


@part
class Freeze(Part):
    """Has the replica taken for dead in mid-run, while its handler goes on."""


@part
class Program(Part):
    scripts: tuple
    actions: tuple = ()

    def script(self, name):
        return next(each for each in self.scripts if each.name == name)

    def __str__(self):
        return _pretty(self, "")


def walk(body, seen, prefix=""):
    """Yields each call with a label that is unique in its job. Its answer is added to `seen`."""
    for index, op in enumerate(body):
        label = f"{prefix}{index}"
        match op:
            case Loop():
                for turn in range(op.times):
                    yield from walk(op.body, seen, f"{label}.turn{turn}.")
            case If() if digest(seen) % 2:
                yield from walk(op.body, seen, f"{label}.if.")
            case If():
                yield from walk(op.otherwise, seen, f"{label}.else.")
            case _:
                seen.append((yield label, op))


def place(script, label):
    """Tells a call from all others of the program, and is the same in each turn of a loop."""
    return script.name, re.sub(r"turn\d+", "", label)


def digest(seen):
    return crc32(repr(seen).encode()) % 9973


def effect(label, seen):
    """What a step does. It depends on every earlier answer, so that a wrong one shows."""
    return f"{label} after {digest(seen)}"


def _arguments(value, show):
    """Those with a default are named, and left out if they have it."""
    for field in fields(value):
        given, named = getattr(value, field.name), hasattr(type(value), field.name)
        if given != field.default:
            yield f"{field.name}={show(given)}" if named else show(given)


def _pretty(value, indent):
    """Python that makes the value again."""
    inner = indent + "    "
    if len(inner + repr(value)) < 90:
        return repr(value)
    if is_dataclass(value):
        name, items = type(value).__name__, _arguments(value, lambda each: _pretty(each, inner))
    else:
        name, items = "", (_pretty(each, inner) for each in value)
    return f"{name}(\n{''.join(f'{inner}{each},' + chr(10) for each in items)}{indent})"
