"""Cheap driver calls, and reads of the driver's host memory.

``cuda.bindings`` builds several objects for each call, which is more than the audit may spend on
a graph's node. So these go through ``ctypes``.
"""

import ctypes
import functools
import threading
from typing import Any

from graphlife.devices.cuda.driver import DriverError

HIGHEST_ADDRESS = 1 << 48

MEMORY = memoryview((ctypes.c_char * HIGHEST_ADDRESS).from_address(0))
"""This process's own memory, by address."""


class _Zeros(ctypes.Structure):
    _fields_ = (("zeros", ctypes.c_char * (96 << 10)),)


_ZEROS = _Zeros()
_libc = ctypes.CDLL(None)
_thread = threading.local()
_ignore = ctypes.PYFUNCTYPE(ctypes.c_int, _Zeros)(("getpid", _libc))


@functools.cache
def function(name: str, arguments: int) -> Any:
    """A driver function whose arguments are all pointers or integers. It returns its status."""
    try:
        found = ctypes.PyDLL("libcuda.so.1")[name]  # too brief to be worth releasing the GIL
    except AttributeError:
        raise DriverError(f"the driver is too old to have {name}") from None
    found.argtypes = [ctypes.c_void_p] * arguments
    return found


def call(name: str, *arguments: object) -> None:
    if status := function(name, len(arguments))(*arguments):
        raise DriverError(f"{name} failed with error {status}")


def clear_stack() -> None:
    """Zero this thread's stack below the caller, by passing a large argument that nobody reads.

    torch leaves parts of kernel parameters unset, as in ``cat``. They then hold what was on the
    stack before, such as the address of a warm-up's output.
    """
    if _stack_bytes() >= 1 << 20:
        _ignore(_ZEROS)


def _stack_bytes() -> int:
    if not hasattr(_thread, "stack_bytes"):
        attributes, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
        if not _libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
            _libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            _libc.pthread_attr_destroy(attributes)
        _thread.stack_bytes = size.value
    return int(_thread.stack_bytes)
