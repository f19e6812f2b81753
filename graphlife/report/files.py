"""Lists the files that a report reads, and unpacks archives and pipes into a temporary folder."""

import contextlib
import datetime
import functools
import os
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from xopen import xopen

from graphlife.report import fmt
from graphlife.report.schema import ReportError

STANDARD_INPUT = Path("-")

MOST_FILES = 10_000
MOST_BYTES = 8 << 30
MOST_UNPACKED_BYTES = 1 << 30
MOST_LAYERS = 6
"""Of compression and archives around one file. A ``.tar.gz`` has two."""

_Opener = Callable[[], Any]
"""Returns a buffered binary stream."""

_CHUNK_BYTES = 1 << 16
_FARTHEST_ZONE = datetime.timezone(datetime.timedelta(hours=-12))


class File(NamedTuple):
    """One that is unpacked, or with no ``path`` one that has ``damage`` or is no regular file."""

    name: str
    path: Path | None
    modified: float
    damage: str = ""


@contextlib.contextmanager
def unpacked(paths: Sequence[Path]) -> Iterator[list[File]]:
    """Yield every file in these files, folders and archives. All limits are checked first."""
    with contextlib.ExitStack() as stack:
        finder = _Finder(stack)
        for path in paths:
            try:
                finder.add(path)
            except OSError as error:
                where = error.filename or path
                raise ReportError(f"cannot read {where}: {error.strerror or error}.") from error
        if not finder.files:
            names = ", ".join(map(str, paths[:5]))
            raise ReportError(f"{names} holds no logs. Pass the folder in GRAPHLIFE_LOG_DIR.")
        yield finder.files


class _Finder:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.files: list[File] = []
        self._stack = stack
        self._folder: Path | None = None
        self._seen: set[tuple[int, int]] = set()
        self._entries = self._copies = self._bytes = self._unpacked_bytes = 0

    def add(self, path: Path, is_named: bool = True) -> None:
        self._count(str(path))
        if path == STANDARD_INPUT and is_named:
            self._add_stream("standard input", lambda: sys.stdin.buffer, float("inf"), 0)
        elif not (is_named or path.is_dir() or path.is_file()):
            self.files.append(File(str(path), None, 0))
        elif ((stat := path.stat()).st_dev, stat.st_ino) not in self._seen:
            self._seen.add((stat.st_dev, stat.st_ino))
            if path.is_dir():
                for each in sorted(path.iterdir()):
                    self.add(each, is_named=False)
            elif path.is_file():
                self._bytes += stat.st_size
                if self._bytes > MOST_BYTES:
                    _refuse(path, f"has over {fmt.size(MOST_BYTES)}", "Pass fewer files.")
                self._add_file(str(path), path, stat.st_mtime, 0)
            else:
                self._add_stream(str(path), lambda: path.open("rb"), float("inf"), 0)

    def _count(self, name: str) -> None:
        self._entries += 1
        if self._entries > MOST_FILES:
            _refuse(name, f"has over {MOST_FILES:,} files and folders", "Pass only the logs.")

    def _add_file(self, name: str, path: Path, modified: float, layers: int) -> None:
        # Opened by its descriptor, it has no name, so xopen goes by its content.
        with open(os.open(path, os.O_RDONLY), "rb") as raw:  # noqa: PTH123
            if (stream := xopen(raw, "rb", threads=0)) is not raw:
                self._add_stream(name, lambda: stream, modified, layers + 1)
                return
        try:
            if not self._add_members(name, path, layers + 1):
                self.files.append(File(name, path, modified))
        except (tarfile.TarError, zipfile.BadZipFile, UnicodeError, NotImplementedError) as error:
            self._add_damage(name, error)

    def _add_members(self, name: str, path: Path, layers: int) -> bool:
        """Add an archive's members, or return False. Their names never become paths."""
        if _is_tar(path):
            with tarfile.open(path, "r:", tarinfo=_StrictHeader, ignore_zeros=True) as tar:
                for member in tar:
                    self._count(inner := f"{name}/{member.name.removeprefix('./')}")
                    if member.isfile():
                        content: _Opener = functools.partial(tar.extractfile, member)
                        self._add_stream(inner, content, member.mtime, layers)
                    elif not member.isdir():
                        self.files.append(File(inner, None, 0))
                    if tar.offset == path.stat().st_size:
                        raise tarfile.ReadError("it has no end mark")
            return True
        if is_zip := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for info in archive.infolist():
                    self._count(inner := f"{name}/{info.filename}")
                    if not info.is_dir():
                        content = functools.partial(archive.open, info)
                        self._add_stream(inner, content, _latest_time(info), layers)
        return is_zip

    def _add_stream(self, name: str, content: _Opener, modified: float, layers: int) -> None:
        if layers > MOST_LAYERS:
            _refuse(name, f"is packed over {MOST_LAYERS} times", "Unpack it first.")
        try:
            if self._folder is None:
                self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._copies += 1
            with (copy := self._folder / str(self._copies)).open("wb") as sink:
                for chunk in self._chunks(name, content):
                    self._unpacked_bytes += sink.write(chunk)
                    if self._unpacked_bytes > MOST_UNPACKED_BYTES:
                        limit = f"unpacks to over {fmt.size(MOST_UNPACKED_BYTES)}"
                        _refuse(name, limit, "Pass plain files, and not an archive or a pipe.")
        except OSError as error:
            message = f"cannot unpack {name}: {error.strerror}. Point TMPDIR at a folder with room."
            raise ReportError(message) from error
        self._add_file(name, copy, modified, layers)

    def _chunks(self, name: str, content: _Opener) -> Iterator[bytes]:
        """Yield what can be read. ``read()`` would lose the last chunk of a cut-off file."""
        try:
            with content() as stream:
                while chunk := stream.read1(_CHUNK_BYTES):
                    yield chunk
        except Exception as error:  # noqa: BLE001 - each codec has errors of its own
            self._add_damage(name, error)

    def _add_damage(self, name: str, error: Exception) -> None:
        damage = f"the archive is cut off or cannot be unpacked ({error})"
        self.files.append(File(name, None, 0, damage))


class _StrictHeader(tarfile.TarInfo):
    """Raises for a header that is damaged or cut off, which `tarfile` would take for the end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(error) from error


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as tar:
            return tar.next() is not None  # a log that starts with NULs is an empty archive
    except tarfile.ReadError:
        return False


def _latest_time(info: zipfile.ZipInfo) -> float:
    """Take a zip's time, which has no zone, for as late as it can be. New errors then stay new."""
    try:
        return datetime.datetime(*info.date_time, tzinfo=_FARTHEST_ZONE).timestamp()
    except ValueError:
        return float("inf")


def _refuse(last: object, limit: str, remedy: str) -> NoReturn:
    raise ReportError(f"with {last}, the input {limit}, which is the limit. {remedy}")
