"""What the vLLM adapter adds to capture and to decoding, with our communicators off."""

import concurrent.futures
import importlib.util
import json
import tempfile
from pathlib import Path
from statistics import median

from engines.vllm_launch import launch

WAYS = {
    "bare": {"GRAPHLIFE": ""},
    "audit on": {"GRAPHLIFE_LOG_DIR": ""},
    "audit off": {"GRAPHLIFE_LOG_DIR": "", "GRAPHLIFE_AUDIT": "off"},
}
COPIES = 3
TARGETS = {"capture": 0.10, "decode step": 0.01}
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
OPTIONS = {
    "load_format": "dummy",
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 1 << 30,
    "compilation_config": {},
}


def _time(shared, way, copy):
    folder = shared / f"{way} {copy}"
    (folder / "target").mkdir(parents=True)
    (folder / "target" / "config.json").write_text(json.dumps(LLAMA_1B))
    plan = {"shared": str(shared), "engines": COPIES * len(WAYS)}
    (done,) = launch(folder, options=OPTIONS, env=WAYS[way], program="vllm_timed", **plan)
    if done.returncode:
        raise RuntimeError(f"vLLM failed with {way}:\n{done.stderr[-4000:]}")
    return json.loads((folder / "times.json").read_text())


def overhead():
    if not importlib.util.find_spec("vllm"):
        yield "vllm: it is not installed", None
        return
    with (
        tempfile.TemporaryDirectory() as shared,
        concurrent.futures.ThreadPoolExecutor(COPIES * len(WAYS)) as pool,
    ):
        jobs = {w: [pool.submit(_time, Path(shared), w, n) for n in range(COPIES)] for w in WAYS}
        times = {way: [job.result() for job in copies] for way, copies in jobs.items()}
    for what, target in TARGETS.items():
        each = {way: sorted(median(copy[what]) for copy in times[way]) for way in WAYS}
        for way, seconds in each.items():
            growth = median(seconds) / median(each["bare"]) - 1
            listed = ", ".join(f"{1e3 * one:.4g}" for one in seconds)
            verdict = "" if way == "bare" else f"; adds {growth:.1%} (target: at most {target:.0%})"
            yield f"vllm {what}, {way}: {listed} ms{verdict}", growth <= target if verdict else None
