"""What the engine adapters cost, with our communicators off.

Capture is timed in the real HTTP servers, on a Llama of 8B's shape with dummy weights. They all
start at once, since imports take long, and then have the GPU to themselves one after the other.
"""

import argparse
import collections
import contextlib
import fcntl
import importlib.metadata
import importlib.util
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from tests.support.engines import servers, stopwatch

CAPTURE_TARGET, CACHE_TARGET = 0.25, 0.005
LAZY_TARGET = -0.9
LOCK = Path(tempfile.gettempdir(), "graphlife-bench.lock")
STOCK, LAZY = "stock", "lazy"
WAYS = {
    "graphlife": {"GRAPHLIFE": "1"},
    "audit off": {"GRAPHLIFE": "1", "GRAPHLIFE_AUDIT": "off"},
    LAZY: {"GRAPHLIFE": "1", "GRAPHLIFE_CAPTURE": "lazy"},
    STOCK: {"GRAPHLIFE": ""},
}
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True}


class Engine(NamedTuple):
    """No option bears on graphs or batch sizes. ``small`` has those for a rehearsal's KV cache."""

    server: type[servers.Server]
    model_flag: str
    options: dict
    small: dict
    cache_line: str


ENGINES = {
    "vllm": Engine(
        servers.Vllm,
        "model",
        # With a budget, the cache does not depend on what else is on the GPU.
        {"attention_backend": "FLASH_ATTN", "gpu_memory_utilization": 0.9},
        {"kv_cache_memory_bytes": 2 << 30, "gpu_memory_utilization": 0.1},
        r"KV cache size: ([\d,]+) tokens",
    ),
    "sglang": Engine(
        servers.Sglang,
        "model_path",
        {"attention_backend": "triton", "sampling_backend": "pytorch", "grammar_backend": "none"},
        {"max_total_tokens": 16384, "mem_fraction_static": 0.9},
        r"max_total_num_tokens=(\d+)",
    ),
}


class Boot(NamedTuple):
    """``graphs`` has each one's kind, and the seconds from its beginning to the next one's."""

    seconds: float
    graphs: list[tuple[str, float]]
    cache: int


def capture(name, *, rounds=3, ways=WAYS, rehearse=True, profile=None, logs=None, options=None):
    """Rehearsals fill the compilers' caches. A profile is of one more boot, at the end."""
    if not importlib.util.find_spec(name):
        yield f"{name}: it is not installed", None
        return
    engine, boots = ENGINES[name], collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        root = logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Runs for both engines may start together. Neither measures until both are ready.
        turn = stack.enter_context(LOCK.open("a"))
        fcntl.flock(turn, fcntl.LOCK_SH)

        def start(label, env, **more):
            write_config(folder := root / label, LLAMA_8B)
            chosen = {engine.model_flag: "target", **DUMMY, **engine.options, **(options or {})}
            server = engine.server(folder, chosen | more, env, is_timed=True)
            return stack.enter_context(server)

        turns = itertools.product(range(rounds), ways)
        queue = [(way, start(f"{way} {number}", WAYS[way])) for number, way in turns]
        waiting = [server for _, server in queue]
        if profile:
            waiting.append(start("profile", WAYS["graphlife"] | {stopwatch.PROFILE: str(profile)}))
        for way in ("graphlife", STOCK) * rehearse:  # vLLM caches their compiled code apart
            rehearsal = start(f"{way} rehearsal", WAYS[way], **engine.small)
            time_boot(engine, rehearsal, is_on=way != STOCK)
        for server in waiting:
            server.wait_for("rank", (server.folder / stopwatch.WAITING).exists)
        fcntl.flock(turn, fcntl.LOCK_UN)
        fcntl.flock(turn, fcntl.LOCK_EX)
        for way, server in queue:
            boots[way].append(time_boot(engine, server, is_on=way != STOCK))
        if rounds:
            yield from _figures(f"{name} {importlib.metadata.version(name)}", boots, ways)
        if profile:
            time_boot(engine, waiting[-1], is_on=True)


def write_config(folder, config):
    (folder / "target").mkdir(parents=True)
    (folder / "target" / "config.json").write_text(json.dumps(config))


def time_boot(engine, server, is_on):
    with server:
        (server.folder / stopwatch.GO).touch()
        cache = server.wait_for("KV cache", lambda: re.search(engine.cache_line, server.output))
        server.wait_for("capture", (server.folder / stopwatch.TIMES).exists)
    if bool(re.search(r"graphlife on rank [^;\n]*capture", server.output)) != is_on:
        raise RuntimeError(f"graphlife is {'off' if is_on else 'on'}:\n{server.output[-6000:]}")
    times = json.loads((server.folder / stopwatch.TIMES).read_text())
    graphs = [(kind, end - at) for (kind, at), (_, end) in itertools.pairwise(times["graphs"])]
    return Boot(times["seconds"], graphs, int(cache[1].replace(",", "")))


def _figures(engine, boots, ways):
    stock = boots[STOCK]
    for way in (way for way in ways if way != STOCK):
        what, ours = f"{engine}, {way}", boots[way]
        seconds = ([boot.seconds for boot in side] for side in (stock, ours))
        graphs = "no graph" if way == LAZY else f"{len(ours[0].graphs) + 1:,} graphs"
        target = LAZY_TARGET if way == LAZY else CAPTURE_TARGET
        yield _verdict(f"{what}: capture of {graphs}", *seconds, target)
        without, within = (median(boot.cache for boot in side) for side in (stock, ours))
        loss = 1 - within / without
        line = f"{what}: KV cache of {within:,.0f} tokens against {without:,.0f}; {loss:.2%} less"
        if way == LAZY:  # whose room for graphs is an estimate
            yield line, None
        else:
            yield f"{line} (target: at most {CACHE_TARGET:.1%})", loss <= CACHE_TARGET
    for way in (way for way in ways if way != LAZY):
        yield from _ends(f"{engine}, {way}", boots[way])


def _ends(what, boots):
    """The last graphs of a boot are of a larger kind, so the commonest kind is also shown alone."""
    ((commonest, _),) = collections.Counter(kind for kind, _ in boots[0].graphs).most_common(1)
    for only, words in ((None, "graphs"), (commonest, f"graphs of {commonest}.py")):
        costs = [[s for kind, s in boot.graphs if only in (None, kind)] for boot in boots]
        if len(costs[0]) >= 200:
            first, last = (
                1e3 * median(mean(each[end]) for each in costs)
                for end in (slice(100), slice(-100, None))
            )
            yield (
                f"{what}: the first 100 {words} take {first:.2f} ms each, the last {last:.2f}",
                None,
            )


def _verdict(what, stock, ours, target):
    growth = median(ours) / median(stock) - 1
    without, within = (f"{min(side):.2f} to {max(side):.2f} s" for side in (stock, ours))
    line = f"{what}: {within} against {without}; adds {growth:.2%}"
    return f"{line} (target: at most {target:.1%})", growth <= target


def main():
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("engine", choices=ENGINES)
    add("--rounds", type=int, default=3, help="boots of each kind (default: 3)")
    add("--audit-off", action="store_true", help="also boot with the audit off")
    add("--no-rehearsal", action="store_true", help="an earlier run has filled the caches")
    add("--profile", type=path, metavar="FILE", help="write a cProfile of graphlife's capture")
    add("--logs", type=path, metavar="FOLDER", help="keep each server's output and times")
    add("--options", type=json.loads, metavar="JSON", help="more flags, by their Python names")
    chosen = parser.parse_args()
    figures = capture(
        chosen.engine,
        rounds=chosen.rounds,
        ways=[way for way in WAYS if chosen.audit_off or way != "audit off"],
        rehearse=not chosen.no_rehearsal,
        profile=chosen.profile,
        logs=chosen.logs,
        options=chosen.options,
    )
    is_met = True
    for figure, meets_target in figures:
        print(f"{figure}{' MISSED' if meets_target is False else ''}", flush=True)
        is_met &= meets_target is not False
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
