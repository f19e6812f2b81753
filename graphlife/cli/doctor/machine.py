"""Checks the versions, the GPUs and the PCIe paths between them."""

import collections
import itertools
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from graphlife.cli.doctor.check import Check, failed, ok, warning
from graphlife.core.errors import summarize
from graphlife.core.versions import release_of

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_MIN_DRIVER_FOR_AUDIT = 12040


def versions() -> Iterator[Check]:
    release = release_of("graphlife") or "from source"
    yield ok(f"graphlife {release}, Python {platform.python_version()}, torch {torch.__version__}")
    if platform.system() != "Linux":
        yield warning(f"this is {platform.system()}", "The kernels need Linux.")
    if not torch.cuda.device_count():
        return
    from graphlife.devices.cuda import compiler, driver

    if dist.is_nccl_available():
        yield ok(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    else:
        yield warning("torch has no NCCL", "Install a build with it, for what the kernels leave.")
    number = driver.call(driver.cu.cuDriverGetVersion)
    text = f"a driver for CUDA {number // 1000}.{number % 1000 // 10}"
    if number >= _MIN_DRIVER_FOR_AUDIT:
        yield ok(f"{text}, torch for {torch.version.cuda}")
    else:
        yield warning(text, "Install one for 12.4 or later, or the audit cannot read kernels.")
    try:
        yield ok(f"NVRTC {compiler.version()}, cuda-bindings {release_of('cuda-bindings')}")
    except RuntimeError as error:
        remedy = "Install the cuda-bindings and NVRTC that this torch asks for."
        yield failed(f"the kernels cannot be compiled: {summarize(error)}", remedy)


def gpus() -> Iterator[Check]:
    if not (count := torch.cuda.device_count()):
        why = "sees no GPU" if torch.version.cuda else "is built without CUDA"
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        fix = fix if torch.version.cuda else "install a CUDA build of torch"
        yield warning(f"torch {why}", f"The CPU device works. For CUDA graphs, {fix}.")
        return
    sysfs_paths = []
    for index in range(count):
        gpu: Any = torch.cuda.get_device_properties(index)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        sysfs_paths.append((_PCI_DEVICES / address).resolve())
        yield ok(f"GPU {index}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {address}")
    pairs = collections.defaultdict(list)
    for a, b in itertools.combinations(range(count), 2):
        has_p2p = all(torch.cuda.can_device_access_peer(*pair) for pair in ((a, b), (b, a)))
        pairs[has_p2p, pci_path(sysfs_paths[a], sysfs_paths[b])].append(f"{a}-{b}")
    for (has_p2p, path), names in pairs.items():
        text = f"GPUs {', '.join(names)}: {'' if has_p2p else 'no '}peer access; on PCIe, {path}"
        remedy = (
            "Groups with such a pair use host memory, which is slower. See whether the GPUs "
            "support peer access, and whether ACS or the IOMMU blocks it."
        )
        yield ok(text) if has_p2p else warning(text, remedy)


def pci_path(a: Path, b: Path) -> str:
    """Describe the path between two devices in sysfs, where each lies below its bridges."""
    if not (a.exists() and b.exists()):
        return "a path that this system does not show"
    shared = [above for above in a.parents if above in b.parents]
    if any(above.parent.name.startswith("pci") for above in shared):  # below one root port
        return "through a switch"
    if any(above.name.startswith("pci") for above in shared):
        return "through a host bridge"
    nodes = {node.read_text() for place in (a, b) if (node := place / "numa_node").exists()}
    return "across NUMA nodes" if len(nodes) > 1 else "across host bridges"
