"""An SGLang engine whose decode steps are timed: see ``turns``.

A signal has the scheduler change its hooks, since a call by ``collective_rpc`` would count as a
weight update, and have the next step checked.
"""

import contextlib
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

from graphlife.core.deadline import Deadline
from tests.support.engines import turns

WANTED = Path("hooks.txt")
CHANGE = signal.SIGRTMIN  # LLVM takes SIGUSR1 and SIGUSR2 for itself once Triton compiles


def run_scheduler(*args, **kwargs):
    from sglang.srt.managers.scheduler import run_scheduler_process

    def change_hooks(*_):
        kept.close()
        kept.enter_context(turns.keeping("sglang", WANTED.read_text()))
        WANTED.unlink()

    kept = contextlib.ExitStack()
    signal.signal(CHANGE, change_hooks)
    run_scheduler_process(*args, **kwargs)


def main(options, plan):
    from sglang.srt.entrypoints.engine import Engine

    def keep(hooks):
        time.sleep(0.02)  # the overlap scheduler runs one step more than it answers with
        WANTED.write_text(hooks)
        os.kill(engine.get_all_child_pids()[0], CHANGE)
        if not Deadline(turns.PATIENCE).poll(lambda: not WANTED.exists()):
            raise TimeoutError("the scheduler has not changed its hooks")
        return contextlib.nullcontext()

    Engine.run_scheduler_process_func = staticmethod(run_scheduler)
    greedy = {"temperature": 0, "max_new_tokens": turns.STEPS, "ignore_eos": True}
    with Engine(**options) as engine:
        batch = functools.partial(engine.generate, input_ids=turns.PROMPTS, sampling_params=greedy)
        turns.time_steps(plan, batch, keep)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
