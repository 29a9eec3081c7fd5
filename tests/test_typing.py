import re

from mypy import api

PROGRAM = """
from typing import Any, assert_type

from django_zmsched import JobContext, Prepared, ScheduleContext, bulk_job, cron, job

@job
def bare(user_id: int, urgent: bool = False) -> str: return ""

@job(attempts=3)
def with_context(ctx: JobContext, user_id: int) -> int: return 1

@cron("@daily", runs="once-per-cluster")
@job
async def durable(ctx: JobContext, region: str = "") -> None: ...

bare.enqueue(7, urgent=True)
with_context.using(delay=5).enqueue(user_id=7)
durable.prepare("eu")
text: str = bare(7)

async def later() -> int: return 1

async def steps(ctx: JobContext) -> None:
    count: int = ctx.step("a", lambda: 1) + await ctx.astep("b", later) + await ctx.astep("c", int)
    word: str = ctx.step("a", lambda: 1)  # wrong
    word = await ctx.astep("b", later)  # wrong
    assert_type(ctx.call("c", bare.prepare(7)), str)
    assert_type(await ctx.agather("d", [bare.prepare(7)]), list[str])

@job
async def fetch(url: str) -> bytes: return b""

@job
def loose(n: int) -> Any: ...

assert_type(bare.prepare(7), Prepared[str])
assert_type(with_context.using(delay=5).prepare(7), Prepared[int])
assert_type(fetch.prepare("u"), Prepared[bytes])
assert_type(fetch.using(delay=5).prepare("u"), Prepared[bytes])
assert_type(durable.prepare(), Prepared[None])
mixed: list[Prepared] = [bare.prepare(7), fetch.prepare("u"), loose.prepare(1)]
other: Prepared[int] = bare.prepare(7)  # wrong
loose.prepare("7")  # wrong

@bulk_job(size=500, wait=1)
def record(numbers: list[int]) -> None: ...

@bulk_job
async def index(ctx: JobContext, words: list[str]) -> None: ...

record.enqueue(7), index.using(delay=5).prepare("a"), record([7])
record.enqueue([7])  # wrong
index.enqueue(7)  # wrong

bare.enqueue("7")  # wrong
bare.using(priority=1).enqueue(7, urgnt=True)  # wrong
bare.using(dedup_key="k")  # wrong
with_context.enqueue()  # wrong
with_context.prepare("7")  # wrong
with_context(7)  # wrong
durable.enqueue(region=1)  # wrong
number: int = bare(7)  # wrong
"""


def test_a_type_checker_catches_a_wrong_argument(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    (config := tmp_path / "mypy.ini").write_text("[mypy]\nstrict = true\nfollow_imports = silent")
    report = api.run(
        ["--config-file", str(config), "--cache-dir", ".mypy_cache/user", str(program)]
    )[0]
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
