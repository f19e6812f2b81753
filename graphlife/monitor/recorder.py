"""Writes this process's flight record: an entry for each launch, and the device's marks on it."""

import collections
import ctypes
import itertools
import mmap
import os
import threading
import time
import weakref
from pathlib import Path

from graphlife.core import events
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.device import Device, StreamWriter
from graphlife.monitor import record
from graphlife.monitor.record import (
    ENTRIES_AT,
    ENTRY,
    FLAGS_OFFSET,
    IS_LAUNCHING,
    SLOTS,
    Launch,
    Progress,
    Record,
    Status,
    Usage,
    mark,
)
from graphlife.monitor.usage import Call, Tally, counts

_RECENT = 16
"""How many launches before and after its oldest unfinished one a rank tells other hosts."""


class Track:
    """What is recorded as one launch: a graph, the pieces of one, or an owner's eager steps."""

    __slots__ = ("calls", "flags", "label", "last_piece", "name", "owner", "tally", "writer")

    def __init__(self, owner: str, label: str, ranks: Ranks, writer: StreamWriter) -> None:
        self.owner, self.label, self.writer = owner, label, writer
        self.name = f"{owner}\0{label}".encode(errors="replace")
        self.flags = record.IS_ALONE * (len(ranks) == 1) | IS_LAUNCHING * (not label)
        self.calls: collections.Counter[Call] = collections.Counter()
        self.tally: Tally | None = None  # until its first launch
        self.last_piece: int | None = None


class _Thread(threading.local):
    open: tuple[StreamWriter, int, int] | None = None  # with its stream and number


class Recorder:
    """The record is in shared memory, which the device and the host's other ranks reach too.

    The file in the log folder is a copy, made by ``pwrite``. If it were mapped instead, a full
    disk or a ``truncate`` would end the process with SIGBUS.

    Attributes:
        latest: The number of the latest launch.
        ranks: Those of each owner's session.
        has_failed: The device has refused a mark, as it does after a fault.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("graphlife-flight")
        os.ftruncate(self.descriptor, record.SIZE)
        self._memory = mmap.mmap(self.descriptor, record.SIZE)
        self._memory[: record.STATUS_AT] = record.MAGIC + record.VERSION.pack(record.FORMAT_VERSION)
        self._memory[-1] = ord("\n")  # so that a log which `cat` appends starts on its own line
        self._marks = (ctypes.c_uint32 * SLOTS).from_buffer(self._memory, record.MARKS_AT)
        self.record = Record(self._memory)
        self.latest = 0
        self.ranks: dict[str, Ranks] = {}
        self.has_failed = False
        self._numbers = itertools.count(1)
        self._oldest = 1
        self._writers: dict[Device, StreamWriter] = {}
        self._thread = _Thread()
        self._folder = ""
        self._copy: _Copy | None = None
        self.write_usage(Usage())

    @property
    def devices(self) -> list[Device]:
        return [*self._writers]

    def track(self, owner: str, label: str, device: Device, ranks: Ranks) -> Track:
        if device not in self._writers:
            self._writers[device] = device.stream_writer(self._marks)
        self.ranks[owner] = ranks
        return Track(owner, label, ranks, self._writers[device])

    def begin(self, track: Track) -> None:
        """Record a launch that this thread is about to make. Every replay runs this and `end`."""
        writer = track.writer
        if writer.is_capturing():
            return
        if self._thread.open:
            self.end()
        if (tally := track.tally) is None:
            tally = track.tally = counts.tally_of(track.owner, track.label)
            tally.set_calls(track.calls)
        tally.count += 1
        number = next(self._numbers)
        at = ENTRIES_AT + number % SLOTS * ENTRY.size
        entry = ENTRY.pack(number, time.time(), tally.count, track.flags, track.name)
        self._memory[at : at + ENTRY.size] = entry
        stream = writer.stream()
        self.latest, self._thread.open = number, (writer, stream, number)
        if self._copy is not None:
            self._save(entry, at)
        writer.write(stream, number % SLOTS, mark(number, _RUNNING))

    def end(self) -> None:
        """Have the device mark this thread's latest launch, once its stream's work is done."""
        if (found := self._thread.open) is not None:
            self._thread.open, (writer, stream, number) = None, found
            slot = number % SLOTS
            self._memory[ENTRIES_AT + slot * ENTRY.size + FLAGS_OFFSET] &= ~IS_LAUNCHING
            if not writer.write(stream, slot, mark(number, _FINISHED)):
                self.has_failed = True
                if self._marks[slot] != mark(number, _RUNNING):  # else the fault was in this one
                    self._marks[slot] = mark(number, Progress.UNKNOWN)

    def oldest_unfinished(self) -> Launch | None:
        """Return the oldest launch that can stall. Only the monitor calls this."""
        for number in range(max(self._oldest, self.latest - SLOTS + 1), self.latest + 1):
            self._oldest = number
            if (launch := self.record.launch(number)) and launch.can_stall:
                return launch
        return None

    def recent(self) -> list[Launch]:
        """Return the launches around the oldest unfinished one, or else the latest."""
        first = max(1, self._oldest - _RECENT)
        return [*filter(None, map(self.record.launch, range(first, self._oldest + _RECENT)))]

    def write_status(self, status: Status) -> None:
        """Also copy the marks, and the running launch's flags, which change only in memory."""
        text = record.block(status)
        self._memory[record.STATUS_AT : record.STATUS_AT + len(text)] = text
        self._follow_log_folder(status)
        at = ENTRIES_AT + self._oldest % SLOTS * ENTRY.size
        self._save(self._memory[at : at + ENTRY.size], at)
        self._save(self._memory[:ENTRIES_AT], 0)

    def write_usage(self, usage: Usage) -> None:
        room = record.SIZE - record.USAGE_AT - 1
        if len(text := record.block(usage)) > room:
            text = record.block(Usage(is_partial=True))
        self._memory[record.USAGE_AT : record.USAGE_AT + len(text)] = text
        self._save(text, record.USAGE_AT)

    def _follow_log_folder(self, status: Status) -> None:
        """Start a copy if there is a new log folder, or if the file has been removed or emptied."""
        folder = events.folder()
        if folder == self._folder and (self._copy is None or self._copy.is_whole()):
            return
        self._folder, self._copy = folder, None
        if folder:
            name = f"rank-{status.rank}-{status.process}{record.SUFFIX}"
            try:
                self._copy = _Copy(Path(folder, record.FOLDER, name))
            except OSError as error:
                self._give_up(error)
            self._save(self._memory, 0)

    def close_copy(self) -> None:
        self._folder, self._copy = "", None

    def _save(self, content: bytes | mmap.mmap, offset: int) -> None:
        try:
            if (copy := self._copy) and os.pwrite(copy.descriptor, content, offset) < len(content):
                raise OSError("the disk is full")
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._copy = None
        events.warn_unwritable(self._folder, error)


_RUNNING, _FINISHED = Progress.RUNNING, Progress.FINISHED  # an enum's attributes are slow to read


class _Copy:
    """An open file. It closes once no thread has it, so a write never reaches another file."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def is_whole(self) -> bool:
        stat = os.fstat(self.descriptor)
        return stat.st_size == record.SIZE and stat.st_nlink > 0
