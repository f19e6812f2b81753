"""The format of a flight record, and its reader. ``docs/monitor.md`` describes the layout.

A report reads records too, so this module needs no torch.
"""

import enum
import struct
import zlib
from typing import Any, NamedTuple, TypeVar

import msgspec

FORMAT_VERSION = 1
MAGIC = b"graphlife flight record\n"
FOLDER, SUFFIX = "flight", ".record"

SLOTS = 2048
"""Twice the launches that CUDA queues, so the one that the device is stuck in is still there."""

VERSION = struct.Struct("<I")
BLOCK = struct.Struct("<II")
"""The length and the CRC-32 of the JSON that follows."""
ENTRY = struct.Struct("<QdQB103s")
"""Number, time, count, flags, and then the owner and the label with a NUL between them."""
FLAGS_OFFSET = 24
MARK = struct.Struct("<I")

STATUS_AT = len(MAGIC) + VERSION.size
MARKS_AT = 4096
ENTRIES_AT = MARKS_AT + SLOTS * MARK.size
USAGE_AT = ENTRIES_AT + SLOTS * ENTRY.size
SIZE = USAGE_AT + (256 << 10)

IS_LAUNCHING, IS_ALONE = 1, 2
"""An entry's flags: the host is in this eager or piecewise step; its session has one rank."""

_T = TypeVar("_T")


class RecordError(Exception):
    """Says what is wrong with a record, in words that can follow its name."""


class Progress(enum.IntEnum):
    """How far the device is with a launch. All but the first are the low bits of a `mark`."""

    QUEUED = 0
    RUNNING = 1
    FINISHED = 2
    UNKNOWN = 3


class Stage(enum.StrEnum):
    SERVING = "serving"
    CLOSING = "closing"
    CLOSED = "closed"
    EXITED = "exited"
    """Python has ended with a session that was not closed."""


class Status(msgspec.Struct):
    """What the monitor writes at each tick.

    Attributes:
        waited: Seconds for which the rank's oldest unfinished launch has not moved.
        has_reported: Whether it is the rank that has logged the stall which it sees.
    """

    rank: int
    process: str
    time: float
    stage: Stage = Stage.SERVING
    waited: float = 0.0
    sees_stall: bool = False
    has_reported: bool = False
    is_faulted: bool = False


class Batches(msgspec.Struct):
    """The steps of one owner's graphs of one mode.

    Attributes:
        sizes: How many steps had each number of real rows.
        rows: The real rows of all steps.
        padding: The rows that their graphs ran besides.
    """

    sizes: dict[int, int] = {}
    rows: int = 0
    padding: int = 0


class Usage(msgspec.Struct):
    """Counts since the process began, each by owner and then by label, mode or reason.

    Attributes:
        is_partial: There were too many graphs or sizes to store them all.
    """

    replays: dict[str, dict[str, int]] = {}
    batches: dict[str, dict[str, Batches]] = {}
    eager: dict[str, dict[str, int]] = {}
    is_partial: bool = False


class Launch(NamedTuple):
    """A replay, or with no ``label`` an eager step. It is the ``nth`` of its kind."""

    number: int
    time: float
    owner: str
    label: str
    nth: int
    progress: Progress
    flags: int

    @property
    def is_unfinished(self) -> bool:
        return self.progress in (Progress.QUEUED, Progress.RUNNING)

    @property
    def is_launching(self) -> bool:
        """Whether the device has begun an eager or piecewise step that the host is still in."""
        return self.progress == Progress.RUNNING and bool(self.flags & IS_LAUNCHING)

    @property
    def can_stall(self) -> bool:
        """False for an eager step that the host is still in, as it may be while it compiles."""
        return self.is_unfinished and bool(self.label or not self.is_launching)

    @property
    def identity(self) -> tuple[str, str, int]:
        """What is the same on all ranks that run a step together."""
        return self.owner, self.label, self.nth

    def __str__(self) -> str:
        if self.label:
            return f"graph {self.label!r} of {self.owner!r}, replay {self.nth:,}"
        return f"eager step {self.nth:,} of {self.owner!r}"


def mark(number: int, progress: Progress) -> int:
    """Return what the device writes once the launch with this number has come that far."""
    return (number << 2 | progress) & 0xFFFFFFFF


def block(content: msgspec.Struct) -> bytes:
    text = msgspec.json.encode(content)
    return BLOCK.pack(len(text), zlib.crc32(text)) + text


class Record:
    """Reads a record from bytes, or from memory that its process still writes."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        if memory[: len(MAGIC)] != MAGIC:
            raise RecordError("is no flight record")
        if len(memory) >= STATUS_AT:
            (version,) = VERSION.unpack_from(memory, len(MAGIC))
            if version != FORMAT_VERSION:
                raise RecordError(
                    f"has format {version}, and this release reads format {FORMAT_VERSION}"
                )
        if len(memory) != SIZE:
            raise RecordError(f"has {len(memory):,} bytes, and a flight record has {SIZE:,}")

    def status(self) -> Status:
        return self._block(STATUS_AT, MARKS_AT, Status, "header")

    def usage(self) -> Usage:
        return self._block(USAGE_AT, SIZE, Usage, "table of counts")

    def launch(self, number: int) -> Launch | None:
        """Return None if it has not been recorded, or has been overwritten."""
        found = self._in_slot(number % SLOTS)
        return found if found is not None and found.number == number else None

    def launches(self) -> list[Launch]:
        """Return all that it has, oldest first."""
        return sorted(filter(None, map(self._in_slot, range(SLOTS))))

    def _in_slot(self, slot: int) -> Launch | None:
        at = ENTRIES_AT + slot * ENTRY.size
        number, time, count, flags, name = ENTRY.unpack_from(self._memory, at)
        if not number or number % SLOTS != slot or not 0 < time < 1e10:
            return None
        (written,) = MARK.unpack_from(self._memory, MARKS_AT + slot * MARK.size)
        is_its_own = written == mark(number, progress := Progress(written & 3))
        progress = progress if is_its_own else Progress.QUEUED
        owner, _, label = name.rstrip(b"\0").decode(errors="replace").partition("\0")
        return Launch(number, time, owner, label, count, progress, flags)

    def _block(self, start: int, end: int, kind: type[_T], what: str) -> _T:
        length, checksum = BLOCK.unpack_from(self._memory, start)
        text = self._memory[start + BLOCK.size : min(end, start + BLOCK.size + length)]
        try:
            if zlib.crc32(text) == checksum:
                return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise RecordError(f"has a damaged {what} ({error})") from error
        raise RecordError(f"has a torn or damaged {what}")
