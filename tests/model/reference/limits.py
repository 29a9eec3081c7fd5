"""Who is kept from running by whom."""


def in_the_way(queue, job):
    """The jobs that some limit puts before this one."""
    running = [each for each in queue.unfinished() if each.state == "running" and each is not job]
    found = ahead_in_line(queue, job)
    if job.script.limit == "running":
        found += [each for each in running if each.script.limit == "running"]
    sharing = [each for each in running if each.script.shares]
    return found + sharing if job.script.shares and len(sharing) >= queue.shared_size else found


def ahead_in_line(queue, job):
    """The jobs that an ordered limit or a debounce key puts before this one."""
    if not job.script.line or job.holds_line:
        return []
    others = [e for e in queue.unfinished() if e.script.line == job.script.line and e is not job]
    return [each for each in others if each.holds_line or _is_ahead(queue, each, job)]


def _is_ahead(queue, one, other):
    known = one.place is not None and other.place is not None
    return known and one.place < other.place and one.due <= queue.now


def on_a_cycle(queue, job):
    """Whether the job waits for itself, by way of children and ordered limits."""
    reached, frontier = set(), [job]
    while frontier:
        found = set(_waited_for(queue, frontier.pop())) - reached
        reached |= found
        frontier += found
    return job in reached


def _waited_for(queue, job):
    return [each for each in [*job.awaited, *ahead_in_line(queue, job)] if not each.finished]


def deadlocked(queue):
    """The jobs on a cycle that no event, date or other job can ever let go on."""
    stuck = {job for job in queue.unfinished() if job.state == "pending" and job.due <= queue.now}

    def is_stuck(job):
        if job.suspended:
            return all(stuck.intersection(wait.children) for wait in job.waits)
        return stuck.intersection(ahead_in_line(queue, job))

    while free := {job for job in stuck if not is_stuck(job)}:
        stuck -= free
    return [job for job in queue.unfinished() if job in stuck and on_a_cycle(queue, job)]
