"""Reads NCCL's two registration variables as NCCL does: from the environment, then its files."""

import ctypes
import errno
import os
import pwd
from pathlib import Path
from typing import NamedTuple

from graphlife import _torch_compat

GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
"""Whether NCCL registers the buffers of a collective that is being captured."""
LOCAL_REGISTER = "NCCL_LOCAL_REGISTER"
"""Whether ``ncclCommRegister`` does anything. ``nccl2`` calls it for every graph pool."""
SYSTEM_FILE = Path("/etc/nccl.conf")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.getenv.restype = ctypes.c_char_p
_libc.strtoll.restype = ctypes.c_longlong


class Setting(NamedTuple):
    """A variable's value. ``source`` says how and where it is set, unless it is NCCL's default."""

    is_on: bool
    source: str | None = None

    def __str__(self) -> str:
        return "on" if self.is_on else "off"


cached: dict[str, Setting] = {}
"""The values that NCCL may have cached. It reads each once, but a small collective may not ask."""


def effective(name: str) -> Setting:
    """Return "on" if NCCL may have cached that, and else the value that it would read now."""
    return cached[name] if name in cached and cached[name].is_on else read(name)


def mark_cached(name: str) -> None:
    cached[name] = effective(name)


def read(name: str) -> Setting:
    """Parse a variable that is on by default. An empty value hides the files, and means "on"."""
    text, place = _find(name.encode())
    if not text:
        return Setting(True)
    ctypes.set_errno(0)
    rest = ctypes.c_char_p()
    number = _libc.strtoll(text, ctypes.byref(rest), 0)
    is_on = number != 0 or ctypes.get_errno() == errno.ERANGE
    if rest.value == text:  # a word, such as "false": the default from NCCL 2.32, and 0 before
        is_on = (_torch_compat.nccl_version() or ()) >= (2, 32)
    return Setting(is_on, f"{name}={os.fsdecode(text)!r} in {place}")


def _find(name: bytes) -> tuple[bytes | None, str]:
    # Not os.environ, which misses what C code has set.
    if (text := _libc.getenv(name)) is not None:
        return text, "the environment"
    for path in _files():
        if os.access(path, os.R_OK) and path.is_file():
            for line in path.read_bytes().split(b"\n"):
                if line.startswith(name + b"="):
                    return line.partition(b"=")[2], str(path)
    return None, ""


def _files() -> list[Path]:
    if chosen := os.environ.get("NCCL_CONF_FILE"):
        return [Path(chosen), SYSTEM_FILE]
    home = _home()
    return [SYSTEM_FILE] if home is None else [Path(f"{home}/.nccl.conf"), SYSTEM_FILE]


def _home() -> str | None:
    """Return NCCL's home directory: the password database's before 2.30.3, then ``$HOME``."""
    version = _torch_compat.nccl_version()
    if version is None or version >= (2, 30, 3):
        return os.environ.get("HOME")
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None
