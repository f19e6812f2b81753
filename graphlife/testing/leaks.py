"""Checks for leaks in graphlife's ledger, the operating system's counts and torch's allocator."""

import collections
import gc
from pathlib import Path

import attrs
import torch

from graphlife.core.ledger import ResourceInfo, live_resources
from graphlife.devices.cpu import memory
from graphlife.monitor import monitor

_RECORDERS_DESCRIPTORS = 2
"""Its shared memory and the mapping of it, which last as long as the process."""


@attrs.frozen
class Usage:
    resources: tuple[ResourceInfo, ...]
    counts: dict[str, int]


def usage() -> Usage:
    """Return a baseline for `assert_no_leaks`.

    Take it after one warm-up: CUDA, cuBLAS and the store keep what their first use allocates.
    """
    gc.collect()
    lasting = _RECORDERS_DESCRIPTORS if monitor.existing() else 0
    counts = {"file descriptors": sum(1 for _ in Path("/proc/self/fd").iterdir()) - lasting}
    counts["shared mappings"] = Path("/proc/self/maps").read_text().count(memory.NAME)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        counts["allocated device bytes"] = torch.cuda.memory_allocated()
        counts["reserved device bytes"] = torch.cuda.memory_reserved()
    return Usage(tuple(live_resources()), counts)


def assert_no_leaks(baseline: Usage | None = None) -> None:
    """Fail if this process holds more than at ``baseline``.

    Without one, fail if it holds any ledger entry or shared mapping at all.
    """
    before, now = baseline or Usage((), {"shared mappings": 0}), usage()
    extra = collections.Counter(now.resources) - collections.Counter(before.resources)
    leaks = [f"{r.kind} {r.name!r} of {r.owner!r}, {r.nbytes} bytes" for r in extra.elements()]
    leaks += [
        f"{what}: {now.counts[what]}, up from {count}"
        for what, count in before.counts.items()
        if now.counts[what] > count
    ]
    if leaks:
        raise AssertionError("not released:" + "".join(f"\n  - {leak}" for leak in leaks))
