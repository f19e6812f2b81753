"""The parts of a verdict."""

from typing import Literal

import msgspec

Kind = Literal["error", "absent", "unfinished", "mismatch", "store", "dangling", "leak"]


class Problem(msgspec.Struct):
    """``rank`` is to blame, if one is. ``remedy`` is empty where ``text`` has it."""

    kind: Kind
    rank: int | None
    session: str
    text: str
    remedy: str = ""
    topic: str = ""


class Wait(msgspec.Struct):
    """``seconds`` is ``None`` if the logs of ``ranks`` end in it."""

    ranks: list[int]
    awaited: list[int]
    session: str
    purpose: str
    seconds: float | None


class Remark(msgspec.Struct):
    """A warning."""

    ranks: list[int]
    event: str
    text: str
    topic: str = ""


class Repeat(msgspec.Struct):
    """The extent of many problems or warnings that share a ``topic``."""

    topic: str
    ranks: list[int]
    graphs: list[str]
    buffers: int
