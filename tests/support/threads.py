import threading
from concurrent.futures import Future
from contextlib import contextmanager

from django.db import connections, transaction


def in_thread(function, *args):
    """Call it with a database connection of its own. Returns a future."""
    future = Future()

    def call():
        try:
            result = function(*args)
        except BaseException as error:
            connections.close_all()
            future.set_exception(error)
        else:
            connections.close_all()
            future.set_result(result)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextmanager
def uncommitted(function, *, commit=True):
    """Another caller has done this in a transaction, which stays open during the block."""
    done, end = Future(), threading.Event()

    def call():
        with transaction.atomic():
            done.set_result(function())
            end.wait(60)
            transaction.set_rollback(not commit)

    caller = in_thread(call)
    caller.add_done_callback(lambda _: done.done() or done.set_exception(caller.exception()))
    try:
        yield done.result(60)
    finally:
        end.set()
        caller.result(60)
