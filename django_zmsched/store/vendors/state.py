from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["loop", "job", "schedule"]


@dataclass
class State:
    #: The kind of thread of ours that owns the connection. None for the project's own connections.
    role: Role | None = None
    lease: float = 0
    #: PostgreSQL: whether a pooler such as PgBouncer shares its session with other clients.
    behind_pooler: bool = False
    #: PostgreSQL: the names of the statements that it has prepared. None if it must prepare none.
    prepared: set[str] | None = None
    #: PostgreSQL: its thread's bookmarks. They are dropped when it connects again.
    bookmarks: dict[Any, Any] = field(default_factory=dict)
    #: MySQL: the id by which another connection can end its query.
    thread_id: int | None = None
    #: MySQL: whether its session has an idle timeout of ours, which has to be lifted again.
    limits_idling: bool = False


def state_of(connection: Any) -> State:
    if (state := getattr(connection, "zmsched", None)) is None:
        state = connection.zmsched = State()
    return state
