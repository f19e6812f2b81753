"""Boots that go well or badly, for the logs that they leave, and ``graphlife report`` on those."""

import contextlib
import io
import json
import logging
import os
import signal
from types import SimpleNamespace

import torch

import graphlife
from graphlife import CaptureSession, cli
from graphlife.testing import inject
from tests.support.helpers import communicator, part, session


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


SIZES = [*range(512, 256, -16), *range(256, 0, -8), 4, 2, 1]
LAYERS = 33


def engine_graphs():
    """The label, size and layer of each of the 1,718 graphs that vLLM makes for an 8B model."""
    for size in SIZES:
        for layer in range(LAYERS):
            yield f"piecewise/{size}" + f"#{layer + 1}" * bool(layer), size, layer
    yield from ((f"full/{size}", size, 0) for size in SIZES if size <= 256)


def engine_boot(me, *, is_named=True, spoil=lambda owner, model: None):
    """A target of that size and a small draft. ``spoil`` runs at the target's end."""
    model = {f"weight {n}": torch.ones(8, device=me.device) for n in range(LAYERS)}
    model |= {f"input {size}": torch.ones(size, 8, device=me.device) for size in SIZES}
    model["positions"] = torch.ones(8, device=me.device)
    scratch = graphlife.Workspace("kv", device=me.device)

    def step(size, layer):
        out = scratch.get((size, 8), torch.float32)
        torch.add(model[f"input {size}"], model[f"weight {layer}"], out=out)
        out.add_(model["positions"] * 2)

    with session(me, timeout=300) as outer:
        with CaptureSession("target") as owner:
            for number, (label, size, layer) in enumerate(engine_graphs()):
                with owner.capture(label if is_named else f"foreign/{number}"):
                    step(size, layer)
            spoil(owner, model)
        with CaptureSession("draft") as owner:
            for size in (4, 2, 1):
                with owner.capture(f"full/{size}"):
                    model[f"input {size}"].mul_(2)
    outer.close()


def failing_boot(me, rank=1, skip=2, error=None, body=boot, **options):
    """``rank`` fails after ``skip`` graphs: by default, in the draft's first."""

    def fail():
        raise error or torch.OutOfMemoryError("CUDA out of memory")

    with contextlib.suppress(RuntimeError), inject("capture.end", fail, rank=rank, skip=skip):
        body(me, **options)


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
