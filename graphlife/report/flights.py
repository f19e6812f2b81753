"""Reads the flight records among a report's files."""

from collections.abc import Sequence
from typing import NamedTuple

from graphlife.monitor import record
from graphlife.monitor.record import Launch, Progress, Record, RecordError, Status, Usage
from graphlife.report.files import File
from graphlife.report.schema import ReportError


class Flight(NamedTuple):
    """One process's record. Its counts are up to a second older than its launches."""

    name: str
    status: Status
    launches: list[Launch]
    usage: Usage

    def replays(self) -> dict[tuple[str, str], int]:
        """Return the count of each graph that has replayed, by owner and label."""
        by_owner = self.usage.replays.items()
        counts = {(owner, label): n for owner, each in by_owner for label, n in each.items()}
        for launch in (each for each in self.launches if each.label):
            key = launch.owner, launch.label
            counts[key] = max(counts.get(key, 0), launch.nth)
        return counts


class Flights:
    """Tells the records from the logs.

    Attributes:
        by_process: The latest copy of each process's record.
        logs: The other files.
        skipped: What could not be read, and why.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.by_process: dict[str, Flight] = {}
        self.logs: list[File] = []
        self.skipped: list[str] = []
        for file in files:
            if (content := _content(file)) is None:
                self.logs.append(file)
            else:
                self._add(file.name, content)

    def _add(self, name: str, content: bytes) -> None:
        try:
            status = (found := Record(content)).status()
        except RecordError as error:
            self.skipped.append(f"{name}: all, since it {error}")
            return
        try:
            usage = found.usage()
        except RecordError as error:
            self.skipped.append(f"{name}: its counts, since it {error}")
            usage = Usage(is_partial=True)
        known = self.by_process.get(status.process)
        if known is None or known.status.time < status.time:
            launches = _without_stale_marks(found.launches(), status)
            self.by_process[status.process] = Flight(name, status, launches, usage)


def _without_stale_marks(launches: list[Launch], status: Status) -> list[Launch]:
    """Marks are saved with the status, so those of a rank that was getting on are out of date."""
    has_gone_on = any(each.time > status.time for each in launches)
    is_stale = has_gone_on and not (status.waited or status.is_faulted)
    return [
        each._replace(progress=Progress.UNKNOWN)
        if each.is_unfinished and (is_stale or each.time > status.time)
        else each
        for each in launches
    ]


def _content(file: File) -> bytes | None:
    """Return None for a log, which it also is if ``cat`` has put one behind a record."""
    if file.path is None:
        return None
    try:
        with file.path.open("rb") as stream:
            head = stream.read(len(record.MAGIC))
            if file.name.endswith(record.SUFFIX):
                return head + stream.read(record.SIZE)
            is_record = head == record.MAGIC and file.path.stat().st_size <= record.SIZE
            return head + stream.read() if is_record else None
    except OSError as error:
        raise ReportError(f"cannot read {file.name}: {error.strerror}.") from error
