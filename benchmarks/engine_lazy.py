"""What lazy capture saves and costs in an HTTP server, on a Llama of 8B's shape."""

import contextlib
import fcntl
import importlib.util
import re
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.engine_cost import DUMMY, ENGINES, LLAMA_8B, LOCK, STOCK, time_boot, write_config
from tests.support.engines import stopwatch
from tests.support.helpers import read_events

SAVED_TARGET, MEMORY_TARGET, THROUGHPUT_TARGET = 0.9, 0.5, 0.01
WAYS = {"lazy": {"GRAPHLIFE": "1", "GRAPHLIFE_CAPTURE": "lazy"}, STOCK: {"GRAPHLIFE": ""}}
BATCHES, PROMPT, TOKENS, WARM_UPS, ROUNDS = (1, 8, 32), 16, 100, 3, 10
GRAPH_MEMORY = (
    r"Graph capturing finished .* took ([\d.]+) GiB|Capture .* end.*mem usage=([\d.]+) GB"
)


def lazy(name, pairs=3):
    if not importlib.util.find_spec(name):
        yield f"{name}: it is not installed", None
        return
    engine = ENGINES[name]
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fcntl.flock(stack.enter_context(LOCK.open("a")), fcntl.LOCK_EX)

        def start(label, env, is_timed, **more):
            write_config(folder := root / label, LLAMA_8B)
            options = {engine.model_flag: "target", **DUMMY, **engine.options, **more}
            return stack.enter_context(engine.server(folder, options, env, is_timed=is_timed))

        timed = [(w, start(f"{w} {n}", WAYS[w], True)) for n in range(pairs) for w in WAYS]
        logged = {"GRAPHLIFE_LOG_DIR": str(root / "events")}
        servers = {}
        for way in WAYS:  # one after the other, so that each measures only its own graphs
            servers[way] = start(way, WAYS[way] | logged, False, **engine.small)
            servers[way].wait_until_healthy()
        for _, server in timed:
            server.wait_for("rank", (server.folder / stopwatch.WAITING).exists)
        yield from _serving(name, servers, root / "events")
        for server in servers.values():
            server.kill()
        yield from _boots(
            name, [(way, time_boot(engine, each, way != STOCK)) for way, each in timed]
        )


def _boots(name, boots):
    ours, stock = ([each for its, each in boots if its == way] for way in WAYS)
    within, without = (median(each.seconds for each in side) for side in (ours, stock))
    saved = 1 - within / without
    line = (
        f"{name}: capture takes {within:.2f} s of the boot against {without:.2f}; {saved:.0%} less"
    )
    yield f"{line} (target: at least {SAVED_TARGET:.0%})", saved >= SAVED_TARGET
    within, without = (median(each.cache for each in side) for side in (ours, stock))
    yield f"{name}: KV cache of {within:,.0f} tokens against {without:,.0f}", None


def _serving(name, servers, folder):
    """Both servers are up, and take turns with the same load."""

    def load(server):
        began = time.perf_counter()
        for batch in BATCHES:
            server.generate([[n + 1] * PROMPT for n in range(batch)], TOKENS)
        return time.perf_counter() - began

    rounds = [[load(server) for server in servers.values()] for _ in range(WARM_UPS + ROUNDS)]
    loss = 1 - median(stock / ours for ours, stock in rounds[WARM_UPS:])
    line = f"{name}: throughput after the warm-up is {loss:.2%} less"
    yield f"{line} (target: at most {THROUGHPUT_TARGET:.0%})", loss <= THROUGHPUT_TARGET

    log = read_events(folder, 0)
    graphs = (e for e in log if e["event"] == "resource.recorded" and e["kind"] == "graph")
    ours = sum(each["nbytes"] for each in graphs if each["session"].startswith("boot")) / 2**30
    stock = sum(float("".join(each)) for each in re.findall(GRAPH_MEMORY, servers[STOCK].output))
    line = f"{name}: graphs take {ours:.2f} GiB against {stock:.2f}"
    yield f"{line} (target: at most {MEMORY_TARGET:.0%})", ours <= MEMORY_TARGET * stock

    delays = [1e3 * event["seconds"] for event in log if event["event"] == "size.captured"]
    line = f"{len(delays)} late captures delay their step by {median(delays):.0f} ms"
    yield f"{name}: {line}, at most {max(delays):.0f}", None
    yield from ((f"{name}: {e['message']}", False) for e in log if e["level"] != "info")
