"""Reads one file's events and printed messages, and keeps count of what it could not read."""

import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import webencodings

from graphlife.report import lines, messages
from graphlife.report.files import File
from graphlife.report.fmt import counted
from graphlife.report.schema import NEWEST_FORMAT, Event, ReportError

LONGEST_LINE = 64 << 20
"""Of those that mention graphlife. A collector may export a whole log as one line of JSON."""

LOG_NAME = re.compile(r"\.(jsonl|log|txt|out|err)\b")

_CHUNK_BYTES = 1 << 20
_MAX_PRINTED = 10_000
_ALARM = re.compile(r"level\W{3,20}(error|warning)")
_PACKED = re.compile(r"\.(7z|rar|zip|tar|lz|lz4|lzma|br|Z|gpg|age|journal)$")
_decode = msgspec.json.Decoder(Event).decode


class LogFile:
    """One input. ``printed`` has the warnings and errors in it that graphlife wrote for people."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.printed: list[Event] = []
        self._has_events = False
        self._lines = self._own_lines = 0
        self._damaged = self._first_damaged = self._damaged_alarm = 0

    def events(self) -> Iterator[Event]:
        try:
            for number, line in self._candidates(self.file.path) if self.file.path else ():
                if event := _plain_event(line):
                    self._has_events = True
                    self._own_lines += 1
                    yield event
                else:
                    yield from self._search(line, number)
        except OSError as error:
            raise ReportError(f"cannot read {self.file.name}: {error.strerror}.") from error

    def skipped(self) -> str | None:
        """Say what `events` skipped in this file, if anything."""
        if self.file.path is None:
            return f"{self.file.name}: {self.file.damage or 'all, since it is no regular file'}"
        parts, has_any = [], self._has_events or self.printed
        if self._damaged:
            count = counted(self._damaged, "event")
            parts.append(f"{count} cut off or damaged, from line {self._first_damaged}")
        if any(message.event == "log.unwritable" for message in self.printed):
            parts.append("events that it says could not be written")
        if has_any and (others := self._lines - self._own_lines):
            parts.append(f"{counted(others, 'line')} of other output")
        if not (parts or has_any):
            parts.append("all, since it has no events")
        return f"{self.file.name}: {'; '.join(parts)}" if parts else None

    def doubt(self) -> str | None:
        """Say why a failure may be hidden in what `events` skipped, and what to do."""
        name = self.file.name
        if self.file.damage:
            return f"{name}: {self.file.damage}. Copy it again, or leave it out."
        if self.file.path is None and LOG_NAME.search(name.rpartition("/")[2]):
            return f"{name} is a broken link, or no regular file. Replace it, or leave it out."
        if self._damaged_alarm:
            return (
                f"line {self._damaged_alarm} of {name} has a warning or an error that is cut off "
                "or damaged. Pass the files from GRAPHLIFE_LOG_DIR."
            )
        if self._damaged and not self._has_events:
            return (
                f"{name} has events from line {self._first_damaged} on, and none can be read. "
                "Export each unchanged and on one line, as `jq -c` does, or leave the file out."
            )
        if _PACKED.search(name) and not self._has_events:
            return f"{name} is cut off, or packed in an unknown way. Unpack it, or leave it out."
        return None

    def _candidates(self, path: Path) -> Iterator[tuple[int, str]]:
        """Yield the lines that mention graphlife, with their numbers, and count the others."""
        pending = ""
        for text in _texts(path):
            whole, newline, pending = (pending + text).rpartition("\n")
            first = self._lines + 1
            self._lines += whole.count("\n") + len(newline)
            if lines.NAME.search(whole):
                numbered = enumerate(whole.split("\n"), first)
                yield from (pair for pair in numbered if lines.NAME.search(pair[1]))
            if len(pending) > 2 * _CHUNK_BYTES and not lines.NAME.search(pending):
                pending = pending[-_CHUNK_BYTES:]  # such as a long prompt, or no text at all
            if len(pending) > LONGEST_LINE:
                raise ReportError(
                    f"line {self._lines + 1} of {self.file.name} has over {LONGEST_LINE:,} "
                    "characters, which is the limit. Put each record on a line of its own."
                )
        if pending:
            self._lines += 1
            yield self._lines, pending

    def _search(self, line: str, number: int) -> Iterator[Event]:
        """Read a line that is wrapped, damaged, printed for people, or has several events."""
        is_own = False
        for text in lines.unwrapped(line):
            if found := [*lines.events_in(text)]:
                is_own = True
                yield from filter(None, (self._convert(each, number) for each in found))
            elif message := messages.parse(text, number):
                is_own = True
                if len(self.printed) < _MAX_PRINTED:
                    self.printed.append(message)
        self._own_lines += is_own

    def _convert(self, fields: dict[str, Any] | str, number: int) -> Event | None:
        version = isinstance(fields, dict) and fields["graphlife"]
        if isinstance(version, int | float) and version > NEWEST_FORMAT:
            raise ReportError(
                f"line {number} of {self.file.name} has log format {version}, and this release "
                f"reads up to {NEWEST_FORMAT}. Upgrade graphlife."
            )
        try:
            event = msgspec.convert(fields, Event, strict=False)  # some exports write 1 as 1.0
        except (msgspec.ValidationError, ValueError, RecursionError):
            self._damaged += 1
            self._first_damaged = self._first_damaged or number
            if _ALARM.search(str(fields)):
                self._damaged_alarm = number
            return None
        self._has_events = True
        return event


def _texts(path: Path) -> Iterator[str]:
    """Yield a file's text in pieces, without the NULs that logrotate's ``copytruncate`` leaves."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
        for text in webencodings.iter_decode(chunks, "utf-8")[0]:
            yield newlines.decode(text.replace("\0", ""))


def _plain_event(line: str) -> Event | None:
    """Return the event of a line that has one, bare or behind a prefix. Nearly all are so."""
    try:
        event = _decode(line[line.index(lines.EVENT_PREFIX) : line.rindex("}") + 1])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return event if event.graphlife == NEWEST_FORMAT else None
