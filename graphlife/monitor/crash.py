"""Logs a device fault, with the graphs in flight and what the audit knows of their memory."""

from collections.abc import Sequence

from graphlife.audit import references
from graphlife.audit.references import GraphReferences
from graphlife.core import events
from graphlife.core.capture import without_number
from graphlife.core.device import Device
from graphlife.core.graph import live_graphs
from graphlife.monitor.record import Launch, Progress

_REMEDY = (
    "Restart the process. To find the kernel, run the same batch eagerly under compute-sanitizer."
)


def log_fault(device: Device, error: str, launches: Sequence[Launch]) -> None:
    """``launches`` are the recent ones, oldest first."""
    running = [each for each in launches if each.progress == Progress.RUNNING]
    queued = [each for each in launches if each.progress == Progress.QUEUED]
    finished = [each for each in launches if each.progress == Progress.FINISHED]
    if running:
        where = f"in {' and '.join(map(str, running))}"
    else:
        where = "outside any graph" + "".join(f", after {each}" for each in finished[-1:])
    memory = "".join(f" {_memory_of(each)}" for each in running if each.label)
    suspect = next(iter(running), None)
    events.error(
        "device.faulted",
        f"{device.name} has failed with {error} {where}.{memory} {_REMEDY}",
        session=suspect.owner if suspect else "",
        graph=suspect.label if suspect else "",
        error=error,
        in_flight=[*map(str, running + queued)],
    )


def _memory_of(launch: Launch) -> str:
    """Ask only what torch knows, since the driver no longer answers."""
    pieces = [
        record
        for record in live_graphs()
        if record.owner == launch.owner
        and launch.label in (record.label, without_number(record.label))
    ]
    audited: list[GraphReferences] = references.of(pieces)
    if not audited:
        return "Its memory was not audited."
    if findings := [finding for graph in audited for finding in graph.displaced()]:
        return f"The audit finds that {findings[0].message}"
    buffers = set().union(*(graph.uses for graph in audited))
    text = f"The audit follows {len(buffers)} of its buffers, and none has been resized or freed"
    if unknown := sorted({each for graph in audited for each in graph.unattributed}):
        return f"{text}. It cannot follow {len(unknown)} more, such as {unknown[0]}."
    return f"{text}, so look for a bad index or pointer in its inputs."
