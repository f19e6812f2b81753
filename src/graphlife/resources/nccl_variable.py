"""``NCCL_GRAPH_REGISTER`` as NCCL reads it: once, from the environment or else from its files."""

import ctypes
import errno
import os
import pwd
from pathlib import Path
from typing import NamedTuple

NAME = "NCCL_GRAPH_REGISTER"
SYSTEM_FILE = Path("/etc/nccl.conf")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.getenv.restype = ctypes.c_char_p
_libc.strtoll.restype = ctypes.c_longlong


class Setting(NamedTuple):
    """``source`` quotes the value and says where it stands. Without one, it is NCCL's default."""

    is_on: bool
    source: str | None = None

    def __str__(self) -> str:
        return "on" if self.is_on else "off"


frozen: Setting | None = None
"""What it was when NCCL first had cause to read it. Small collectives put the reading off."""


def in_force() -> Setting:
    """On, if NCCL has read that or yet may."""
    return frozen if frozen is not None and frozen.is_on else read(NAME)


def freeze() -> None:
    global frozen
    frozen = in_force()


def read(name: str) -> Setting:
    """A switch that is on by default. An empty value hides the files', and means the default."""
    text, place = _find(name.encode())
    if not text:
        return Setting(True)
    ctypes.set_errno(0)
    number = _libc.strtoll(text, None, 0)  # so a word, such as "true", is 0
    is_on = number != 0 or ctypes.get_errno() == errno.ERANGE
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
    try:
        home = pwd.getpwuid(os.getuid()).pw_dir  # NCCL ignores $HOME
    except KeyError:
        return [SYSTEM_FILE]
    return [Path(home, ".nccl.conf"), SYSTEM_FILE]
