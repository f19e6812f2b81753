"""Lets ranks that share a GPU run at once. Otherwise they take turns, and timings mean nothing."""

import contextlib
import os
import subprocess
import tempfile

import torch

CONTROL = "nvidia-cuda-mps-control"


@contextlib.contextmanager
def shared_gpu(world_size):
    """Yield the ranks' environment: that of a private MPS daemon if there are too few GPUs."""
    if torch.cuda.device_count() >= world_size:
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:
        env = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        options = {"env": {**os.environ, **env}, "check": True, "timeout": 60}
        subprocess.run([CONTROL, "-d"], **options)
        try:
            yield env
        finally:
            subprocess.run([CONTROL], input=b"quit\n", **options)
