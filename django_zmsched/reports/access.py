"""Says who may open which admin pages, so that nobody is offered a link that they cannot follow."""

from typing import Any


def may_see(user: Any, model: str) -> bool:
    return any(user.has_perm(f"django_zmsched.{verb}_{model}") for verb in ("view", "change"))
