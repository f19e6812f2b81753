"""Reads events from a rank's own log, or from a server's output with other lines in it."""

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
from graphlife.report.schema import NEWEST_FORMAT, Event, ReportError

LONGEST_LINE = 4 << 20
STANDARD_INPUT = Path("-")

_LOG_NAME = re.compile(r"\.(jsonl|log|txt|out|err)(\.\d+)?(\.gz)?$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EVENT_START = re.compile(r'(?=\{"graphlife":)')
_EVENT_PREFIX = '{"graphlife"'
_MAX_PRINTED = 10_000
_decode = msgspec.json.Decoder(Event).decode


def is_log(path: Path) -> bool:
    return bool(_LOG_NAME.search(path.name))


def find_logs(paths: Sequence[Path]) -> list["LogFile"]:
    """Return the logs oldest first, so that the parts of a rotated log are read in order."""
    files = {file.resolve(): file for path in paths for file in _files(path)}
    return sorted(map(LogFile, files.values()), key=LogFile.first_time)


def _files(path: Path) -> list[Path]:
    if path == STANDARD_INPUT or not path.is_dir():
        return [path]
    found = {*filter(is_log, path.iterdir()), *filter(is_log, path.rglob("rank-*.jsonl*"))}
    if not (files := sorted(file for file in found if file.is_file())):
        raise ReportError(f"{path} holds no logs. Pass the folder that GRAPHLIFE_LOG_DIR named.")
    return files


class LogFile:
    """One input. ``printed`` has the warnings and errors in it that graphlife wrote for people."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.printed: list[Event] = []
        self._is_stream = path == STANDARD_INPUT or not path.is_file()  # it can be read only once
        self._has_events = False
        self._other_lines = 0
        self._damaged_lines: list[int] = []
        self._unread_part = ""

    def first_time(self) -> float:
        if self._is_stream:
            return float("inf")
        return next((event.time for event in LogFile(self.path).events()), 0.0)

    def modified_time(self) -> float:
        return float("inf") if self._is_stream else self.path.stat().st_mtime

    def events(self) -> Iterator[Event]:
        try:
            with contextlib.ExitStack() as stack:
                yield from self._read(self._open(stack))
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._unread_part = "the rest, since the archive is cut off or damaged"
        except OSError as error:
            raise ReportError(f"cannot read {self.path}: {error.strerror or error}.") from error

    def skipped(self) -> str | None:
        """Say what `events` skipped in this file, if anything."""
        parts = [self._unread_part] if self._unread_part else []
        if self._damaged_lines:
            count, first = counted(len(self._damaged_lines), "event"), self._damaged_lines[0]
            parts.append(f"{count} cut off or damaged, from line {first}")
        if any(message.event == "log.unwritable" for message in self.printed):
            parts.append("events that it says could not be written")
        if self._other_lines and (self._has_events or self.printed):
            parts.append(f"{counted(self._other_lines, 'line')} of other output")
        if not (parts or self._has_events or self.printed):
            parts.append("all, since it has no events")
        return f"{self.path}: {'; '.join(parts)}" if parts else None

    def _open(self, stack: contextlib.ExitStack) -> TextIO:
        raw = sys.stdin.buffer if self.path == STANDARD_INPUT else self.path.open("rb")
        stream: io.BufferedReader | gzip.GzipFile = cast(io.BufferedReader, raw)
        stack.enter_context(stream)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        head = stream.peek(64)[:64]
        is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in head and not is_utf16:
            self._unread_part = "all, since it is not text"
            return io.StringIO()
        encoding = "utf-16" if is_utf16 else "utf-8"
        return io.TextIOWrapper(cast(BinaryIO, stream), encoding, errors="replace")

    def _read(self, text: TextIO) -> Iterator[Event]:
        lines = iter(functools.partial(text.readline, LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, start=1):
            if len(line) > LONGEST_LINE:
                raise ReportError(
                    f"line {number} of {self.path} has more than {LONGEST_LINE} characters, so it "
                    "is no event. Remove that line, or leave the file out."
                )
            is_bare = line.startswith(_EVENT_PREFIX)
            if not is_bare and "graphlife" not in line:
                self._other_lines += 1
                continue
            try:
                whole = line if is_bare else line[line.index(_EVENT_PREFIX) : line.rindex("}") + 1]
                event = _decode(whole)
            except (ValueError, msgspec.DecodeError, RecursionError):
                yield from self._parse_leniently(_COLOUR.sub("", line), number)
                continue
            if event.graphlife != NEWEST_FORMAT:
                self._refuse_if_newer(event.graphlife, number)
                self._damaged_lines.append(number)
                continue
            self._has_events = True
            yield event

    def _parse_leniently(self, line: str, number: int) -> Iterator[Event]:
        """Parse a printed message, a damaged event, or several events in one line.

        Writers leave several in a line if they share a pipe, or follow one that was killed.
        """
        if '"graphlife":' not in line or "{" not in line:
            if (message := messages.parse(line, number)) is None:
                self._other_lines += 1
            elif len(self.printed) < _MAX_PRINTED:
                self.printed.append(message)
            return
        for piece in _EVENT_START.split(line)[1:] or [line[line.index("{") :]]:
            try:
                fields, _ = json.JSONDecoder().raw_decode(piece)  # json accepts lone surrogates
                self._refuse_if_newer(fields.get("graphlife"), number)
                event = msgspec.convert(fields, Event)
            except (ValueError, msgspec.ValidationError, RecursionError):
                self._damaged_lines.append(number)
            else:
                self._has_events = True
                yield event

    def _refuse_if_newer(self, version: object, number: int) -> None:
        if isinstance(version, int) and version > NEWEST_FORMAT:
            raise ReportError(
                f"line {number} of {self.path} has log format {version}, and this release reads "
                f"up to {NEWEST_FORMAT}. Upgrade graphlife."
            )
