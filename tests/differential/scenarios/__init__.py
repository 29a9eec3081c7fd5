"""What is tried on each side. A scenario yields what it saw, and never says what to expect."""

from . import calls, endings, workers  # noqa: F401
from .listing import SCENARIOS

__all__ = ["SCENARIOS"]
