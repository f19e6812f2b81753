"""What Linux tells of another rank's process."""

import functools
import os
from pathlib import Path

_IS_EXITING = 0x4
"""Linux's ``PF_EXITING``. A killed process that has a GPU takes a while to become a zombie."""


def this_process() -> tuple[str, int]:
    """Return the namespace in which this pid is unique (kernel and container), and the pid."""
    return _namespace(pid := os.getpid()), pid


def has_ended(namespace: str, pid: int) -> bool:
    """Return False for a process on another host or in another container, which cannot be seen."""
    if namespace != this_process()[0]:
        return False
    fields = _stat(pid)
    return not fields or fields[0] in "ZX" or bool(int(fields[6]) & _IS_EXITING)


def is_stopped(pid: int) -> bool:
    """Return whether a signal or a debugger holds it."""
    return _stat(pid)[:1] in (["T"], ["t"])


@functools.cache
def _namespace(pid: int) -> str:
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{kernel}/{Path('/proc/self/ns/pid').readlink()}"


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []
