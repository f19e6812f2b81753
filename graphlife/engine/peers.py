"""Tells whether another rank's process has ended, so that a shutdown does not wait for it."""

import os
from pathlib import Path

_IS_EXITING = 0x4
"""Linux's ``PF_EXITING``. A killed process that has a GPU takes a while to become a zombie."""


def this_process() -> tuple[str, int]:
    """Its pid, after what makes that unique: the running kernel, and the pid namespace."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{kernel}/{Path('/proc/self/ns/pid').readlink()}", os.getpid()


def has_ended(namespace: str, pid: int) -> bool:
    """False for a process on another host or in another container, which cannot be seen."""
    if namespace != this_process()[0]:
        return False
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    fields = status.rpartition(")")[2].split()
    return fields[0] in "ZX" or bool(int(fields[6]) & _IS_EXITING)
