"""One rank of a vLLM engine: boots, generates, shuts down, and writes what it saw."""

import contextlib
import faulthandler
import json
import os
import sys
from pathlib import Path

import torch

import graphlife
from graphlife.testing import inject
from tests.support.engines import watching

RANK = int(os.environ["RANK"])
SHUTDOWN = 30
"""Seconds until a shutdown counts as hung."""


def boot(options, fails=False):
    from vllm import LLM

    from tests.support.engines.vllm_workers import sample_without_triton

    sample_without_triton()
    with contextlib.ExitStack() as faults:
        if fails:  # the first draft's session opens after `start`, `boot` and the target's

            def arm():
                faults.enter_context(inject("capture.end"))

            faults.enter_context(inject("open", arm, rank=1, skip=3))
        return LLM(**options)


def generate(llm, prompts, count):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    done = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    return [list(request.outputs[0].token_ids) for request in done]


def rank_state():
    from graphlife_vllm import rank

    return rank.states[-1] if rank.states else None


def epochs():
    return watching.epochs(rank_state()) if rank_state() else {}


def states():
    return [session.state for session in rank_state().boots.sessions]


def outgrow_the_workspace():
    from vllm.v1.worker.workspace import current_workspace_manager

    manager = current_workspace_manager()
    manager._locked = False
    manager.get_simultaneous(((64 << 20,), torch.uint8))
    torch.cuda.empty_cache()


def main(options, plan):
    llm, report = boot(options, plan.get("fails")), {}
    before = epochs()
    report["answers"] = [generate(llm, plan["prompts"], plan["tokens"])]
    report["ran"] = sorted(name for name, epoch in epochs().items() if epoch != before.get(name))
    if plan.get("sleeps"):
        llm.sleep(level=1)
        report["states"] = states()
        for tag in ("weights", "kv_cache"):
            llm.wake_up([tag])
            report["states"] += states()
    if plan.get("grows"):
        outgrow_the_workspace()
    report["answers"].append(generate(llm, plan["prompts"], plan["tokens"]))
    report["resources"] = [[r.owner, r.kind, r.name] for r in graphlife.live_resources()]
    report["findings"] = (
        [f.message for s in rank_state().boots.sessions for f in s.verify()] if rank_state() else []
    )

    faulthandler.dump_traceback_later(SHUTDOWN, exit=True)
    llm.llm_engine.engine_core.shutdown()
    report["left"] = [resource.name for resource in graphlife.live_resources()]
    Path(f"report-{RANK}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
