"""What the engine adapters add to capture and to decoding, with our communicators off."""

import concurrent.futures
import importlib.util
import json
import tempfile
from pathlib import Path
from statistics import median

from engines import sglang_launch, vllm_launch

WAYS = {
    "bare": {"GRAPHLIFE": ""},
    "audit on": {"GRAPHLIFE_LOG_DIR": ""},
    "audit off": {"GRAPHLIFE_LOG_DIR": "", "GRAPHLIFE_AUDIT": "off"},
}
COPIES = 3
CAPTURE_TARGET, DECODE_TARGET = 0.10, 0.01
LLAMA_1B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
VLLM = {
    "load_format": "dummy",
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 1 << 30,
    "compilation_config": {},
}
SGLANG = {
    "load_format": "dummy",
    "max_running_requests": 64,
    "max_total_tokens": 16384,
    "cuda_graph_bs_decode": [1, 2, 4, *range(8, 65, 8)],
}


def _time(launch, folder, **arguments):
    (folder / "target").mkdir(parents=True)
    (folder / "target" / "config.json").write_text(json.dumps(LLAMA_1B))
    if launch(folder, **arguments).returncode:
        (output,) = folder.glob("output*.txt")
        raise RuntimeError(f"the engine failed:\n{output.read_text()[-4000:]}")
    return json.loads((folder / "times.json").read_text())


def _vllm_rank(folder, **arguments):
    (done,) = vllm_launch.launch(folder, **arguments)
    return done


def _verdict(what, bare, ours, target):
    growth = median(ours) / median(bare) - 1
    without, within = (f"{1e3 * min(s):.4g} to {1e3 * max(s):.4g} ms" for s in (bare, ours))
    line = f"{what}: {within} against {without}; adds {growth:.1%} (target: at most {target:.0%})"
    return line, growth <= target


def vllm():
    if not importlib.util.find_spec("vllm"):
        yield "vllm: it is not installed", None
        return
    with (
        tempfile.TemporaryDirectory() as shared,
        concurrent.futures.ThreadPoolExecutor(COPIES * len(WAYS)) as pool,
    ):
        plan = {"program": "vllm_timed", "shared": shared, "engines": COPIES * len(WAYS)}

        def start(way, copy):
            folder = Path(shared, f"{way} {copy}")
            return pool.submit(_time, _vllm_rank, folder, options=VLLM, env=WAYS[way], **plan)

        jobs = {way: [start(way, copy) for copy in range(COPIES)] for way in WAYS}
        times = {way: [job.result() for job in copies] for way, copies in jobs.items()}

    def all_of(way, what):
        return [seconds for copy in times[way] for seconds in copy[what]]

    for way in ("audit on", "audit off"):
        captures = all_of("bare", "capture"), all_of(way, "capture")
        yield _verdict(f"vllm capture, {way}", *captures, CAPTURE_TARGET)
    for way in WAYS:  # in a bare engine both kinds of turn are alike, which shows the noise
        steps = all_of(way, "unhooked step"), all_of(way, "step")
        line, is_met = _verdict(f"vllm decode step, {way}", *steps, DECODE_TARGET)
        yield line, None if way == "bare" else is_met


def sglang():
    if not importlib.util.find_spec("sglang"):
        yield "sglang: it is not installed", None
        return
    with tempfile.TemporaryDirectory() as folder:
        env, steps = {"GRAPHLIFE": "", "GRAPHLIFE_LOG_DIR": ""}, [("time_captures", {"rounds": 5})]
        times = _time(sglang_launch.launch, Path(folder), options=SGLANG, env=env, steps=steps)
    for way in ("audit on", "audit off"):
        yield _verdict(f"sglang capture, {way}", times["bare"], times[way], CAPTURE_TARGET)
    yield (
        f"sglang, one search of the heap by the audit: {1e3 * median(times['search']):.0f} ms",
        None,
    )
