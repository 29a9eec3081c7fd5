"""Jobs that use processes and threads. Only processes that name this module know them."""

import asyncio
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django_zmsched import enqueue_many, job

from .tasks import record, trace

fork = multiprocessing.get_context("fork")


@job(name="pools", attempts=1)
def pools():
    for _ in range(10):
        with fork.Pool(2) as pool:
            squares = pool.map(abs, [-1, -2])
            pool.apply_async(time.sleep, [600])
    return squares


@job(name="terminates", attempts=1)
def terminates():
    children = []
    for _ in range(20):
        children.append(child := fork.Process(target=time.sleep, args=[600]))
        child.start(), child.terminate(), child.join(10)
    return list({child.exitcode for child in children})


@job(name="reads.stdin", attempts=1)
def reads_stdin():
    return subprocess.run(["cat"], capture_output=True, text=True).stdout


@job(name="leaves.orphans", attempts=1)
def leaves_orphans():
    """Return the statuses of children that had long been dead when the handler asked for them."""
    # The children of a thread that has ended look just like orphans.
    with ThreadPoolExecutor() as executor:
        plain = executor.submit(subprocess.Popen, ["sh", "-c", "exit 3"]).result()
    (forked := fork.Process(target=os._exit, args=[4])).start()
    for child in (plain, forked):
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    for _ in range(5):
        orphan = int(subprocess.check_output("sleep 0.01 & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
    forked.join()
    return [plain.wait(), forked.exitcode]


@job(name="reads.environment", attempts=1)
def reads_environment(name):
    return os.environ.get(name)


@job(name="spools", attempts=1)
def spools(ctx):
    """Pass more through each kind of spool than it would keep in memory."""
    large = "x" * 500_000
    later = record.using(delay=600)
    keyed = (later.using(dedupe_key=str(n)).prepare(large) for n in range(12))
    stored = ctx.step("keyed", lambda: enqueue_many(keyed))
    return [stored, len(ctx.gather("all", [measures.prepare(large) for _ in range(12)]))]


@job(name="measures")
def measures(text):
    return len(text)


def endless(folder):
    trace(folder, "started")
    time.sleep(600)


@job(name="waits.executor")
def waits_on_an_executor(folder):
    with ThreadPoolExecutor() as executor:
        executor.submit(endless, folder).result()


@job(name="awaits.thread")
async def awaits_a_thread(folder):
    await asyncio.to_thread(endless, folder)


@job(name="leaves.thread")
def leaves_a_thread(folder):
    threading.Thread(target=endless, args=[folder], daemon=False).start()


@job(name="waits.process")
def waits_on_a_process(folder):
    child = fork.Process(target=endless, args=[folder])
    child.start(), child.join()
