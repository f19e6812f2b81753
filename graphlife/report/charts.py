"""Lays out the page's charts. Places are in percent, and no chart grows with the log."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from graphlife.report import fmt, labels, totals
from graphlife.report.process import RETAINED, LoggedResource, Process, Span
from graphlife.report.runs import Run

OTHERS = "other owners"

_COLUMNS = 400
_COLOURS = 7
_MAX_DEPTH = 2
_LONG_IDLE, _SHORTENED = 0.2, 0.03  # fractions of the time in which some span is open
_MAX_HOLDINGS, _MAX_LABELS, _MAX_NAMES = 60, 120, 6


class Axis:
    """The time axis. It shortens idle stretches: an engine boots in a minute, and runs for days."""

    def __init__(self, run: Run) -> None:
        busy = _busy_intervals(run)
        total = sum(end - start for start, end in busy) or 1.0
        self._start = run.start
        self._times, places = [run.start], [0.0]
        cuts = []
        for start, end in [*busy, (run.end, run.end)]:
            idle = start - self._times[-1]
            is_cut = idle > _LONG_IDLE * total
            cuts += [(len(places), idle)] if is_cut else []
            places.append(places[-1] + (_SHORTENED * total if is_cut else max(0.0, idle)))
            places.append(places[-1] + end - start)
            self._times += start, end
        self._places = [100 * place / (places[-1] or 1.0) for place in places]
        self.cuts = [(self._places[n - 1], self._places[n], fmt.duration(idle)) for n, idle in cuts]

    def place(self, time: float) -> float:
        return _interpolate(time, self._times, self._places)

    def ticks(self) -> list[tuple[float, str]]:
        times = {x: _interpolate(x, self._places, self._times) for x in range(0, 101, 20)}
        return [(place, fmt.duration(time - self._start)) for place, time in times.items()]


class Bar(msgspec.Struct):
    """One span in the timeline, or ``count`` spans that are too narrow to tell apart."""

    span: Span
    lane: int
    left: float
    right: float
    count: int = 1

    @property
    def outcome(self) -> str:
        return self.span.outcome.replace(" ", "-") or "unfinished"

    @property
    def tip(self) -> str:
        span = self.span
        whose = "" if span.kind == "session" else f" of {span.session}"
        took = f"{span.outcome} after {fmt.duration(span.end - span.start)}"
        more = f", and {self.count - 1:,} more" if self.count > 1 else ""
        return f"{span.name}{whose}: {took if span.outcome else 'the log ends here'}{more}"


class Memory(NamedTuple):
    """One rank's memory chart. ``layers`` has an SVG polygon for each owner, the lowest first."""

    peak: int
    layers: dict[str, str]


class Holding(NamedTuple):
    """Graphs of one owner, and the resources that they hold between them."""

    owner: str
    graphs: tuple[str, ...]
    resources: tuple[tuple[str, str], ...]


def bars(process: Process, axis: Axis, lanes: int) -> list[Bar]:
    """Lay out the spans. Sessions get a lane for each depth; captures and votes share the last."""
    drawn: list[Bar] = []
    latest: dict[tuple[int, str, str], Bar] = {}
    for span, depth in zip(process.spans, _depths(process), strict=True):
        lane = depth if span.kind == "session" else lanes - 1
        left = axis.place(min(span.start, process.end) - process.skew)
        right = axis.place(min(span.end, process.end) - process.skew)
        key = lane, span.kind, span.outcome
        if (last := latest.get(key)) and right - last.left < 100 / _COLUMNS:
            last.right, last.count = right, last.count + 1
        else:
            latest[key] = Bar(span, lane, left, right)
            drawn.append(latest[key])
    return drawn


def lanes(processes: list[Process]) -> int:
    return 1 + max((1 + depth for p in processes for depth in _depths(p)), default=0)


def largest_owners(processes: list[Process]) -> list[str]:
    """Return the owners that get a colour of their own, oldest first."""
    taken: collections.Counter[str] = collections.Counter()
    for process in processes:
        for resource in process.resources.values():
            taken[resource.owner] += 0 if resource.kind == RETAINED else resource.nbytes
    largest = dict((+taken).most_common(_COLOURS))
    owners = [owner for owner in taken if owner in largest]
    return owners + [OTHERS] * (len(+taken) > _COLOURS)


def memory(process: Process, axis: Axis, owners: list[str]) -> Memory:
    """Stack the owners' memory over time. Each column shows the peak within it."""
    held, corners = dict.fromkeys(owners, 0), [(0.0, [0] * len(owners))]

    def column_of(change: tuple[float, str, int]) -> int:
        return int(axis.place(change[0] - process.skew) * (_COLUMNS - 1) / 100)

    for column, changes in itertools.groupby(process.memory_changes(), column_of):
        fullest = list(held.values())
        for _, owner, change in changes:
            held[owner if owner in held else owners[-1]] += change
            fullest = max(fullest, list(held.values()), key=sum)
        corners += (column, fullest), (column + 1, list(held.values()))
    corners.append((_COLUMNS, list(held.values())))

    layers = {}
    for number, owner in enumerate(owners):
        tops = [(100 * column / _COLUMNS, sum(sizes[: number + 1])) for column, sizes in corners]
        steps = (f"{a:.2f},{y} {b:.2f},{y}" for (a, y), (b, _) in itertools.pairwise(tops))
        layers[owner] = f"0,0 {' '.join(steps)} 100,0"
    return Memory(max(sum(sizes) for _, sizes in corners), layers)


def holdings(process: Process) -> tuple[Holding, ...]:
    """Group graphs by what they hold, or by mode if there are many. Return the latest groups."""
    graphs = process.graphs()
    if is_grouped := len(graphs) > _MAX_LABELS:
        groups = list(totals.by_mode(graphs).values())
    else:
        alike = collections.defaultdict(list)
        for span in graphs:
            own = (serial for serial, r in _held(process, [span]).items() if r.kind != RETAINED)
            alike[span.session, *own].append(span)
        groups = list(alike.values())
    found = []
    for spans in groups[-_MAX_HOLDINGS:]:
        names = [span.name for span in spans]
        names = labels.describe(dict.fromkeys(names)) if is_grouped else names
        resources = _by_kind(_held(process, spans).values())
        found.append(Holding(spans[0].session, tuple(names), tuple(resources)))
    return tuple(found)


def _held(process: Process, graphs: list[Span]) -> dict[int, LoggedResource]:
    serials = {serial for span in graphs for serial in span.holds} & process.resources.keys()
    return {serial: process.resources[serial] for serial in sorted(serials)}


def _by_kind(resources: Iterable[LoggedResource]) -> Iterator[tuple[str, str]]:
    """Yield (kind, text) for each resource, or a total for retained tensors and for large kinds."""
    kinds = collections.defaultdict(list)
    for resource in sorted(resources, key=lambda resource: resource.kind == RETAINED):
        kinds[resource.kind].append(resource)
    for kind, alike in kinds.items():
        if kind == RETAINED or len(alike) > _MAX_NAMES:
            count = fmt.counted(len(alike), "tensor" if kind == RETAINED else "resource")
            yield kind, f"{count} in all, {fmt.size(sum(r.nbytes for r in alike))}"
        else:
            for r in alike:
                yield kind, f"{r.name}, {fmt.size(r.nbytes)}" if r.nbytes else r.name


def _depths(process: Process) -> list[int]:
    return [
        min(s.session.count("/"), _MAX_DEPTH) if s.kind == "session" else 0 for s in process.spans
    ]


def _busy_intervals(run: Run) -> list[tuple[float, float]]:
    spans = sorted(
        (span.start - p.skew, max(span.start, min(span.end, p.end)) - p.skew)
        for p in run.ranks.values()
        for span in p.spans
    )
    merged: list[tuple[float, float]] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    if (n := bisect.bisect(xs, x)) in (0, len(xs)):
        return ys[-1 if n else 0]
    return ys[n - 1] + (ys[n] - ys[n - 1]) * (x - xs[n - 1]) / (xs[n] - xs[n - 1])
