"""Measures graphlife against its speed targets, beside its rivals in the same run."""

import argparse
import sys

import torch

from benchmarks import (
    all_reduce,
    capture,
    dcp,
    engine_checks,
    engine_cost,
    engine_decode,
    engine_kernels,
    engine_lazy,
    growth,
    lifecycle,
    reporting,
    store,
)

BENCHMARKS = {
    "replay": lifecycle.replay,
    "million": lifecycle.million,
    "capture": capture.transaction,
    "audit": capture.audit,
    "pieces": capture.pieces,
    "growth": growth.collectors,
    "commit": lifecycle.commit,
    "all-reduce": all_reduce.latency,
    "norm": all_reduce.norm,
    "host": all_reduce.host,
    "identity": all_reduce.identity,
    "dcp": dcp.latency,
    "vllm-merge": dcp.direct_merge,
    "store": store.load,
    "report": reporting.million,
    "vllm": lambda: engine_cost.capture("vllm"),
    "sglang": lambda: engine_cost.capture("sglang"),
    "vllm-decode": lambda: engine_decode.overhead("vllm"),
    "sglang-decode": lambda: engine_decode.overhead("sglang"),
    "vllm-kernels": lambda: engine_kernels.latency("vllm"),
    "sglang-kernels": lambda: engine_kernels.latency("sglang"),
    "vllm-check": lambda: engine_checks.delay("vllm"),
    "sglang-check": lambda: engine_checks.delay("sglang"),
    "vllm-lazy": lambda: engine_lazy.lazy("vllm"),
    "sglang-lazy": lambda: engine_lazy.lazy("sglang"),
}
MARKS = {True: "ok    ", False: "MISSED", None: "      "}
ON_THE_CPU = "growth", "million", "store", "report"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; default: all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    if not (count := torch.cuda.device_count()) and set(names) - set(ON_THE_CPU):
        parser.error(f"every benchmark but {', '.join(ON_THE_CPU)} needs a GPU")
    machine = f"{count} x {torch.cuda.get_device_name()}" if count else "no GPU"
    print(f"{machine}, torch {torch.__version__}")
    is_met = True
    for name in names:
        for figure, meets_target in BENCHMARKS[name]():
            print(f"{MARKS[meets_target]} {figure}", flush=True)
            is_met &= meets_target is not False
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
