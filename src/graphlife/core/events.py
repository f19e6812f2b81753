"""Lifecycle events, as one JSON Lines file per rank.

The structlog pipeline is private, so the host program's structlog and ``logging`` set-ups are
never changed. Warnings and errors also go to the standard logger named ``graphlife``.
"""

import logging
import os
import socket
import time
from pathlib import Path

import structlog

from graphlife.core.errors import UsageError
from graphlife.core.identity import global_rank

FORMAT_VERSION = 1

_console = logging.getLogger("graphlife")


class _Files:
    """Appends each line with a single write, and keeps no file open between events."""

    def __init__(self) -> None:
        self.chosen: str | None = None
        self._unwritable: set[str] = set()

    @property
    def directory(self) -> str:
        return os.environ.get("GRAPHLIFE_LOG_DIR", "") if self.chosen is None else self.chosen

    def msg(self, line: str) -> None:
        directory = self.directory
        path = Path(directory, f"rank-{global_rank()}.jsonl")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab", buffering=0) as file:
                file.write(line.encode() + b"\n")
        except OSError as error:
            if directory not in self._unwritable:
                self._unwritable.add(directory)
                _console.warning(
                    "[rank %d] events are being lost (%s). Choose a writable log folder.",
                    global_rank(),
                    error,
                )


_files = _Files()
_pipeline = structlog.BoundLogger(_files, [structlog.processors.JSONRenderer()], {})


def configure_logging(directory: str | os.PathLike[str] | None) -> None:
    """Append this process's events to ``rank-<rank>.jsonl`` in ``directory``.

    The call overrides ``GRAPHLIFE_LOG_DIR``. ``None`` turns the files off.
    """
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise UsageError(f"the log folder is {directory!r}. Pass a path, or None for no files.")
    _files.chosen = str(Path(directory).absolute()) if directory else ""


def info(event: str, **fields: object) -> None:
    _write("info", event, fields)


def warning(event: str, message: str, **fields: object) -> None:
    _write("warning", event, {"message": message, **fields})
    _console.warning("[rank %d] %s", global_rank(), message)


def error(event: str, message: str, **fields: object) -> None:
    _write("error", event, {"message": message, **fields})
    _console.error("[rank %d] %s", global_rank(), message)


def _write(level: str, event: str, fields: dict[str, object]) -> None:
    if _files.directory:
        _pipeline.msg(
            event,
            graphlife=FORMAT_VERSION,
            time=time.time(),
            level=level,
            rank=global_rank(),
            host=socket.gethostname(),
            pid=os.getpid(),
            **fields,
        )
