"""Workers for ``vllm serve --worker-cls``."""

import faulthandler
import functools
import os
from pathlib import Path

from safetensors.torch import load_file
from vllm.config import ParallelConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu_worker import Worker

from tests.support.engines import disturbances, stopwatch


def sample_without_triton():
    """Greedy decoding never runs the top-k kernel, which takes each rank 40 s to compile."""
    topk_topp_triton._supported_device = lambda: False


class OnFirstGpu(Worker):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL allows a GPU one rank of each host
        self.local_rank = 0
        self.parallel_config.assigned_physical_gpu_ids = None
        ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
        sample_without_triton()
        super().init_device()

    def shutdown(self):
        faulthandler.dump_traceback_later(20)  # shows where one that hangs waits
        super().shutdown()


class WithAStaleLength(OnFirstGpu):
    """Its full graph of four requests reads a copy of their lengths, which no step updates."""

    def capture_with_a_copy(self, prepare_attn, batch, *args, for_capture=False, **kwargs):
        if for_capture and batch.num_reqs == 4:
            batch.seq_lens = batch.seq_lens.clone()
            self.copies.append(batch.seq_lens)  # so that the audit has nothing to find
        return prepare_attn(batch, *args, for_capture=for_capture, **kwargs)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.copies, state = [], self.model_runner.model_state
        state.prepare_attn = functools.partial(self.capture_with_a_copy, state.prepare_attn)


class Disturbed:
    """For ``--worker-extension-cls``. A file ``late-<rank>`` delays that rank's next decode."""

    def init_worker_extension(self):
        if Path("impatient").exists():
            disturbances.lose_patience()
        # These two need a model that is not compiled. The class is the first half of an MLP.
        if Path("short-1").exists():
            disturbances.run_short_in(MergedColumnParallelLinear)
        if Path("derailed").exists():
            disturbances.derail_in(MergedColumnParallelLinear)
        execute_model = self.model_runner.execute_model

        def late_execute_model(scheduler_output, *args, **kwargs):
            if scheduler_output.scheduled_cached_reqs.req_ids:
                disturbances.be_late_if_asked()
            return execute_model(scheduler_output, *args, **kwargs)

        self.model_runner.execute_model = late_execute_model

    def rebind_and_load(self, path):
        """As a trainer's extension does. Returns the memory from before."""
        memory, model = disturbances.memory(), self.get_model()
        if disturbances.is_asked("rebind"):
            disturbances.rebind(model)
        model.load_weights(load_file(f"{path}/model.safetensors").items())
        return memory


class Timed(Worker):
    def init_device(self):
        stopwatch.wait_for_turn()
        super().init_device()
        stopwatch.attach(self.model_runner, "capture_model")
