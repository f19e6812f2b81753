"""Workers for ``vllm serve --worker-cls``."""

import os

from vllm.config import ParallelConfig
from vllm.v1.worker.gpu_worker import Worker

from engines import stopwatch


class OnFirstGpu(Worker):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL allows a GPU one rank of each host
        self.local_rank = 0
        self.parallel_config.assigned_physical_gpu_ids = None
        ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
        super().init_device()


class Timed(Worker):
    def init_device(self):
        stopwatch.wait_for_turn()
        super().init_device()
        stopwatch.attach(self.model_runner, "capture_model")
