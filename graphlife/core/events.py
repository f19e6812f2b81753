"""Lifecycle events, as one JSON Lines file per rank.

The structlog pipeline is private, so the host program's structlog and ``logging`` set-ups are
never changed. Warnings and errors also go to the standard logger named ``graphlife``.
"""

import itertools
import logging
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from graphlife.core.errors import UsageError
from graphlife.core.identity import global_rank, process_id

FORMAT_VERSION = 1
STANDARD_ERROR = "-"

observers: list[Callable[[str, dict[str, object]], None]] = []
"""Each gets every event's name and fields, also where there is no log folder."""

_console = logging.getLogger("graphlife")
_unwritable: set[str] = set()


class _Sink:
    """Appends each line with a single write, and keeps no file open between events."""

    def __init__(self) -> None:
        self.chosen: str | None = None

    @property
    def directory(self) -> str:
        return os.environ.get("GRAPHLIFE_LOG_DIR", "") if self.chosen is None else self.chosen

    def msg(self, line: str) -> None:
        directory = self.directory
        try:
            if directory == STANDARD_ERROR:
                print(f"{line}\n", end="", file=sys.stderr, flush=True)
            else:
                descriptor = _open(directory, f"rank-{global_rank()}.jsonl")
                try:
                    os.write(descriptor, line.encode() + b"\n")
                finally:
                    os.close(descriptor)
        except (OSError, ValueError) as error:  # a closed stream raises ValueError
            warn_unwritable(directory, error)


def warn_unwritable(directory: str, error: Exception) -> None:
    if directory not in _unwritable:
        _unwritable.add(directory)
        message = f"records and events are being lost ({error}). Choose a writable log folder."
        _log_to_console(logging.WARNING, "log.unwritable", message)


def folder() -> str:
    """Return the log folder, or an empty string if there is none."""
    return "" if _sink.directory == STANDARD_ERROR else _sink.directory


def _open(directory: str, name: str) -> int:
    path, flags = f"{directory}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        Path(directory).mkdir(parents=True, exist_ok=True)
        return os.open(path, flags, 0o666)


_sink = _Sink()
_pipeline = structlog.BoundLogger(_sink, [structlog.processors.JSONRenderer()], {})
_sequences: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def configure_logging(directory: str | os.PathLike[str] | None) -> None:
    """Append this process's events to ``rank-<rank>.jsonl`` in ``directory``.

    The call overrides ``GRAPHLIFE_LOG_DIR``. ``None`` turns the files off, and ``"-"`` sends the
    events to standard error.
    """
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise UsageError(f"the log folder is {directory!r}. Pass a path, or None for no files.")
    if directory == STANDARD_ERROR:
        _sink.chosen = STANDARD_ERROR
    else:
        _sink.chosen = str(Path(directory).absolute()) if directory else ""


def info(event: str, **fields: object) -> None:
    _write("info", event, fields)


def warning(event: str, message: str, **fields: object) -> None:
    _write("warning", event, {"message": message, **fields})
    _log_to_console(logging.WARNING, event, message)


def error(event: str, message: str, **fields: object) -> None:
    _write("error", event, {"message": message, **fields})
    _log_to_console(logging.ERROR, event, message)


def _log_to_console(level: int, event: str, message: str) -> None:
    """Log in a format that ``graphlife report`` parses, so it can use a server's plain log."""
    name = logging.getLevelName(level).lower()
    _console.log(level, "graphlife %s %s: [rank %d] %s", name, event, global_rank(), message)


def _write(level: str, event: str, fields: dict[str, object]) -> None:
    for observer in observers:
        observer(event, fields)
    if _sink.directory:
        _pipeline.msg(
            event,
            graphlife=FORMAT_VERSION,
            time=time.time(),
            level=level,
            rank=global_rank(),
            host=socket.gethostname(),
            pid=os.getpid(),
            process=process_id(),
            sequence=next(_sequences[process_id()]),
            **fields,
        )
