from .batches import Batch
from .celery import TaskState as TaskState
from .cluster import Departure as Departure
from .cluster import Lease
from .cluster import NameSample as NameSample
from .cluster import Replica as Replica
from .cluster import Sample as Sample
from .jobs import Job
from .limits import AdmissionRequest as AdmissionRequest
from .limits import LimitKey as LimitKey
from .limits import LimitSize as LimitSize
from .limits import LimitUser as LimitUser
from .memos import Memo as Memo
from .queues import Arrival as Arrival
from .queues import PausedQueue as PausedQueue
from .schedules import Run, Schedule
from .workflows import InboxItem as InboxItem
from .workflows import Step as Step

__all__ = ["Batch", "Job", "Lease", "Run", "Schedule"]
