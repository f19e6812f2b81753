"""Reads the environment variables that configure every adapter."""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Self, TypeVar

import attrs

from graphlife.comm.communicator import LARGEST_CALL
from graphlife.core.errors import UsageError
from graphlife.core.settings import (
    Mode,
    default_check,
    default_mode,
    default_stall,
    default_tuning,
    seconds,
)
from graphlife.core.sizes import Policy

_T = TypeVar("_T")

_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?", re.ASCII)


@attrs.frozen
class EngineSettings:
    is_strict: bool = False
    all_reduce: bool = False
    all_reduce_max_bytes: int | None = None
    dcp: bool = False
    check: bool = True
    policy: Policy = attrs.Factory(Policy)
    timeout: float = 1800.0  # as torch's for gloo, since one rank may compile for all
    stall: float | None = 60.0

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return None unless ``GRAPHLIFE`` is on. An empty variable counts as unset."""
        if not _switch("GRAPHLIFE"):
            return None
        default_mode()  # so that a bad value stops the boot before it loads a model
        default_tuning()
        sizes = "a size from 1 byte to 1 GiB, such as 65536, 64KB or 64 KiB"
        times = "seconds, above 0 and up to a week, such as 600"
        return cls(
            is_strict=_switch("GRAPHLIFE_STRICT"),
            all_reduce=_switch("GRAPHLIFE_ALL_REDUCE"),
            all_reduce_max_bytes=_read("GRAPHLIFE_ALL_REDUCE_MAX", _size, sizes),
            dcp=_switch("GRAPHLIFE_DCP"),
            check=default_check() is not Mode.OFF,
            policy=Policy(
                is_lazy=_is_second("GRAPHLIFE_CAPTURE", "boot", "lazy"),
                skips=_is_second("GRAPHLIFE_ON_ERROR", "raise", "skip"),
            ),
            timeout=_read("GRAPHLIFE_TIMEOUT", seconds, times) or cls().timeout,
            stall=default_stall(),
        )


def _read(name: str, parse: Callable[[str], _T | None], accepts: str) -> _T | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if (value := parse(text.lower())) is None:
        raise UsageError(f"{name} is {text!r}. It accepts {accepts}.")
    return value


def _switch(name: str) -> bool:
    return bool(_read(name, _SWITCHES.get, "1, true, on or yes, and 0, false, off or no"))


def _is_second(name: str, default: str, other: str) -> bool:
    return bool(_read(name, {default: False, other: True}.get, f"{default} or {other}"))


def _size(text: str) -> int | None:
    if not (found := _SIZE.fullmatch(text)):
        return None
    nbytes = Decimal(found[1]) * 1024 ** " kmg".index(found[2] or " ")
    return int(nbytes) if 1 <= nbytes <= LARGEST_CALL and nbytes == int(nbytes) else None
