"""One handler with typed arguments, detail and an expected error, in each place that it can run."""

import enum
import os
import time
from dataclasses import dataclass
from functools import partial

from asgiref.sync import sync_to_async

from django_zmsched import Limit, cron, job

from .tasks import note, trace, wait_for_file


class SoldOut(Exception):
    pass


class Size(enum.Enum):
    SMALL, LARGE = "s", "l"


@dataclass
class Cart:
    size: Size
    seats: set[int]


def _order(ctx, cart: Cart):
    ctx.progress(1, 2, detail={"size": cart.size.name})
    if not cart.seats:
        raise SoldOut("none left")
    return sorted(cart.seats | {0})


async def _aorder(ctx, cart: Cart):
    return _order(ctx, cart)


order = job(_order, name="order", throws=SoldOut)
atomic = job(_order, name="order.atomic", throws=SoldOut, atomic=True)
awaited = job(_aorder, name="order.async", throws=SoldOut)
apart = job(_order, name="order.isolated", throws=SoldOut, isolated=True)
apart_atomic = job(_order, name="order.isolated.atomic", throws=SoldOut, isolated=True, atomic=True)
apart_awaited = job(_aorder, name="order.isolated.async", throws=SoldOut, isolated=True)
EVERYWHERE = [order, atomic, awaited, apart, apart_atomic, apart_awaited]


@cron("0 0 13 * +FRI", runs="once-per-cluster", payload={"cart": Cart(Size.SMALL, set())})
@job(name="unlucky", throws=SoldOut)
def unlucky(ctx, cart: Cart):
    return _order(ctx, cart)


@cron("0 11 * * *", runs="once-per-cluster")
@job(name="patient")
def patient(ctx):
    ctx.receive("go")


@job(name="limited.isolated", isolated=True, limit=Limit("apart", key="{size}", running=1))
def limited(size: Size, folder):
    trace(folder, "started")
    wait_for_file(folder, "go")
    return os.getpid()


def _enqueue_each():
    return [each.enqueue(Cart(Size.LARGE, {4})).result for each in (order, atomic, awaited, apart)]


outer = job(_enqueue_each, name="outer")
outer_atomic = job(_enqueue_each, name="outer.atomic", atomic=True)
outer_apart = job(_enqueue_each, name="outer.isolated", isolated=True)


@job(name="outer.async")
async def outer_awaited():
    cart = Cart(Size.LARGE, {4})
    return [(await each.aenqueue(cart)).result for each in (order, atomic, awaited, apart)]


def _take_turn(tenant, n):
    began = time.time()
    note(f"{tenant}{n}")
    return [began, time.time()]


async def _atake_turn(tenant, n):
    return await sync_to_async(_take_turn)(tenant, n)


_tenants = partial(
    job,
    fair_by="{tenant}",
    limit=[Limit("tenant", key="{tenant}", running=2), Limit("api", running=1)],
)
turn = _tenants(_take_turn, name="turn")
turn_atomic = _tenants(_take_turn, name="turn.atomic", atomic=True)
turn_awaited = _tenants(_atake_turn, name="turn.async")
turn_apart = _tenants(_take_turn, name="turn.isolated", isolated=True)
IN_TURNS = [turn, turn_atomic, turn_awaited, turn_apart]


@job(name="reserves", priority=1)
def reserves(ctx, seat, queue):
    ctx.on_cancel("seat", turn.using(queue=queue).prepare("released ", seat))
    ctx.step("seat", lambda: note(f"taken {seat}"))
    ctx.receive("paid")
