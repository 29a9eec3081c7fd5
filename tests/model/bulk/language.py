"""What a program is made of. Each item and each parent has a number, which names its job."""

from dataclasses import dataclass
from pprint import pformat

BACKOFF = 10
#: An item with one of these flaws gets an exception for its entry in the list of results.
FAILS, FAILS_ONCE, GIVES_UP = "fails", "fails once", "gives up"
#: An item with one of these makes its whole call raise.
RAISES, RAISES_ONCE, ABANDONS = "raises", "raises once", "abandons"
#: An item with this flaw kills the process that runs it.
KILLS = "kills"


@dataclass(frozen=True)
class Declaration:
    """The options of the bulk job. Parents have its `keep` too."""

    size: int
    wait: int = 0
    is_grouped: bool = False
    atomic: bool = False
    attempts: int = 1
    keep: int | None = None
    dedupe_for: int = 0


@dataclass(frozen=True)
class Item:
    n: int
    group: int = 0
    #: It goes into the job's metadata, as middleware would put it there.
    tenant: int = 0
    key: str | None = None
    delay: int = 0
    priority: int = 0
    flaw: str | None = None
    #: What happens in the middle of the first call that has this item.
    meanwhile: tuple = ()


@dataclass(frozen=True)
class Enqueue:
    item: Item
    replace: bool = False


@dataclass(frozen=True)
class Parent:
    """A workflow that calls or gathers the items, and then sleeps for `lingers` seconds."""

    n: int
    items: tuple
    lingers: int = 0


@dataclass(frozen=True)
class Batch:
    n: int
    items: tuple


@dataclass(frozen=True)
class Cancel:
    n: int


@dataclass(frozen=True)
class Move:
    n: int
    seconds: int = 0


@dataclass(frozen=True)
class Replay:
    n: int


@dataclass(frozen=True)
class Pass:
    seconds: int


@dataclass(frozen=True)
class Mend:
    """From now on, no item has a flaw."""


@dataclass(frozen=True)
class Prune:
    pass


@dataclass(frozen=True)
class Settle:
    """A worker runs until it finds nothing to do."""


@dataclass(frozen=True)
class Crash:
    """The process dies in a call: before the handler's writes if `early`, or else after them."""

    early: bool = False


@dataclass(frozen=True)
class Freeze:
    """The call's items are taken back as if its replica had died, and its handler goes on."""


@dataclass(frozen=True)
class Program:
    job: Declaration
    actions: tuple

    def __str__(self):
        return "\n".join(pformat(each, width=160) for each in (self.job, *self.actions))


def result_for(n):
    return f"result {n}"
