"""Starts the ranks of a vLLM engine as processes. They share a GPU unless there are enough."""

import concurrent.futures
import json
import os
import socket
import subprocess
import sys

import torch

from tests.support import importable

SIZES = {"cudagraph_capture_sizes": [1, 2, 4, 6, 12]}
OPTIONS = {
    "model": "target",
    "skip_tokenizer_init": True,
    "dtype": "float16",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "gpu_memory_utilization": 0.04,
    "kv_cache_memory_bytes": 64 << 20,
    "attention_backend": "FLASH_ATTN",
    "disable_custom_all_reduce": True,
    "compilation_config": SIZES,
}
ENVIRONMENT = {
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "NCCL_IB_DISABLE": "1",
    **dict.fromkeys(("VLLM_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo"),
    # Few threads, and no optional package.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "PYTHONUNBUFFERED"), "1"),
}


def granting_peer_access(folder, ranks):
    """Returns the variables for ranks on one GPU. An engine's own test looks for a second one."""
    reach = {f"{a}->{b}": True for a in range(ranks) for b in range(ranks)}
    (folder / "gpu_p2p_access_cache_for_0.json").write_text(json.dumps(reach))
    caches = dict.fromkeys(("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), str(folder))
    return caches | {"VLLM_SKIP_P2P_CHECK": "0"}


def launch(folder, ranks=1, *, options=None, env=None, program="vllm_rank", **plan):
    """Runs in ``folder``, which has the models. Returns each rank's finished process."""
    options = {**OPTIONS, **(options or {})}
    if ranks > 1:
        options.setdefault("tensor_parallel_size", ranks)
        options["distributed_executor_backend"] = "external_launcher"
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    is_shared = torch.cuda.device_count() < ranks
    peer_access = granting_peer_access(folder, ranks) if is_shared else {}

    def start(rank):
        variables = {
            **ENVIRONMENT,
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_DISABLE_COMPILE_CACHE": "1",
            "VLLM_SKIP_P2P_CHECK": "0",
            "GRAPHLIFE": "1",
            "GRAPHLIFE_STRICT": "1",
            "GRAPHLIFE_LOG_DIR": str(folder),
            "VLLM_CACHE_ROOT": str(folder),
            "MASTER_PORT": str(port),
            "RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            "LOCAL_RANK": str(0 if is_shared else rank),
            **({"NCCL_HOSTID": f"rank-{rank}"} if is_shared else {}),
            **peer_access,
            **(env or {}),
        }
        done = subprocess.run(
            [sys.executable, "-m", f"tests.support.engines.{program}", json.dumps([options, plan])],
            env=os.environ | importable() | variables,
            cwd=folder,
            timeout=400,
            capture_output=True,
            text=True,
        )
        (folder / f"output-{rank}.txt").write_text(done.stdout + done.stderr)
        return done

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(start, range(ranks)))
