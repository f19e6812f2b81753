"""Checked calls into the CUDA driver."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from graphlife.core.errors import GraphlifeError

__all__ = ["DriverError", "call", "context", "cu", "new_stream", "outside_capture"]


class DriverError(GraphlifeError):
    """The driver refused a call."""


def call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    """Raise on failure; else return the call's first result, if it has one."""
    status, *results = function(*args)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(index: int) -> Any:
    call(cu.cuInit, 0)
    return call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))


@contextlib.contextmanager
def context(index: int) -> Iterator[None]:
    """Use torch's context for a GPU, which a new thread does not have current."""
    call(cu.cuCtxPushCurrent, _primary_context(index))
    try:
        yield
    finally:
        call(cu.cuCtxPopCurrent)


@contextlib.contextmanager
def outside_capture(index: int) -> Iterator[None]:
    """Allow set-up calls, such as an allocation, that would invalidate a running capture."""
    with context(index):
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            yield
        finally:
            call(cu.cuThreadExchangeStreamCaptureMode, previous)


def new_stream(index: int) -> int:
    """Create a stream that nobody else gets. torch hands out the same 32 again and again."""
    with outside_capture(index):
        return int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
