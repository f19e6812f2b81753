"""What graphlife's hooks add to a decode step that is not checked, in each engine."""

import concurrent.futures
import importlib.util
import json
import random
import tempfile
from pathlib import Path
from statistics import median, quantiles

from benchmarks.engine_cost import DUMMY, LLAMA_8B, STOCK, WAYS, write_config
from tests.support.engines import sglang_launch, turns, vllm_launch

CHECK_TARGET = 0.003
COSTS = {  # which hooks are on in the two turns that are compared, and the target
    "the checks at each replay": ("none", "replay checks", 0.005),
    "the monitor and the step counts": ("replay checks", "no check", 0.01),
    "the hooks of the check against eager": ("no check", "all", CHECK_TARGET),
    "all hooks": ("none", "all", 0.01),
}
LLAMA_1B = LLAMA_8B | {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
}
CASES = {  # model, way, and rounds of turns. A small model's steps vary more.
    "8B": (LLAMA_8B, "graphlife", 18),
    "1B": (LLAMA_1B, "graphlife", 120),
    "1B, stock": (LLAMA_1B, STOCK, 72),  # all its turns are alike, which shows the noise
}


def _vllm(folder, **how):
    options = {"max_num_seqs": 64, "kv_cache_memory_bytes": 1 << 30, "compilation_config": {}}
    (done,) = vllm_launch.launch(folder, options=DUMMY | options, program="vllm_timed", **how)
    return done.returncode, done.stderr


def _sglang(folder, **how):
    options = {"max_running_requests": turns.BATCH, "cuda_graph_bs_decode": [turns.BATCH]}
    done = sglang_launch.launch(folder, options=DUMMY | options, program="sglang_timed", **how)
    return done.returncode, done.stdout


def overhead(engine):
    if not importlib.util.find_spec(engine):
        yield f"{engine}: it is not installed", None
        return
    launch = {"vllm": _vllm, "sglang": _sglang}[engine]
    with (
        tempfile.TemporaryDirectory() as shared,
        concurrent.futures.ThreadPoolExecutor(len(CASES)) as pool,
    ):

        def time_steps(case):
            model, way, rounds = CASES[case]
            write_config(folder := Path(shared, case), model)
            # One rank has no all-reduce, but asking for ours installs the check of each output.
            env = {"GRAPHLIFE_LOG_DIR": "", "GRAPHLIFE_ALL_REDUCE": "1", **WAYS[way]}
            status, output = launch(
                folder, env=env, shared=shared, engines=len(CASES), rounds=rounds
            )
            if status:
                if not (first := Path(shared, turns.FAILED)).exists():
                    first.write_text(output)
                raise RuntimeError(f"an engine failed:\n{first.read_text()[-4000:]}")
            return json.loads((folder / "times.json").read_text())

        for case, times in zip(CASES, pool.map(time_steps, CASES), strict=True):
            _, way, _ = CASES[case]
            yield from _figures(f"{engine} {case}", times, is_control=way == STOCK)


def _figures(name, times, is_control):
    for what, (before, after, target) in COSTS.items():
        added = [more / less - 1 for less, more in zip(times[before], times[after], strict=True)]
        samples = (median(random.choices(added, k=len(added))) for _ in range(1000))
        low, *_, high = quantiles(samples, n=40)
        line = (
            f"{name}, decode step of {1e3 * median(times[before]):.2f} ms: {what} add "
            f"{median(added):.2%}, {low:.2%} to {high:.2%} at 95% confidence "
            f"(target: at most {target:.1%})"
        )
        yield line, None if is_control else median(added) <= target
