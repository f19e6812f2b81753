"""Writes a run in the Trace Event Format, which Perfetto opens."""

import collections
import json
from collections.abc import Iterator
from typing import TextIO

from graphlife.report.fmt import printable
from graphlife.report.process import Process
from graphlife.report.runs import Run


def write(run: Run, file: TextIO) -> None:
    events = (event for rank in sorted(run.ranks) for event in _events(run, run.ranks[rank]))
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for number, event in enumerate(events if run.has_events else ()):
        file.write(f"{',' if number else ''}\n{json.dumps(event)}")
    file.write("\n]}\n")


def _events(run: Run, process: Process) -> Iterator[dict[str, object]]:
    def microseconds(time: float) -> int:
        return round(1e6 * (min(time, process.end) - process.skew - run.start))

    def event(phase: str, name: str, time: float, **more: object) -> dict[str, object]:
        place = {"pid": process.rank + 1, "tid": process.rank + 1}  # 0 is the idle process
        return {"ph": phase, "name": printable(name), "ts": microseconds(time), **place, **more}

    name = printable(f"rank {process.rank} on {process.host}")
    yield event("M", "process_name", process.start, args={"name": name})
    for span in process.spans:
        outcome = span.outcome or "unfinished"
        details: dict[str, object] = {"session": span.session, "outcome": outcome}
        if span.kind == "capture":
            details |= {"nodes": span.nodes, "bytes": span.nbytes, "resources": len(span.holds)}
        if span.driver_nbytes is not None:
            details["driver bytes"] = span.driver_nbytes
        length = max(0, microseconds(span.end) - microseconds(span.start))
        yield event("X", span.name, span.start, dur=length, cat=span.kind, args=details)
    for incident in process.incidents.values():
        logged = incident.event
        yield event("i", logged.event, logged.time, s="p", args={"text": incident.signature})
    held: collections.Counter[str] = collections.Counter()
    for time, owner, change in process.memory_changes():
        held[owner] += change
        yield event("C", owner, time, args={"bytes": held[owner]})
