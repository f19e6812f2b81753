"""SGLang's HTTP server. The first argument names one of these schedulers; the rest are its own."""

import os
import sys

import torch

from tests.support.engines import stopwatch


def on_first_gpu(server_args, ports, gpu_id, *args, **kwargs):
    from sglang.srt.managers.scheduler import run_scheduler_process

    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL allows a GPU one rank of each host
    run_scheduler_process(server_args, ports, 0, *args, **kwargs)


def disturbed(server_args, *args, **kwargs):
    from sglang.srt.managers.scheduler import run_scheduler_process

    from tests.support.engines import sglang_probes  # late, since it imports graphlife

    sglang_probes.allow_disturbances()
    shares_gpu = torch.cuda.device_count() < server_args.tp_size
    (on_first_gpu if shares_gpu else run_scheduler_process)(server_args, *args, **kwargs)


def with_frozen_metadata(*args, **kwargs):
    from sglang.srt.managers.scheduler import Scheduler

    from tests.support.engines import sglang_probes

    init_model_worker = Scheduler.init_model_worker

    def and_freeze(scheduler):
        init_model_worker(scheduler)
        sglang_probes.freeze_the_metadata(scheduler, "DECODE", 4)

    Scheduler.init_model_worker = and_freeze
    disturbed(*args, **kwargs)


def timed(*args, **kwargs):
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

    init_model_worker = Scheduler.init_model_worker

    def with_stopwatch(scheduler):
        stopwatch.attach(scheduler, "init_all_cuda_graphs")
        init_model_worker(scheduler)

    Scheduler.init_model_worker = with_stopwatch
    stopwatch.wait_for_turn()
    run_scheduler_process(*args, **kwargs)


def main(scheduler, *arguments):
    from sglang.srt.plugins import load_plugins

    load_plugins()  # first, as in SGLang's own launcher
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    schedulers = on_first_gpu, disturbed, with_frozen_metadata, timed
    run = {each.__name__: each for each in schedulers}[scheduler]
    launch_server(prepare_server_args([*arguments]), run_scheduler_process_func=run)


if __name__ == "__main__":
    main(*sys.argv[1:])
