import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from http.cookiejar import CookieJar
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from tests.support.replicas import ROOT
from tests.support.waiting import until


def log_in(url, username, password):
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
    with browser.open(url) as page:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.read().decode())[1]
    form = {"username": username, "password": password, "csrfmiddlewaretoken": token}
    with browser.open(page.url, urlencode(form).encode()) as page:
        return page.read().decode()


@pytest.mark.slow
def test_three_replicas_and_the_admin_until_one_ctrl_c(tmp_path):
    log, database = tmp_path / "demo.log", tmp_path / "demo.sqlite3"
    with socket.create_server(("127.0.0.1", 0)) as taken, log.open("w") as output:
        port = taken.getsockname()[1]
        demo = subprocess.Popen(
            [sys.executable, "-m", "testproject.demo"],
            cwd=ROOT,
            env={**os.environ, "DEMO_DATABASE": str(database), "DEMO_PORT": str(port)},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            wanted = [f"[replica {n}] refreshed this replica's" for n in (1, 2, 3)] + ["] billed"]
            until(lambda: all(each in log.read_text() for each in wanted), 90, log.read_text)
            until(lambda: "page 2 of bakery" in log.read_text(), 90, log.read_text)
            assert "page 20 of megastore" not in log.read_text()
            url = re.search(r"Admin: (\S+)", log.read_text())[1]
            assert f":{port}/" not in url
            login = re.search(r"Login: (\S+) / (\S+)", log.read_text()).groups()
            assert "Replicas working: 3 of 3" in log_in(url, *login)
        finally:
            os.killpg(demo.pid, signal.SIGINT)  # As a terminal sends it.
            status = demo.wait(60)

    assert status == 0
    assert log.read_text().count("ended with status 0") == 3
    for pid in re.findall(r"started as process (\d+)", log.read_text()):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
    with closing(sqlite3.connect(database)) as link:
        periods = link.execute("SELECT period FROM billing_invoice").fetchall()
    assert len(periods) == len(set(periods)) > 0
