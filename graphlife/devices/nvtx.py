"""Shows each capture on a GPU as a range in Nsight Systems."""

import contextlib
from collections.abc import Iterator

import torch

from graphlife.core.capture import Capture


@contextlib.contextmanager
def follow(capture: Capture) -> Iterator[None]:
    """Not pushed and popped: other code may begin a capture in one range, and end it in another."""
    if capture.scope.device.name.type != "cuda":
        yield
        return
    name = f"graphlife capture {capture.label!a} of {capture.scope.name!a}"
    handle = torch.cuda.nvtx.range_start(name)
    try:
        yield
    finally:
        torch.cuda.nvtx.range_end(handle)
