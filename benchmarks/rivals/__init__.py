"""Builds other projects' kernels from their wheels, with pip and nvcc, and calls them."""

import ctypes
import hashlib
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from torch.distributed import _symmetric_memory as symmetric_memory

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "rivals"
DOWNLOAD = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
NVCC = [
    "nvcc",
    "-O3",
    "-std=c++17",
    "--expt-relaxed-constexpr",
    "-w",
    "-shared",
    "-Xcompiler=-fPIC",
]


def _b12x(wheel, folder):
    """Its kernels and launcher, without the torch binding, which takes minutes to compile."""
    source = wheel.read("b12x/comm/pcie/pcie_dcp_a2a.cu").decode()
    kernels = source[: source.index("using fptr_t")]
    Path(folder, "source.cuh").write_text(re.sub(r"#include <(ATen|c10|torch)/.*", "", kernels))
    return [folder]


def _flashinfer(wheel, folder):
    roots = "flashinfer/data/include", "flashinfer/data/spdlog/include"
    wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(roots)])
    return [Path(folder, root) for root in roots]


SOURCES = {
    "flashinfer": ("flashinfer-python==0.7.8", _flashinfer),
    "flashinfer_norm": ("flashinfer-python==0.7.8", _flashinfer),
    "b12x": ("b12x==1.1.0", _b12x),
}
"""Each wrapper's wheel, and a function that unpacks its headers and returns their folders."""


def build(name, architecture=None):
    """The path of a rival's library, which is kept for the next run."""
    requirement, unpack = SOURCES[name]
    architecture = architecture or "sm_{}{}".format(*torch.cuda.get_device_capability())
    wrapper = HERE / f"{name}.cu"
    digest = hashlib.sha256(wrapper.read_bytes()).hexdigest()[:8]
    library = BUILD / f"{requirement.replace('==', '-')}-{architecture}-{digest}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*DOWNLOAD, "-d", folder, requirement], check=True, timeout=900)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                includes = [f"-I{each}" for each in unpack(wheel, folder)]
            BUILD.mkdir(parents=True, exist_ok=True)
            options = [f"-arch={architecture}", *includes, "-o", library, wrapper]
            subprocess.run([*NVCC, *options], check=True, timeout=900)
    return library


class Rival:
    """A library with a zeroed slab on every rank, for ``capacity`` bf16 numbers."""

    def __init__(self, me, library, capacity):
        self._library = ctypes.CDLL(library)
        nbytes = self._call("slab_bytes", me.world_size, capacity)
        self._slab = symmetric_memory.empty(nbytes, dtype=torch.uint8, device=me.device).zero_()
        torch.cuda.synchronize()
        handle = symmetric_memory.rendezvous(self._slab, me.group.group_name)
        self._slabs = (ctypes.c_int64 * me.world_size)(*handle.buffer_ptrs)
        self._common = ctypes.addressof(self._slabs), me.world_size, me.rank, capacity

    def launch(self, name, *arguments):
        numbers = (a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
        stream = torch.cuda.current_stream().cuda_stream
        if status := self._call(name, *self._common, *numbers, stream):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def _call(self, name, *numbers):
        function = getattr(self._library, name)
        function.restype = ctypes.c_int64
        return function(*map(ctypes.c_int64, numbers))
