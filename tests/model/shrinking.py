"""Makes a failing program small, and tells of it."""

import re
import time
from dataclasses import MISSING, fields, is_dataclass, replace

from . import trial
from .language import Batch, Call, Enqueue, If, Loop, Race, Receive, Together


def report(seed, program, verdict):
    moves = [" ".join(map(str, m)) if m[0] != "rest" else "rest" for m in verdict.moves[-40:]]
    return f"Seed {seed}: {verdict.breach}\n\n{program}\n\nThe last moves: {'; '.join(moves)}"


def shrink(program, verdict, seconds=60, *, run=trial.run, is_whole=None):
    """Returns the smallest program found that breaks the same kind of promise, and its verdict."""
    is_whole = is_whole or _is_whole
    deadline, refuted = time.monotonic() + seconds, set()
    while True:
        for cut, smaller in sorted(_cuts(program), key=lambda each: len(repr(each[1]))):
            if time.monotonic() > deadline:
                return program, verdict
            if cut in refuted or not is_whole(smaller):
                continue
            if kind(found := run(smaller)) == kind(verdict):
                program, verdict = smaller, found
                break
            refuted.add(cut)
        else:
            return program, verdict


def kind(verdict):
    """The breach without its particulars."""
    if verdict.breach and "the model has" in verdict.breach:
        return "the jobs or their effects differ"
    return verdict.breach and re.sub(r"\w+#\d+|\d[\w.]*|\[.*\]|\(.*\)", "_", verdict.breach)


def _cuts(value):
    """Yields a name for each item or option that can be cut out, and the value without it."""
    if isinstance(value, tuple):
        for n, item in enumerate(value):
            before, after = value[:n], value[n + 1 :]
            yield (item, n), before + after
            yield from ((cut, (*before, rest, *after)) for cut, rest in _cuts(item))
            if isinstance(item, Loop | If):
                yield (item, "nesting"), before + item.body + after
    elif is_dataclass(value):
        for field in fields(value):
            given = getattr(value, field.name)
            if field.default is not MISSING and given != field.default:
                yield (value, field.name), replace(value, **{field.name: field.default})
            yield from ((cut, replace(value, **{field.name: rest})) for cut, rest in _cuts(given))


def parts(value):
    if is_dataclass(value):
        yield value
        value = tuple(getattr(value, field.name) for field in fields(value))
    for each in value if isinstance(value, tuple) else ():
        yield from parts(each)


def _is_whole(program):
    """Whether the generator could have made it."""
    keys = {script.name: script.key for script in program.scripts}

    def fits(part, within):
        match part:
            case Call(scripts=()) | Race(waits=()) | Receive(names=()) | Together(bodies=()):
                return False
            case Race() | Together():
                return within.is_async
            case Enqueue(replace=True):
                return keys.get(part.script) == "dedupe"
            case Call() if any(n < within.name and keys.get(n) != "dedupe" for n in part.scripts):
                return False
            case Call() | Batch():
                return keys.keys() >= set(part.scripts)
        return not hasattr(part, "script") or part.script in keys

    places = [*program.scripts, program.actions]
    return all(fits(part, within) for within in places for part in parts(within))


def by_actions(run, program, verdict):
    """Leave out each action that the breach does not need."""
    for n in reversed(range(len(program.actions))):
        smaller = replace(program, actions=program.actions[:n] + program.actions[n + 1 :])
        if (its := run(smaller)).breach:
            program, verdict = smaller, its
    return program, verdict
