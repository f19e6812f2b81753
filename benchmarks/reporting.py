"""How long ``graphlife report`` takes for a million events, and in how much memory."""

import contextlib
import functools
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import graphlife

RANKS, EVENTS, REPEATS = 8, 1_000_000, 3
SECONDS, MEBIBYTES, GROWTH = 10, 500, 12

# A process starts with the peak memory of its parent, so a small one stands in between.
METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True, timeout=600)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _recapture(me):
    x = torch.ones(100, 64)
    reduce = graphlife.OneShotAllReduce(me.group, device="cpu")
    session = graphlife.CaptureSession("boot", group=me.group, device="cpu")
    with contextlib.closing(reduce), contextlib.closing(session), session:
        for size in range(1, 101):
            with session.capture(f"decode/{size}"):
                reduce.all_reduce(x[:size])


def _repeated(log):
    """As if the process had gone on capturing, with new labels each time."""
    period = log[-1]["time"] - log[0]["time"]
    for turn in itertools.count():
        for event in log:
            shift, again = turn * len(log), {**event, "time": event["time"] + 2 * turn * period}
            again |= {key: event[key] + shift for key in ("sequence", "serial") if key in event}
            again |= {key: f"{event[key]}/{turn}" for key in ("graph", "ballot") if key in event}
            if "holds" in event:
                again["holds"] = [serial + shift for serial in event["holds"]]
            yield again


def _write(folder, logs, events):
    folder.mkdir()
    turns = -(-events // sum(map(len, logs)))
    for rank, log in enumerate(logs):
        with (folder / f"rank-{rank}.jsonl").open("w") as file:
            repeated = itertools.islice(_repeated(log), turns * len(log))
            file.writelines(f"{json.dumps(event)}\n" for event in repeated)
    return turns * sum(map(len, logs))


def _measure(*words):
    """The median of each."""
    command = sys.executable, "-c", METER, sys.executable, "-m", "graphlife", "report", *words
    once = functools.partial(subprocess.check_output, command, timeout=900)
    figures = zip(*(map(float, once().split()) for _ in range(REPEATS)), strict=True)
    return [sorted(each)[REPEATS // 2] for each in figures]


def million():
    with tempfile.TemporaryDirectory() as scratch:
        real, small, large = (Path(scratch, name) for name in ("real", "small", "large"))
        graphlife.testing.run_ranks(_recapture, RANKS, env={"GRAPHLIFE_LOG_DIR": str(real)})
        logs = [
            [*map(json.loads, file.read_text().splitlines())] for file in sorted(real.iterdir())
        ]
        few, many = _write(small, logs, EVENTS // 10), _write(large, logs, EVENTS)
        tenth, whole = _measure(small), _measure(large)
        targets = f"targets: at most {SECONDS} s and {MEBIBYTES} MiB"
        yield f"report of {few:,} events: {tenth[0]:.2f} s, {tenth[1]:.0f} MiB", None
        line = f"report of {many:,} events: {whole[0]:.2f} s, {whole[1]:.0f} MiB ({targets})"
        yield line, whole[0] <= SECONDS and whole[1] <= MEBIBYTES
        time, memory = (after / before for after, before in zip(whole, tenth, strict=True))
        line = f"that is {time:.1f} times the time and {memory:.1f} times the memory"
        yield f"{line} (target: at most {GROWTH})", max(time, memory) <= GROWTH
        for option in ("--html", "--trace"):
            seconds, mebibytes = _measure(large, option, output := Path(scratch, "output"))
            size = output.stat().st_size / (1 << 20)
            yield (
                f"with {option}: {seconds:.2f} s, {mebibytes:.0f} MiB, a file of {size:.1f} MiB",
                None,
            )
