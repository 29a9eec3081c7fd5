import logging
import sys
from types import SimpleNamespace

from django_zmsched.management import console


def test_every_line_is_written_in_order_and_no_caller_writes_for_ever(monkeypatch):
    writes, waited = [], []

    def log(text):
        handler.handle(logging.makeLogRecord({"msg": text}))

    def write(text):
        """Meanwhile another thread logs. If it had to wait for its turn, that is noted instead."""
        writes.append(text)
        log("meanwhile") if handler._takes_along else waited.append(text)

    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=write, flush=lambda: None))
    handler = console._Handler()
    log("first")
    assert writes[0] == "first\n" and set(writes[1:]) == {"meanwhile\n"} and len(waited) == 1
    assert not handler._unwritten
    handler.close()
