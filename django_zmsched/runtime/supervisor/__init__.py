"""The processes of `runscheduler`: a replica, and the parent that keeps several alive."""
