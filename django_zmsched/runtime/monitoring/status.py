"""How a process is doing, as it tells its supervisor or an HTTP probe."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from ...common import pipes
from ..meter import Meter

#: A process lists this in `Status.unready` to ask its supervisor not to kill it during a shutdown.
FINISHING = "it is finishing a job that must not be rerun"


@dataclass(frozen=True)
class Status:
    #: A message for each thing that is stuck in the process. Any of them makes /livez fail.
    stalls: list[str] = field(default_factory=list)
    #: The reasons for which the process is not taking work, if any.
    unready: list[str] = field(default_factory=list)
    #: Whether the process is finishing its work in order to be replaced.
    retiring: bool = False
    meter: dict[str, Any] = field(default_factory=lambda: Meter().snapshot())

    def send(self, pipe: int) -> None:
        line = json.dumps(asdict(self)).encode() + b"\n"
        while line:
            line = line[os.write(pipe, line) :]

    @classmethod
    def received(cls, pipe: int) -> Iterator[Self]:
        """Yield each status that arrives whole, until the pipe closes."""
        unfinished = b""
        for chunk in pipes.chunks(pipe):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            yield from (cls(**json.loads(line)) for line in lines)
