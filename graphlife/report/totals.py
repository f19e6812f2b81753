"""Adds up counts, bytes and times. Each figure is that of the rank on which it is largest."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from graphlife.report import labels
from graphlife.report.model import GraphRow, MissingRow, ModeRow, OwnerRow, ResourceRow
from graphlife.report.process import Process, Span

_Row = TypeVar("_Row", bound=msgspec.Struct)
_Cost = tuple[int, int, float, int | None]  # nodes, bytes, seconds and the driver's bytes


def owners(processes: list[Process]) -> list[OwnerRow]:
    rows = _max_over_ranks(map(_owners, processes))
    for row in rows:
        row.states = sorted({p.states[row.owner] for p in processes if row.owner in p.states})
    return rows


def graphs(processes: list[Process]) -> list[GraphRow]:
    """Return a row for the latest capture of each label, slowest first."""
    groups = collections.defaultdict(list)
    for process in processes:
        for span in _latest_graphs(process):
            groups[span.session, span.name].append(_cost(span))
    rows = (GraphRow(owner, name, *_combine(max, each)) for (owner, name), each in groups.items())
    return sorted(rows, key=lambda row: -row.seconds)


def modes(processes: list[Process]) -> list[ModeRow]:
    """Return the sums of those captures by owner and mode, slowest first."""
    groups = collections.defaultdict(list)
    for process in processes:
        for key, spans in by_mode(_latest_graphs(process)).items():
            groups[key].append(spans)
    rows = []
    for (owner, mode), by_rank in groups.items():
        sizes = labels.sizes_of({span.name for spans in by_rank for span in spans})
        cost = _combine(max, (_combine(sum, map(_cost, spans)) for spans in by_rank))
        rows.append(ModeRow(owner, mode, sizes, max(map(len, by_rank)), *cost))
    return sorted(rows, key=lambda row: -row.seconds)


def by_mode(graphs: Iterable[Span]) -> dict[tuple[str, str], list[Span]]:
    """Group the graphs by (owner, mode)."""
    groups = collections.defaultdict(list)
    for span in graphs:
        groups[span.session, labels.parse(span.name).mode].append(span)
    return groups


def missing(processes: list[Process]) -> list[MissingRow]:
    """Return a row for each owner and kind of reason, failures first. Ranks share these."""
    rows: dict[tuple[str, str], MissingRow] = {}
    reasons = {key: why for process in processes for key, why in process.missing.items()}
    for (owner, label), reason in reasons.items():
        kind = reason.partition(":")[0]  # the rank and its exception's class
        rows.setdefault((owner, kind), MissingRow(owner, [], reason)).graphs.append(label)
    return sorted(rows.values(), key=lambda row: not row.reason)


def resources(processes: list[Process]) -> list[ResourceRow]:
    return _max_over_ranks(map(_resources, processes))


def _latest_graphs(process: Process) -> Iterable[Span]:
    return {(span.session, span.name): span for span in process.graphs()}.values()


def _cost(span: Span) -> _Cost:
    return span.nodes, span.nbytes, span.end - span.start, span.driver_nbytes


def _combine(reduce: Callable[[Iterable[Any]], Any], costs: Iterable[_Cost]) -> _Cost:
    nodes, nbytes, seconds, driver = zip(*costs, strict=True)
    logged = [each for each in driver if each is not None]
    return reduce(nodes), reduce(nbytes), reduce(seconds), reduce(logged) if logged else None


def _max_over_ranks(by_rank: Iterable[Mapping[Any, _Row]]) -> list[_Row]:
    merged: dict[Any, _Row] = {}
    for rows in by_rank:
        for key, row in rows.items():
            if (known := merged.setdefault(key, row)) is not row:
                merged[key] = type(row)(*map(max, astuple(known), astuple(row)))
    return list(merged.values())


def _owners(process: Process) -> dict[str, OwnerRow]:
    names = {*process.states, *(s.session for s in process.spans)}
    names.update(resource.owner for resource in process.resources.values())
    rows = {name: OwnerRow(name) for name in sorted(names)}
    for span in process.spans:
        row, seconds = rows[span.session], (span.end if span.outcome else process.end) - span.start
        if span.kind == "capture":
            row.capture_seconds += seconds
            row.graphs += span.outcome == "finished"
        elif span.kind == "vote":
            row.vote_seconds += seconds
        else:
            row.open_seconds += seconds
    for resource in process.resources.values():
        rows[resource.owner].resources += 1
    for _, owner, change in process.memory_changes():
        row = rows[owner]
        row.held_bytes += change
        if change > 0:
            row.peak_bytes = max(row.peak_bytes, row.held_bytes)
    return rows


def _resources(process: Process) -> dict[str, ResourceRow]:
    kinds = {resource.kind for resource in process.resources.values()}
    rows = {kind: ResourceRow(kind) for kind in sorted(kinds)}
    for resource in process.resources.values():
        row = rows[resource.kind]
        row.recorded += 1
        row.recorded_bytes += resource.nbytes
        if resource.end is None:
            row.held += 1
            row.held_bytes += resource.nbytes
    return rows
