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
BATCHES, PROMPT, TOKENS, ROUNDS, MOST_ROUNDS = (1, 8, 32), 16, 100, 8, 40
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
    """Both servers are up, and take turns with the same load.

    Requests arrive unevenly, so a prefill of a new size may come in any round. A round counts as
    after the warm-up if it has captured nothing.
    """

    def load(server):
        began = time.perf_counter()
        for batch in BATCHES:
            server.generate([[n + 1] * PROMPT for n in range(batch)], TOKENS)
        return time.perf_counter() - began

    def captures():
        return [e for e in read_events(folder, 0) if e["event"] == "size.captured"]

    losses, rounds = [], 0
    while len(losses) < ROUNDS and (rounds := rounds + 1) <= MOST_ROUNDS:
        before = len(captures())
        ours, stock = map(load, servers.values())
        if rounds > 1 and len(captures()) == before:
            losses.append(1 - stock / ours)
    if len(losses) < ROUNDS:
        yield f"{name}: only {len(losses)} of {MOST_ROUNDS} rounds have captured nothing", False
        return
    loss, spread = median(losses), f"{min(losses):.2%} to {max(losses):.2%}"
    line = f"{name}: throughput is {loss:.2%} less ({spread}) in {ROUNDS} warm rounds of {rounds}"
    yield f"{line} (target: at most {THROUGHPUT_TARGET:.0%})", loss <= THROUGHPUT_TARGET

    log = read_events(folder, 0)
    graphs = (e for e in log if e["event"] == "resource.recorded" and e["kind"] == "graph")
    ours = sum(each["nbytes"] for each in graphs if each["session"].startswith("boot")) / 2**30
    stock = sum(map(float, dict(re.findall(GRAPH_MEMORY, servers[STOCK].output)).values()))
    line = f"{name}: graphs take {ours:.2f} GiB against {stock:.2f}"
    yield f"{line} (target: at most {MEMORY_TARGET:.0%})", ours <= MEMORY_TARGET * stock

    delays = [1e3 * event["seconds"] for event in captures()]
    line = f"{len(delays)} late captures delay their step by {median(delays):.0f} ms"
    yield f"{name}: {line}, at most {max(delays):.0f}", None
    yield from ((f"{name}: {e['message']}", False) for e in log if e["level"] != "info")
