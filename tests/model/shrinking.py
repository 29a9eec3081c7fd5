"""Makes a failing program small, and tells of it."""

import re
from dataclasses import MISSING, fields, is_dataclass, replace

from . import trial
from .language import Call, Enqueue, If, Loop, Program, Race, Receive, Together


def report(seed, program, verdict):
    moves = [" ".join(map(str, m)) if m[0] != "rest" else "rest" for m in verdict.moves[-40:]]
    return f"Seed {seed}: {verdict.breach}\n\n{program}\n\nThe last moves: {'; '.join(moves)}"


def shrink(program, verdict):
    """Returns the smallest program found that breaks the same kind of promise, and its verdict."""
    while True:
        size = len(repr(program))
        for n, _ in reversed([*enumerate(_smaller(program))]):
            smaller = next((each for i, each in enumerate(_smaller(program)) if i == n), None)
            if (
                smaller
                and _is_whole(smaller)
                and kind(found := trial.run(smaller)) == kind(verdict)
            ):
                program, verdict = smaller, found
        if len(repr(program)) == size:
            return program, verdict


def kind(verdict):
    """The breach without its particulars."""
    if verdict.breach and "the model has" in verdict.breach:
        return "the jobs or their effects differ"
    return verdict.breach and re.sub(r"\w+#\d+|\d[\w.]*|\[.*\]|\(.*\)", "_", verdict.breach)


def _smaller(value):
    """Each value that lacks one item or one option of this one. The boldest cuts come last."""
    if isinstance(value, tuple):
        for n, item in enumerate(value):
            yield from ((*value[:n], each, *value[n + 1 :]) for each in _smaller(item))
            if isinstance(item, Loop | If):
                yield (*value[:n], *item.body, *value[n + 1 :])
            yield value[:n] + value[n + 1 :]
    elif is_dataclass(value):
        for field in fields(value):
            given = getattr(value, field.name)
            yield from (replace(value, **{field.name: each}) for each in _smaller(given))
            if field.default is not MISSING and given != field.default:
                yield replace(value, **{field.name: field.default})


def _parts(value):
    if is_dataclass(value):
        yield value
        value = tuple(getattr(value, field.name) for field in fields(value))
    for each in value if isinstance(value, tuple) else ():
        yield from _parts(each)


def _is_whole(program):
    scripts = {each.name: each for each in program.scripts}
    for part in _parts(program):
        named = [part.script] if hasattr(part, "script") and not isinstance(part, Program) else []
        named += [] if isinstance(part, Program) else getattr(part, "scripts", ())
        if not scripts.keys() >= set(named):
            return False
        match part:
            case Call(scripts=()) | Race(waits=()) | Receive(names=()) | Together(bodies=()):
                return False
            case Enqueue(replace=True) if scripts[part.script].key != "dedupe":
                return False
    forks = (s for s in program.scripts for p in _parts(s) if isinstance(p, Race | Together))
    return all(script.is_async for script in forks)
