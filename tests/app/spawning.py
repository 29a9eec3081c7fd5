"""Jobs that use processes and threads. Only processes that name this module know them."""

import asyncio
import multiprocessing
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django_zmsched import job

from .tasks import trace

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
