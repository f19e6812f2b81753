"""An event as the report reads it. ``docs/events.md`` says which events have which fields."""

from typing import Annotated

import msgspec

NEWEST_FORMAT = 1

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Bytes = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class ReportError(Exception):
    """The report cannot be made or written. The message says why, and what to do."""


class Event(msgspec.Struct, gc=False):
    graphlife: int
    event: str
    time: _Time
    rank: _Count
    level: str = "info"
    host: str = ""
    pid: int = 0
    process: str = ""
    sequence: _Count | None = None
    session: str = ""
    message: str = ""
    error: str = ""
    reason: str = ""

    ranks: tuple[_Count, ...] = ()
    timeout: float = 0.0
    disposable: bool = False

    ballot: str = ""
    purpose: str = ""
    agreed: bool = False
    decider: str | None = None
    culprit: _Count | None = None
    absent: tuple[_Count, ...] = ()
    differs: bool = False
    peer: _Count | None = None
    cause: str = ""

    graph: str = ""
    buffer: str = ""
    labels: tuple[str, ...] = ()
    buffers: _Count = 0
    nodes: _Count = 0
    driver_nbytes: _Bytes | None = None
    holds: tuple[int, ...] = ()
    faults: _Count = 0
    is_stale: bool = False
    off: dict[str, str] | None = None
    details: dict[str, str] | None = None

    serial: int = -1
    kind: str = ""
    name: str = ""
    nbytes: _Bytes = 0
