"""One of several vLLM engines that boot together, and then take turns at being timed."""

import contextlib
import json
import sys
import time
from pathlib import Path

from filelock import FileLock
from vllm_rank import generate, pass_for_a_later_torch

PATIENCE = 300
ROUNDS, STEPS, BATCH = 9, 100, 8


def meet(plan, place):
    room = Path(plan["shared"], place)
    room.mkdir(exist_ok=True)
    (room / Path.cwd().name).touch()
    deadline = time.monotonic() + PATIENCE
    while len([*room.iterdir()]) < plan["engines"]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not every engine came to {place}")
        time.sleep(0.05)


@contextlib.contextmanager
def timed_alone(plan, place, seconds):
    meet(plan, f"before {place}")
    with FileLock(Path(plan["shared"], "turn"), timeout=PATIENCE):
        began = time.perf_counter()
        yield
        seconds.append(time.perf_counter() - began)
    meet(plan, f"after {place}")


def main(options, plan):
    pass_for_a_later_torch()
    from vllm import LLM
    from vllm.v1.worker.gpu_worker import Worker

    captures, decodes, warm_up = [], [], Worker.compile_or_warm_up_model

    def with_timed_capture(worker):
        runner = worker.model_runner
        runner.capture_model = timed_alone(plan, "capture", captures)(runner.capture_model)
        return warm_up(worker)

    Worker.compile_or_warm_up_model = with_timed_capture
    llm, prompts = LLM(**options), [[token] for token in range(BATCH)]
    generate(llm, prompts, STEPS)
    for number in range(ROUNDS):
        with timed_alone(plan, f"decode {number}", decodes):
            generate(llm, prompts, STEPS)
    steps = [seconds / STEPS for seconds in decodes]
    Path("times.json").write_text(json.dumps({"capture": captures, "decode step": steps}))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
