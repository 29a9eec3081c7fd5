from .batches import Batch
from .celery import TaskState as TaskState
from .cluster import Departure as Departure
from .cluster import Lease
from .cluster import NameSample as NameSample
from .cluster import Replica as Replica
from .cluster import Sample as Sample
from .jobs import Job
from .jobs import PausedQueue as PausedQueue
from .limits import AdmissionRequest as AdmissionRequest
from .limits import LimitKey as LimitKey
from .memos import Memo as Memo
from .schedules import Run, Schedule
from .workflows import InboxItem as InboxItem
from .workflows import Step as Step

__all__ = ["Batch", "Job", "Lease", "Run", "Schedule"]
