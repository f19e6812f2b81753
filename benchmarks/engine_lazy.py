"""What lazy capture costs a server under load, on a Llama of 8B's shape.

`engine_cost` measures what it takes out of the boot.
"""

import contextlib
import fcntl
import importlib.util
import re
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.engine_cost import DUMMY, ENGINES, LAZY, LLAMA_8B, LOCK, STOCK, WAYS, write_config
from tests.support.engines import stopwatch
from tests.support.helpers import read_events

MEMORY_TARGET, THROUGHPUT_TARGET = 0.5, 0.01
BATCHES, PROMPT, TOKENS, ROUNDS = (1, 8, 32), 16, 100, 16
WARM_UP_TOKENS, WARM_UP_ROUNDS = 8, {LAZY: 300, STOCK: 20}
"""The prompts of a batch arrive unevenly, so a lazy server goes on meeting rare sizes."""
GRAPH_MEMORY = r"(Graph capturing finished|Capture .* end).*(?:took |mem usage=)(-?[\d.]+) G"
"""vLLM may also log a trial capture, so the last line of each kind counts."""


def lazy(name):
    if not importlib.util.find_spec(name):
        yield f"{name}: it is not installed", None
        return
    engine, servers = ENGINES[name], {}
    options = {engine.model_flag: "target", **DUMMY, **engine.options, **engine.small}
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for way in (LAZY, STOCK):
            write_config(root / way, LLAMA_8B)
            env = WAYS[way] | {"GRAPHLIFE_LOG_DIR": str(root / "events")}
            servers[way] = engine.server(root / way, options, env, is_timed=True)
            stack.enter_context(servers[way])
        fcntl.flock(stack.enter_context(LOCK.open("a")), fcntl.LOCK_EX)
        for server in servers.values():  # one after the other, so each measures its own graphs
            (server.folder / stopwatch.GO).touch()
            server.wait_until_healthy()
        yield from _serving(name, servers, root / "events")


def _serving(name, servers, folder):
    """Both servers are up, and take turns with the same load. A round that captures counts too."""

    def load(way, tokens):
        began = time.perf_counter()
        for batch in BATCHES:
            servers[way].generate([[n + 1] * PROMPT for n in range(batch)], tokens)
        return time.perf_counter() - began

    for way, rounds in WARM_UP_ROUNDS.items():
        for _ in range(rounds):
            load(way, WARM_UP_TOKENS)
    warm, seconds = time.time(), {LAZY: [], STOCK: []}
    for number in range(ROUNDS):
        for way in (LAZY, STOCK) if number % 2 else (STOCK, LAZY):
            seconds[way].append(load(way, TOKENS))
    losses = [1 - stock / ours for ours, stock in zip(seconds[LAZY], seconds[STOCK], strict=True)]
    loss, spread = median(losses), f"{min(losses):.2%} to {max(losses):.2%}"
    line = f"{name}: throughput is {loss:.2%} less ({spread}) in {ROUNDS} rounds"
    yield f"{line} (target: at most {THROUGHPUT_TARGET:.0%})", loss <= THROUGHPUT_TARGET
    yield f"{name}: round by round, {' '.join(f'{each:.1%}' for each in losses)}", None

    log = read_events(folder, 0)
    for event, what in (("size.captured", "captures"), ("graph.checked", "checks")):
        delays = [e["seconds"] for e in log if e["event"] == event and e["time"] > warm]
        share = sum(delays) / sum(seconds[LAZY])
        yield f"{name}: {len(delays)} {what} take {share:.2%} of those rounds", None
    graphs = (e for e in log if e["event"] == "resource.recorded" and e["kind"] == "graph")
    ours = sum(each["nbytes"] for each in graphs if each["session"].startswith("boot")) / 2**30
    stock = sum(map(float, dict(re.findall(GRAPH_MEMORY, servers[STOCK].output)).values()))
    line = f"{name}: graphs take {ours:.2f} GiB against {stock:.2f}"
    yield f"{line} (target: at most {MEMORY_TARGET:.0%})", ours <= MEMORY_TARGET * stock

    delays = [1e3 * event["seconds"] for event in log if event["event"] == "size.captured"]
    line = f"{len(delays)} late captures delay their step by {median(delays):.0f} ms"
    yield f"{name}: {line}, at most {max(delays):.0f}", None
    yield from ((f"{name}: {e['message']}", False) for e in log if e["level"] != "info")
