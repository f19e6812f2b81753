"""Publishes one rank's counts as Prometheus metrics. ``docs/monitor.md`` lists the series.

A server's ``/metrics`` is in another process. If the engine runs the client's multiprocess mode,
that collects them. Otherwise each rank writes a text file, which `serve` has the front end read.
"""

import atexit
import collections
import functools
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from graphlife.core import events
from graphlife.core.capture import without_number
from graphlife.core.graph import count_live_graphs, live_graphs
from graphlife.core.identity import global_rank, process_id
from graphlife.monitor.monitor import Monitor
from graphlife.monitor.usage import counts

MULTIPROCESS = "PROMETHEUS_MULTIPROC_DIR"
FOLDERS = "GRAPHLIFE_METRICS_DIRS"
"""A name for this process and for each ancestor, nearest first. Only a front end's exists."""

_COUNTERS: dict[str, tuple[str, ...]] = {
    "replays": ("Replays of graphs, with those of checks.", "owner", "mode"),
    "eager_steps": ("Steps that ran without a graph.", "owner", "reason"),
    "batch_rows": ("Real rows in the steps that a graph ran.", "owner", "mode"),
    "padding_rows": ("Rows that those graphs ran besides.", "owner", "mode"),
    "checks": ("Checks of a graph against its eager step.", "result"),
    "retirements": ("Graphs that were retired since they differed from their eager step.",),
    "late_captures": ("Attempts to capture a size while serving.", "result"),
    "collectives": ("Collectives that were offered to graphlife's kernels.", "kind", "backend"),
    "stalls": ("Stalls that this rank has logged.",),
    "device_faults": ("Errors that have ended this rank's CUDA context.",),
}
_GAUGES: dict[str, tuple[str, ...]] = {
    "graph_memory_bytes": ("Device memory that the captures of the live graphs took.", "owner"),
    "oldest_unfinished_replay_seconds": ("Age of the oldest launch that is not finished.",),
}
_BY_EVENT: dict[str, list[tuple[str, ...]]] = {
    "graph.checked": [("checks", "equal")],
    "graph.diverged": [("checks", "different"), ("retirements",)],
    "check.missed": [("checks", "missed")],
    "size.captured": [("late_captures", "captured")],
    "size.skipped": [("late_captures", "skipped")],
    "stall.found": [("stalls",)],
    "device.faulted": [("device_faults",)],
}

_Series = tuple[str, ...]
"""A metric's name, and then its labels' values."""


class Exporter:
    """Updates the metrics on the monitor's thread, so they stay current during a hang."""

    def __init__(self, monitor: Monitor, replica: int) -> None:
        import prometheus_client  # late, since it picks its mode as it is imported

        self._monitor, self._client = monitor, prometheus_client
        self._identity = str(replica), str(global_rank())
        self._registry = prometheus_client.CollectorRegistry()
        self._metrics: dict[str, Any] = {}
        gauge = functools.partial(prometheus_client.Gauge, multiprocess_mode="livesum")
        for name, (text, *labels) in (_COUNTERS | _GAUGES).items():
            kind: Any = gauge if name in _GAUGES else prometheus_client.Counter
            labels = ["replica", "rank", *labels]
            self._metrics[name] = kind(f"graphlife_{name}", text, labels, registry=self._registry)
        self._events = {series: 0 for each in _BY_EVENT.values() for series in each}
        self._published: dict[_Series, float] = {}
        self._memory: tuple[int, dict[_Series, float]] = 0, {}
        self._can_write = True

    def note(self, event: str, fields: dict[str, object]) -> None:
        for series in _BY_EVENT.get(event, ()):
            self._events[series] += bool(fields.get("late", True))

    def update(self) -> None:
        totals: dict[_Series, float] = collections.defaultdict(float)
        for series, value in (*self._events.items(), *_totals(), *self._levels()):
            totals[series] += value
        for series in totals.keys() | self._published.keys():
            if (value := totals[series]) != (before := self._published.get(series)):
                name, *labels = series
                metric = self._metrics[name].labels(*self._identity, *labels)
                metric.inc(value - (before or 0))
                self._published[series] = value
        self._write()

    def _levels(self) -> Iterator[tuple[_Series, float]]:
        oldest = self._monitor.oldest
        age = max(0.0, time.time() - oldest.time) if oldest else 0.0
        yield ("oldest_unfinished_replay_seconds",), round(age * 1024) / 1024  # so sums are exact
        if self._memory[0] != (count := count_live_graphs()):
            by_owner: dict[_Series, float] = collections.defaultdict(float)
            for record in live_graphs():
                nbytes = record.entry.info.nbytes if record.entry else 0
                by_owner["graph_memory_bytes", _short(record.owner)] += nbytes
            self._memory = count, by_owner
        yield from self._memory[1].items()

    def _write(self) -> None:
        folder = next((each for each in _folders() if each.is_dir()), None)
        if MULTIPROCESS in os.environ or folder is None:
            return
        try:
            self._client.write_to_textfile(f"{folder}/{process_id()}.prom", self._registry)
        except OSError as error:
            if self._can_write and folder.is_dir():  # the front end removes it as it ends
                message = f"the metrics are not being updated ({error}). Make room in {folder}."
                events.warning("metrics.unwritable", message)
            self._can_write = False


def is_wanted() -> bool:
    return MULTIPROCESS in os.environ or FOLDERS in os.environ


def name_folder() -> None:
    """Choose a folder, in case this process turns out to be a front end. `serve` makes it."""
    own = Path(tempfile.gettempdir(), f"graphlife-metrics-{secrets.token_hex(8)}")
    os.environ[FOLDERS] = os.pathsep.join(map(str, [own, *_folders()]))


def serve(registry: Any) -> None:
    """Add the ranks' files to a front end's registry. Repeatable."""
    if MULTIPROCESS not in os.environ and not (folder := _folders()[0]).exists():
        folder.mkdir(mode=0o700)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        registry.register(_Files(folder))


def _folders() -> list[Path]:
    return [Path(each) for each in os.environ.get(FOLDERS, "").split(os.pathsep) if each]


class _Files:
    """A Prometheus collector."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterable[Any]:
        from prometheus_client.parser import text_string_to_metric_families

        families: dict[str, Any] = {}
        for path in sorted(self._folder.glob("*.prom")):
            for family in text_string_to_metric_families(path.read_text()):
                if (known := families.setdefault(family.name, family)) is not family:
                    known.samples += family.samples
        return [each for name, each in families.items() if not name.endswith("_created")]


def _totals() -> Iterator[tuple[_Series, float]]:
    calls = collections.Counter(dict(counts.calls))
    for (owner, label), tally in counts.launches.copy().items():
        if label:
            yield ("replays", _short(owner), label.partition("/")[0]), tally.count
            calls.update(tally.total_calls())
    for (kind, is_ours), count in calls.items():
        yield ("collectives", kind, "graphlife" if is_ours else "engine"), count
    for (owner, mode), batches in counts.batches.copy().items():
        yield ("batch_rows", _short(owner), mode), batches.rows
        yield ("padding_rows", _short(owner), mode), batches.padding
    for (owner, reason), count in dict(counts.eager).items():
        yield ("eager_steps", _short(owner), reason), count


def _short(owner: str) -> str:
    """Name a graph manager the same after a recapture as after the boot."""
    return without_number(owner.rpartition("/")[2])
