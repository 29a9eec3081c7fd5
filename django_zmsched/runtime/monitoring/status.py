"""How a process is doing, as it tells its supervisor or an HTTP probe."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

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

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))
