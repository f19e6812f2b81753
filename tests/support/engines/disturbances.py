"""What tests do to a rank of either engine: rebind its weights, delay it, take its memory."""

import contextlib
import functools
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

KERNEL_TIMEOUT = 30 if torch.cuda.device_count() else 10
"""Seconds until a kernel gives up, after `lose_patience`. A rank may compile for some of them."""

_replaced = []


def rebind(model):
    """Give each parameter new memory, as quantizing again does: half of them by ``.data``."""
    owners = [(m, name) for m in model.modules() for name, _ in m.named_parameters(recurse=False)]
    for number, (module, name) in enumerate(owners):
        old = getattr(module, name)
        _replaced.append(weakref.ref(old.untyped_storage()))
        if number % 2:
            old.data = old.data.clone()
        else:
            new = torch.Tensor._make_subclass(type(old), old.data.clone(), False)
            vars(new).update(vars(old))
            setattr(module, name, new)


def memory():
    """The replaced weights that are still alive, and the bytes that torch uses and reserves."""
    alive = sum(reference() is not None for reference in _replaced)
    if not torch.cuda.is_available():
        return [alive, 0, 0]
    torch.cuda.empty_cache()
    return [alive, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]


def is_asked(what):
    """Whether the test has left a file for this rank, such as ``late-1``. It counts once."""
    if is_there := (file := Path(f"{what}-{dist.get_rank()}")).exists():
        file.unlink()
    return is_there


def lose_patience():
    """Shorten the kernels' timeout alone, since a boot's votes need theirs."""
    from graphlife.engine import dispatch

    make = dispatch.OneShotAllReduce

    @functools.wraps(make, updated=())
    def impatient(*args, **options):
        return make(*args, **options | {"timeout": KERNEL_TIMEOUT})

    dispatch.OneShotAllReduce = impatient


def be_late_if_asked():
    if is_asked("late"):
        time.sleep(KERNEL_TIMEOUT + 3)


def derail_in(mlp):
    """Adds a read to this class's forward pass, and has two files spoil a full graph's next replay.

    After ``wild-<rank>`` that read is illegal. After ``astray-<rank>``, another graph runs first.
    """
    from graphlife.core.graph import live_graphs
    from tests.support.monitoring import wild_read

    forward, replay = mlp.forward, torch.cuda.CUDAGraph.replay
    reader = functools.cache(wild_read)

    def reading_forward(layer, x, *args, **kwargs):
        reader(x.device)[0]()
        return forward(layer, x, *args, **kwargs)

    def derailed_replay(graph):
        full = {each.backend._graph(): each for each in live_graphs() if "full/" in each.label}
        if graph in full and is_asked("wild"):
            reader(torch.device("cuda", torch.cuda.current_device()))[1].fill_(1 << 40)
        if graph in full and is_asked("astray"):
            replay(next(other for other, each in full.items() if each.label == "full/4"))
        replay(graph)

    mlp.forward, torch.cuda.CUDAGraph.replay = reading_forward, derailed_replay


def run_short_in(mlp):
    """A file ``short-<rank>`` lists the sizes at whose capture this rank runs out of memory.

    That happens in this class's forward pass, which comes between two all-reduces: in the warm-up,
    or in the graph itself if the file also has the word ``capturing``.
    """
    import graphlife

    forward = mlp.forward

    def short_forward(layer, x, *args, **kwargs):
        file = Path(f"short-{dist.get_rank()}")
        words = file.read_text().split() if graphlife.current_session() and file.exists() else ()
        if str(x.shape[-2]) in words and (
            "capturing" not in words or torch.cuda.is_current_stream_capturing()
        ):
            with _without_memory(x.device):
                return forward(layer, x, *args, **kwargs)
        return forward(layer, x, *args, **kwargs)

    mlp.forward = short_forward


@contextlib.contextmanager
def _without_memory(device):
    """Fills all that torch has reserved, and forbids it more. Other ranks may share the GPU."""
    if device.type == "cpu":
        torch.empty(1 << 48)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved(device) / total, device)
    ballast = []
    try:
        for power in range(30, 8, -1):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(1 << power, dtype=torch.uint8, device=device))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
