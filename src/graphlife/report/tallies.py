"""Counts, bytes and times. Each figure is that of the rank on which it is largest."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from graphlife.report.process import Process

_Row = TypeVar("_Row", bound=msgspec.Struct)


class OwnerRow(msgspec.Struct):
    owner: str
    states: list[str] = msgspec.field(default_factory=list)
    graphs: int = 0
    resources: int = 0
    peak_bytes: int = 0
    held_bytes: int = 0
    open_seconds: float = 0.0
    capture_seconds: float = 0.0
    vote_seconds: float = 0.0


class GraphRow(msgspec.Struct):
    owner: str
    graph: str
    nodes: int = 0
    nbytes: int = 0
    seconds: float = 0.0


class ResourceRow(msgspec.Struct):
    kind: str
    recorded: int = 0
    recorded_bytes: int = 0
    held: int = 0
    held_bytes: int = 0


def owners(processes: list[Process]) -> list[OwnerRow]:
    return _largest(map(_owners, processes))


def graphs(processes: list[Process]) -> list[GraphRow]:
    """Slowest first."""
    return sorted(_largest(map(_graphs, processes)), key=lambda row: -row.seconds)


def resources(processes: list[Process]) -> list[ResourceRow]:
    return _largest(map(_resources, processes))


def _largest(by_rank: Iterable[Mapping[Any, _Row]]) -> list[_Row]:
    merged: dict[Any, _Row] = {}
    for rows in by_rank:
        for key, row in rows.items():
            if (known := merged.setdefault(key, row)) is not row:
                pairs = zip(*map(msgspec.structs.astuple, (known, row)), strict=True)
                values = (sorted({*a, *b}) if type(a) is list else max(a, b) for a, b in pairs)
                merged[key] = type(row)(*values)
    return list(merged.values())


def _owners(process: Process) -> dict[str, OwnerRow]:
    names = {*process.states, *(s.session for s in process.spans)}
    names.update(resource.owner for resource in process.resources.values())
    rows = {name: OwnerRow(name) for name in sorted(names)}
    for owner, state in process.states.items():
        rows[owner].states = [state]
    for span in process.spans:
        row, seconds = rows[span.session], min(span.end, process.end) - span.start
        if span.kind == "capture":
            row.capture_seconds += seconds
            row.graphs += span.outcome == "finished"
        elif span.kind == "vote":
            row.vote_seconds += seconds
        else:
            row.open_seconds += seconds
    for resource in process.resources.values():
        rows[resource.owner].resources += 1
    for _, owner, change in process.memory():
        row = rows[owner]
        row.held_bytes += change
        row.peak_bytes = max(row.peak_bytes, row.held_bytes)
    return rows


def _graphs(process: Process) -> dict[tuple[str, str], GraphRow]:
    """Of a label that was captured several times, the latest."""
    return {
        (s.session, s.name): GraphRow(s.session, s.name, s.nodes, s.nbytes, s.end - s.start)
        for s in process.spans
        if s.kind == "capture" and s.outcome == "finished"
    }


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
