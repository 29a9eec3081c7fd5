"""Has a supervisor lose patience with its stopping children after four seconds."""

from django_zmsched.runtime.supervisor.parent import Supervisor

Supervisor._patience = lambda self: 4
