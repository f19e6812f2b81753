"""Times an engine's decode steps with all of graphlife's hooks, with some, and with none.

Several engines boot together, and then have the GPU to themselves one after the other.
"""

import contextlib
import functools
import gc
import itertools
import json
import os
import pkgutil
import random
import re
import sys
import time
from pathlib import Path

import torch
from filelock import FileLock

from graphlife.core.deadline import Deadline
from graphlife.engine.hook_points import is_wrapped
from graphlife.monitor.monitor import monitor

PATIENCE = 300
STEPS, BATCH = 24, 8
PROMPTS = [[token] for token in range(BATCH)]
FAILED = "failed"
"""A file of this name in the shared folder has the other engines give up."""
HOOKS = "all", "no check", "replay checks", "none"
"""Each keeps less than the one before. The third lacks the monitor too."""


def meet(plan, place):
    room = Path(plan["shared"], place)
    room.mkdir(exist_ok=True)
    (room / Path.cwd().name).touch()
    has_failed = Path(plan["shared"], FAILED).exists
    is_full = Deadline(PATIENCE).poll(
        lambda: len([*room.iterdir()]) >= plan["engines"] or has_failed()
    )
    if has_failed() or not is_full:
        raise RuntimeError(f"not every engine came to {place}")


@contextlib.contextmanager
def alone(plan):
    meet(plan, "before")
    with FileLock(Path(plan["shared"], "turn"), timeout=PATIENCE):
        yield
    meet(plan, "after")


@functools.cache
def checked_graphs():
    """Those whose replays graphlife checks: by a hook from torch 2.14, and before by a subclass."""
    gc.unfreeze()  # the engine has frozen the heap, which hides it from a search
    graphs = [each for each in gc.get_objects() if issubclass(type(each), torch.cuda.CUDAGraph)]
    gc.freeze()
    marks = "_replay_start_hooks", "_graphlife_on_end"
    checked = [graph for graph in graphs if any(getattr(graph, mark, None) for mark in marks)]
    if bool(checked) != bool(os.environ["GRAPHLIFE"]):
        raise RuntimeError(f"graphlife seems to check {len(checked)} of {len(graphs)} graphs")
    return checked


@functools.cache
def wrappers(engine, hooks):
    """Where each one in the adapter's table is installed, so that a new row is measured too."""
    from graphlife.engine.features import CHECK, STEPS

    modules = [module for name, module in sys.modules.items() if name.startswith(f"{engine}.")]
    features = (CHECK,) if hooks == "no check" else (CHECK, STEPS)
    found = {}  # several rows may wrap one function
    for point in pkgutil.resolve_name(f"graphlife_{engine}.releases:HOOK_POINTS").values():
        is_wanted = hooks == "none" or point.feature in features
        if is_wanted and (path := point.locate()) and is_wrapped(wrapper := point.find()):
            *_, name = re.split("[:.]", path)
            owner = path.rpartition(".")[0]
            owners = [pkgutil.resolve_name(owner)] if ":" in owner else modules
            for each in (each for each in owners if vars(each).get(name) is wrapper):
                found.setdefault((each, name), []).append(point)
    if not found:
        raise RuntimeError("graphlife is on, but its wrappers are not installed")
    return found


def without(function, points):
    """Returns an engine's function with the wrappers of all other rows."""
    engine, taken = function.__module__.partition(".")[0], {each.wrapper for each in points}
    rows = pkgutil.resolve_name(f"graphlife_{engine}.releases:HOOK_POINTS").values()
    kept = [
        each.wrapper for each in rows if each.path == points[0].path and each.wrapper not in taken
    ]
    while is_wrapped(function):
        function = function.__wrapped__
    return functools.reduce(lambda inner, wrapper: wrapper.decorate(inner), kept, function)


@contextlib.contextmanager
def keeping(engine, hooks):
    """Takes the other hooks off a decode step: the wrappers, replay checks and patches."""
    from graphlife.audit.changes import patches

    graphs = checked_graphs()
    with contextlib.ExitStack() as undo:

        def replace(owner, name, plain):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, plain)

        if graphs and hooks != "all":
            for (owner, name), points in wrappers(engine, hooks).items():
                replace(owner, name, without(vars(owner)[name], points))
        if graphs and hooks in HOOKS[2:]:
            undo.enter_context(monitor()._lock)  # which holds its thread up
            for graph in (each for each in graphs if hasattr(each, "_replay_end_hooks")):
                checks = itertools.islice(graph._replay_start_hooks.items(), 1)
                replace(graph, "_replay_start_hooks", dict(checks))
                replace(graph, "_replay_end_hooks", {})
        if graphs and hooks == "none":
            for graph in graphs:
                if hasattr(graph, "_replay_start_hooks"):
                    replace(graph, "_replay_start_hooks", {})
                else:
                    replace(graph, "__class__", type(graph).__base__)
            if patches._users:
                undo.callback(patches.apply)
            for user in list(patches._users):
                patches._release(user)
        yield


def time_steps(plan, generate, keep):
    """Writes ``times.json``. ``keep(hooks)`` enters `keeping` where the graphs are."""
    for hooks in HOOKS:
        with keep(hooks):
            generate()
    times = {hooks: [] for hooks in HOOKS}
    # A fixed order falls in step with the engine's own periods.
    orders = [random.sample(HOOKS, len(HOOKS)) for _ in range(plan["rounds"])]
    with alone(plan):  # engines differ by more than 1%, so each is compared with itself
        for hooks in itertools.chain(*orders):
            with keep(hooks):
                time.sleep(0.01)  # or only the turns with hooks to take off would begin with a rest
                times[hooks].append(_timed(generate, random.randrange(200)) / STEPS)
    Path("times.json").write_text(json.dumps(times))


def _timed(call, depth):
    """CPython maps its stack in chunks, so a call's cost can depend on how deep it is made."""
    if depth:
        return _timed(call, depth - 1)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
