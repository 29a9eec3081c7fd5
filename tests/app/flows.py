"""Workflows that real processes can discover."""

import asyncio
import os
import signal

from django.db import transaction

from django_zmsched import job

from .tasks import note, record, trace, wait_for_file


def _die_once(folder, where, wanted):
    if where == wanted and not os.path.exists(f"{folder}/died"):
        trace(folder, "died")
        os.kill(os.getpid(), signal.SIGKILL)


@job(name="killed")
def killed(ctx, folder, at):
    for n in range(2):
        _die_once(folder, f"before {n}", at)
        ctx.step(
            "s", lambda n=n: (note(f"{at}: {n}"), _die_once(folder, f"in {n}", at)), atomic=True
        )
    _die_once(folder, "after", at)


@job(name="frozen")
def frozen(ctx, folder):
    ctx.step(
        "s", lambda: (note("s"), trace(folder, "started"), wait_for_file(folder, "go")), atomic=True
    )


@job(name="family")
def family(ctx, key):
    ctx.step("first", lambda: note(f"{key} first"), atomic=True)
    ctx.sleep("pause", 0.05)
    results = ctx.gather("all", [record.prepare(f"{key} {n}") for n in range(2)])
    return [*results, ctx.receive("answer")]


@job(name="family.async")
async def family_async(ctx, key):
    await ctx.astep("first", lambda: note(f"{key} first"), atomic=True)
    await ctx.asleep("pause", 0.05)
    results = await ctx.agather("all", [record.prepare(f"{key} {n}") for n in range(2)])
    return [*results, await ctx.areceive("answer")]


@job(name="races")
def races(ctx):
    try:
        branch = ctx.receive("answer", timeout=0.3)
    except TimeoutError:
        branch = "lapsed"
    note(ctx.job_id.hex, branch)
    ctx.sleep("pause", 0.05)
    return branch if branch != "lapsed" else [branch, ctx.receive("answer")]


@job(name="progresses", isolated=True, attempts=2, backoff=lambda attempt: 0)
def progresses(ctx):
    """Dies once in each of three steps."""
    return [ctx.step("s", lambda: ctx.attempt > 1 or os._exit(1)) for _ in range(3)]


@job(name="dies after its marker")
def dies_after_its_marker(ctx):
    with transaction.atomic():
        ctx.mark_done()
    os.kill(os.getpid(), signal.SIGKILL)


@job(name="asks")
def asks(ctx):
    return ctx.call("child", dies_after_its_marker.prepare())


@job(name="decides")
async def decides(ctx):
    async def bill(who):
        await ctx.astep("look-up", lambda: asyncio.sleep(0.05 * (who == "a")))
        return await ctx.astep("charge", lambda: note(f"{ctx.job_id} {who}") or who, atomic=True)

    waits = [asyncio.create_task(ctx.areceive(name)) for name in ("approve", "reject")]
    billed = await asyncio.gather(bill("a"), bill("b"))
    [winner], _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for each in waits:
        each.cancel()
    await ctx.asleep("pause", 0.05)
    return [*billed, winner.result()]
