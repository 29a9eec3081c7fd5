"""Reads what operators type into the admin and `zmsched`: as it was meant, or not at all."""

from .arguments import describe_parameters, read_payload
from .dates import read_bound, read_instant, spell_bound
from .durations import read_duration
from .events import describe_event, read_event

__all__ = [
    "describe_event",
    "describe_parameters",
    "read_bound",
    "read_duration",
    "read_event",
    "read_instant",
    "read_payload",
    "spell_bound",
]
