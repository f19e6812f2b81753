"""The file that keeps the measured plans, in one entry for each topology."""

import contextlib
import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import attrs
import filelock
import platformdirs

from graphlife.comm.schedules import Operation, Plan, Schedule
from graphlife.core import events
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.files import replace_file

FORMAT_VERSION = 1

_VERSION_KEY = "graphlife_calibration"
_LARGEST_FILE = 1 << 20
_LOCK_TIMEOUT = 10.0
_REMEDY = "Point GRAPHLIFE_CALIBRATION at another file."


class _Damaged(ValueError):
    """The file is not a calibration."""


class _Newer(ValueError):
    """A later release wrote the file."""


@attrs.frozen
class Topology:
    """``devices`` has each GPU's name and PCI address, sorted. Identical servers compare equal."""

    devices: tuple[str, ...]
    transport: str


@attrs.frozen
class Calibration:
    """The plans for one topology. Their cutoffs were measured against torch's ``backend``."""

    backend: str
    plans: dict[Operation, Plan]

    def as_json(self) -> dict[str, Any]:
        plans = {
            operation: {"cutoff": plan.cutoff, "schedules": plan.steps}
            for operation, plan in self.plans.items()
        }
        return {"backend": self.backend, "plans": plans}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        plans = {Operation(name): plan for name, plan in entry["plans"].items()}
        return cls(entry["backend"], {op: _plan(op, plan) for op, plan in plans.items()})


_override: ContextVar[Calibration | None] = ContextVar("graphlife_calibration", default=None)
_warned: set[str] = set()


@contextlib.contextmanager
def override(plans: dict[Operation, Plan], backend: str = "") -> Iterator[None]:
    """Make communicators created in this block use ``plans`` or the defaults, and never tune."""
    token = _override.set(Calibration(backend, plans))
    try:
        yield
    finally:
        _override.reset(token)


def is_overridden() -> bool:
    return _override.get() is not None


def location() -> Path:
    chosen = os.environ.get("GRAPHLIFE_CALIBRATION")
    return Path(chosen or platformdirs.user_config_path("graphlife") / "calibration.json")


def find(topology: Topology) -> Calibration | None:
    """Return the entry for ``topology``. A file that cannot be used is ignored, with a warning."""
    if (forced := _override.get()) is not None:
        return forced
    path = location()
    try:
        return _read(path).get(topology)
    except (OSError, _Damaged, _Newer) as error:
        remedy = "Upgrade graphlife" if isinstance(error, _Newer) else "Run `graphlife bench` again"
        _warn_once("calibration.ignored", f"ignoring the calibration in {path}: {error}. {remedy}.")
        return None


def save(entries: dict[Topology, Calibration]) -> Path:
    """Add ``entries`` to the file. Move a damaged file aside, and refuse one of a newer format."""
    path = location().resolve()
    try:
        with _locked(path):
            _write(path, _read_or_move(path) | entries)
    except (OSError, _Newer) as error:
        raise GraphlifeError(f"cannot store a calibration in {path}: {error}. {_REMEDY}") from error
    return path


def extend(topology: Topology, new: Calibration) -> None:
    """Add the plans that the file lacks, and change nothing that it has. A failure is a warning."""
    path = location().resolve()
    try:
        with _locked(path):
            entries = _read(path)
            if (old := entries.get(topology, new)).backend == new.backend:
                _write(path, entries | {topology: Calibration(new.backend, new.plans | old.plans)})
    except (OSError, NotImplementedError, _Damaged, _Newer) as error:
        message = f"the tuned schedules are not stored in {path}: {error}. {_REMEDY}"
        _warn_once("calibration.unsaved", message)


def _warn_once(event: str, message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        events.warning(event, message, path=str(location()))


def _locked(path: Path) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(f"{path}.lock", _LOCK_TIMEOUT)


def _write(path: Path, entries: dict[Topology, Calibration]) -> None:
    listed = [{**attrs.asdict(topology), **entry.as_json()} for topology, entry in entries.items()]
    content = json.dumps({_VERSION_KEY: FORMAT_VERSION, "topologies": listed}, indent=1)
    replace_file(path, content.encode())


def _read_or_move(path: Path) -> dict[Topology, Calibration]:
    try:
        return _read(path)
    except _Damaged as error:
        aside = path.replace(f"{path}.damaged")
        events.warning("calibration.ignored", f"moved {path} to {aside}: {error}.", path=str(path))
        return {}


def _read(path: Path) -> dict[Topology, Calibration]:
    if not path.exists():
        return {}
    if not path.is_file():
        raise OSError("it is not a file")
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE} bytes")
        content = json.loads(path.read_bytes())
        if (version := content[_VERSION_KEY]) == FORMAT_VERSION:
            return {_topology(each): Calibration.from_json(each) for each in content["topologies"]}
        if type(version) is not int or version < FORMAT_VERSION:
            raise ValueError(f"there is no format {version!r}")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _Damaged(f"it is damaged ({summarize(error)})") from error
    raise _Newer(f"it has format {version}, and this release reads up to {FORMAT_VERSION}")


def _topology(entry: dict[str, Any]) -> Topology:
    """Refuse a name that no machine has, since its entry would never be found."""
    devices, transport = entry["devices"], entry["transport"]
    if transport not in TRANSPORTS:
        raise ValueError(f"the transport is {transport!r}, not one of {TRANSPORTS}")
    if type(devices) is not list or not all(map(str.isprintable, devices)):
        raise ValueError(f"the devices {devices!r} are not a list of plain names")
    return Topology(tuple(devices), transport)


def _plan(operation: Operation, stored: dict[str, Any]) -> Plan:
    steps = tuple((start, Schedule(name)) for start, name in stored["schedules"])
    starts, cutoff = [start for start, _ in steps], stored["cutoff"]
    sizes = starts if cutoff is None else [*starts, cutoff]
    if any(type(size) is not int or size < 0 for size in sizes):
        raise ValueError(f"the sizes of {operation} are not whole numbers of bytes")
    if starts[:1] != [0] or starts != sorted(set(starts)):
        raise ValueError(f"the sizes of {operation} do not rise from 0")
    if unknown := {schedule for _, schedule in steps} - set(operation.schedules):
        raise ValueError(f"{operation} has no schedule {min(unknown)}")
    return Plan(steps, cutoff)
