"""Finds events in files: a rank's own log, or a server's, with whatever else is in it."""

import codecs
import contextlib
import functools
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import msgspec

from graphlife.report import messages
from graphlife.report.fmt import counted
from graphlife.report.schema import NEWEST_FORMAT, Event, Unreadable

LONGEST_LINE = 4 << 20
STANDARD_INPUT = Path("-")

_LOG_NAME = re.compile(r"\.(jsonl|log|txt|out|err)(\.\d+)?(\.gz)?$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EVENT_START = re.compile(r'(?=\{"graphlife":)')
_OPENING = '{"graphlife"'
_MOST_REMARKS = 10_000
_decode = msgspec.json.Decoder(Event).decode


def is_log(path: Path) -> bool:
    return bool(_LOG_NAME.search(path.name))


def sources(paths: Sequence[Path]) -> list["Source"]:
    """Oldest first, so that the parts of a rotated log are read in order."""
    files = {file.resolve(): file for path in paths for file in _files(path)}
    return sorted(map(Source, files.values()), key=Source.start)


def _files(path: Path) -> list[Path]:
    if path == STANDARD_INPUT or not path.is_dir():
        return [path]
    found = {*filter(is_log, path.iterdir()), *filter(is_log, path.rglob("rank-*.jsonl*"))}
    if not (files := sorted(file for file in found if file.is_file())):
        raise Unreadable(f"{path} holds no logs. Pass the folder that GRAPHLIFE_LOG_DIR named.")
    return files


class Source:
    """One file.

    Attributes:
        remarks: The warnings and errors that graphlife wrote for people.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: list[Event] = []
        self._is_stream = path == STANDARD_INPUT or not path.is_file()  # it can be read only once
        self._has_events = False
        self._others = 0
        self._damaged: list[int] = []
        self._flaw = ""

    def start(self) -> float:
        if self._is_stream:
            return float("inf")
        return next((event.time for event in Source(self.path).events()), 0.0)

    def written(self) -> float:
        return float("inf") if self._is_stream else self.path.stat().st_mtime

    def events(self) -> Iterator[Event]:
        try:
            with contextlib.ExitStack() as stack:
                yield from self._read(self._open(stack))
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._flaw = "the rest, since the archive is cut off or damaged"
        except OSError as error:
            raise Unreadable(f"cannot read {self.path}: {error.strerror or error}.") from error

    def skipped(self) -> str | None:
        parts = [self._flaw] if self._flaw else []
        if self._damaged:
            count, first = counted(len(self._damaged), "event"), self._damaged[0]
            parts.append(f"{count} cut off or damaged, from line {first}")
        if any(remark.event == "log.unwritable" for remark in self.remarks):
            parts.append("events that it says could not be written")
        if self._others and (self._has_events or self.remarks):
            parts.append(f"{counted(self._others, 'line')} of other output")
        if not (parts or self._has_events or self.remarks):
            parts.append("all, since it has no events")
        return f"{self.path}: {'; '.join(parts)}" if parts else None

    def _open(self, stack: contextlib.ExitStack) -> TextIO:
        raw = sys.stdin.buffer if self.path == STANDARD_INPUT else self.path.open("rb")
        stream: io.BufferedReader | gzip.GzipFile = cast(io.BufferedReader, raw)
        stack.enter_context(stream)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        head = stream.peek(64)[:64]
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in head and not is_wide:
            self._flaw = "all, since it is not text"
            return io.StringIO()
        encoding = "utf-16" if is_wide else "utf-8"
        return io.TextIOWrapper(cast(BinaryIO, stream), encoding, errors="replace")

    def _read(self, text: TextIO) -> Iterator[Event]:
        lines = iter(functools.partial(text.readline, LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, start=1):
            if len(line) > LONGEST_LINE:
                raise Unreadable(
                    f"line {number} of {self.path} has more than {LONGEST_LINE} characters, so it "
                    "is no event. Remove that line, or leave the file out."
                )
            is_bare = line.startswith(_OPENING)
            if not is_bare and "graphlife" not in line:
                self._others += 1
                continue
            try:
                whole = line if is_bare else line[line.index(_OPENING) : line.rindex("}") + 1]
                event = _decode(whole)
            except (ValueError, msgspec.DecodeError, RecursionError):
                yield from self._salvage(_COLOUR.sub("", line), number)
                continue
            if event.graphlife != NEWEST_FORMAT:
                self._refuse_if_newer(event.graphlife, number)
                self._damaged.append(number)
                continue
            self._has_events = True
            yield event

    def _salvage(self, line: str, number: int) -> Iterator[Event]:
        """Writers that share a pipe, or follow one that was killed, leave several in a line."""
        if '"graphlife":' not in line or "{" not in line:
            if (remark := messages.parse(line, number)) is None:
                self._others += 1
            elif len(self.remarks) < _MOST_REMARKS:
                self.remarks.append(remark)
            return
        for piece in _EVENT_START.split(line)[1:] or [line[line.index("{") :]]:
            try:
                fields, _ = json.JSONDecoder().raw_decode(piece)  # which takes lone surrogates
                self._refuse_if_newer(fields.get("graphlife"), number)
                event = msgspec.convert(fields, Event)
            except (ValueError, msgspec.ValidationError, RecursionError):
                self._damaged.append(number)
            else:
                self._has_events = True
                yield event

    def _refuse_if_newer(self, version: object, number: int) -> None:
        if isinstance(version, int) and version > NEWEST_FORMAT:
            raise Unreadable(
                f"line {number} of {self.path} has log format {version}, and this release reads "
                f"up to {NEWEST_FORMAT}. Upgrade graphlife."
            )
