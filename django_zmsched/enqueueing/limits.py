"""Defines `Limit`. The store is imported late, as Django may not be set up."""

from uuid import UUID

from ..declare import limits


class Limit(limits.DeclaredLimit):
    """Bounds how many jobs run or start, cluster-wide and per key. Several jobs may share it."""

    def set(
        self, key: str | int | UUID, *, running: int | None = None, rate: str | None = None
    ) -> None:
        """Give one key a size of its own, in the caller's transaction.

        It replaces an earlier call's size. An option that is left out is as the code has it.
        """
        from ..store.limits import sizes

        limit = limits.read(self, "limit")
        sizes.store(limit, sizes.limit_key(limit, key), running, rate)

    def unset(self, key: str | int | UUID) -> bool:
        """Put a key back to the size in the code. Returns False if it had no other."""
        from ..store.limits import sizes

        return sizes.remove(sizes.limit_key(limits.read(self, "limit"), key))
