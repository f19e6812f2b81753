"""Boots that go well or badly, for the logs that they leave, and ``graphlife report`` on those."""

import contextlib
import io
import json
import logging
import os
import signal
from types import SimpleNamespace

import torch
from helpers import communicator, part, session

import graphlife
from graphlife import CaptureSession, cli
from graphlife.testing import inject


def boot(me, sizes=(64, 32), name="boot", **options):
    """A target and a draft, each with a channel, a workspace and a graph for each size."""
    reduce, scratch = communicator(me, **options), graphlife.Workspace("kv", device=me.device)
    x = part(me, (max(sizes), 512))
    with session(me, name, **options) as outer:
        for model in ("target", "draft"):
            with CaptureSession(model) as owner:
                reduce.warmup()
                for size in sizes:
                    with owner.capture(f"decode/{size}"):
                        reduce.all_reduce(x[:size] * 2, out=scratch.get((size, 512), x.dtype))
    outer.close()
    reduce.close()


def failing_boot(me, rank=1, skip=2, error=None, **options):
    """``rank`` fails after ``skip`` graphs: by default, in the draft's first."""

    def fail():
        raise error or torch.OutOfMemoryError("CUDA out of memory")

    with contextlib.suppress(RuntimeError), inject("capture.end", fail, rank=rank, skip=skip):
        boot(me, **options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def logging_to(folder):
    return {"GRAPHLIFE_LOG_DIR": str(folder)}


def print_to(path, form=None):
    """What graphlife says to people goes there, as into a server's output."""
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter(form))
    logging.getLogger("graphlife").addHandler(handler)


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(["report", *map(str, words)])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def report(*words):
    """The lines for people, and what ``--json`` has. The two must agree."""
    shown, printed = command(*words), command(*words, "--json")
    print(shown.out, shown.err)
    found = SimpleNamespace(**json.loads(printed.out), lines=shown.out.splitlines(), text=shown.out)
    assert shown.status == printed.status == (0 if found.ok else 1)
    assert found.ok == (not found.problems) == found.lines[0].startswith("OK: ")
    found.blame = [(problem["kind"], problem["rank"]) for problem in found.problems]
    return found
