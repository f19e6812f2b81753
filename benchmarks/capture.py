"""What a transaction, and the audit in it, add to the capture of many graphs."""

import contextlib
import contextvars
import functools
import gc
import statistics
import time

import torch

import graphlife
from benchmarks.timing import paired
from graphlife.testing import run_ranks
from tests.support.collectors import collector

GRAPHS = 30
ROUNDS = 5
NODES_PER_LAYER = 8


def _step(x, weights):
    for weight in weights:
        hidden = x * (x * x).mean(-1, keepdim=True).add(1e-5).rsqrt()
        x = x + torch.tanh(hidden @ weight)
    return x


def _model(nodes):
    """Inputs, and a weight for each layer."""
    make = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    return make(GRAPHS, 256), [make(256, 256) / 16 for _ in range(nodes // NODES_PER_LAYER)]


def _capturing(style, audit, model, *, warm=True):
    """Captures every batch size, and pauses after each. Run once more, it checks and closes."""
    inputs, weights = model
    session, kept = graphlife.CaptureSession("boot", audit=audit), []
    with contextlib.nullcontext() if style == "torch" else session:
        for size in range(GRAPHS, 0, -1):
            if warm:
                _step(inputs[:size], weights)
            graph = None if style == "own" else torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph) if graph else session.capture(str(size)):
                kept.append((graph, _step(inputs[:size], weights)))
            yield
    yield
    pinned = sum(resource.name.startswith("bfloat16") for resource in session.resources)
    if audit == "on" and pinned != len(weights) + 1:
        raise RuntimeError(f"the audit pinned {pinned} of {len(weights) + 1} tensors")
    session.close()


def _boots(ways, nodes, **options):
    """Seconds for each way to boot. They take turns graph by graph, as a host's speed drifts fast.

    The weights are new and have aged, so that the audit must search the whole heap for them.
    """
    boots = [(contextvars.Context(), _capturing(*way, _model(nodes), **options)) for way in ways]
    seconds = [0.0] * len(ways)
    gc.collect()
    torch.cuda.synchronize()
    for turn in range(GRAPHS + 1):
        for number, (context, boot) in list(enumerate(boots))[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            context.run(next, boot)
            seconds[number] += time.perf_counter() - began
    for context, boot in boots:
        context.run(next, boot, None)
    return seconds


def _count_nodes(nodes):
    from cuda.bindings import driver

    model, graph = _model(nodes), torch.cuda.CUDAGraph(keep_graph=True)
    _step(*model)
    with torch.cuda.graph(graph):
        _step(*model)
    return driver.cuGraphGetNodes(graph.raw_cuda_graph())[-1]


def _time_transactions(me):
    bare = ("torch", "off")
    _boots([("own", "on"), bare], 100)
    ways = [bare, ("own", "off"), ("foreign", "off"), ("own", "on")]
    return _count_nodes(1000), {w: [_boots([w, bare], 1000) for _ in range(ROUNDS)] for w in ways}


def transaction():
    nodes, rounds = run_ranks(_time_transactions, 1, device="cuda", timeout=600)[0]
    for (style, audit), pairs in rounds.items():
        added = sorted(spent / bare - 1 for spent, bare in pairs)
        has_target, median = style != "torch" and audit == "off", statistics.median(added)
        way = "bare torch again" if style == "torch" else f"{style} graphs, audit {audit},"
        bare = statistics.median(bare for _, bare in pairs)
        target = " (target: at most 5%)" if has_target else ""
        yield (
            f"capture, {GRAPHS} graphs of {nodes} nodes: torch {bare * 1e3:.0f} ms, {way} adds "
            f"{median:.1%}, from {added[0]:.1%} to {added[-1]:.1%}{target}",
            median <= 0.05 if has_target else None,
        )


def _time_audits(nodes, rounds, me):
    count, modes = _count_nodes(nodes), ("off", "on")
    boots = {m: lambda m=m: _boots([("own", m)], nodes, warm=False)[0] for m in modes}
    return count, paired(boots, rounds, rehearse=False)


def audit():
    for size in ((1000, 11), (10_000, 2)):
        job = functools.partial(_time_audits, *size)
        nodes, seconds = run_ranks(job, 1, device="cuda", timeout=600)[0]
        off, on = (seconds[mode] / (GRAPHS * nodes) * 1e6 for mode in ("off", "on"))
        yield (
            f"audit, {GRAPHS} graphs of {nodes} nodes: capture takes {off:.2f} us a node, and the "
            f"audit adds {on - off:.2f} (target: at most 5)",
            on - off <= 5,
        )


def _time_pieces(me, graphs=1000, tensors=600):
    weights = [torch.ones(256, device=me.device) for _ in range(tensors)]

    def boot(mode):
        pool, kept, began = torch.cuda.graph_pool_handle(), [], time.perf_counter()
        session = graphlife.CaptureSession("boot", audit=mode or "off")
        with session if mode else contextlib.nullcontext(), collector("off"):
            for number in range(graphs):
                kept.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(kept[-1], pool=pool):
                    functools.reduce(
                        torch.add, (weights[(number + n) % tensors] for n in range(11))
                    )
        seconds = time.perf_counter() - began
        session.close()
        return seconds / graphs

    modes = {mode: functools.partial(boot, mode) for mode in (None, "off", "on")}
    return graphs, tensors, paired(modes, 3)


def pieces():
    """Engines that capture piecewise make thousands of small graphs, with the collector off."""
    graphs, tensors, seconds = run_ranks(_time_pieces, 1, device="cuda", timeout=600)[0]
    bare, off, on = (seconds[mode] * 1e3 for mode in (None, "off", "on"))
    yield (
        f"{graphs} foreign graphs of 10 nodes in one pool, beside {tensors} tensors: torch takes "
        f"{bare:.2f} ms a graph, a session adds {off - bare:.2f}, and its audit {on - off:.2f}",
        None,
    )
