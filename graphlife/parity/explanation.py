"""Says why a graph differs from its step, from a capture of that step which is never launched."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphlife.audit import names
from graphlife.audit.buffers import Retained
from graphlife.audit.references import GraphReferences
from graphlife.core import transaction
from graphlife.core.capture import CaptureBlock
from graphlife.core.consensus.manifest import Manifest, Ranks
from graphlife.core.consensus.sequence import VoteSequence
from graphlife.core.device import Launch
from graphlife.core.errors import CaptureAborted, DeviceLost, summarize
from graphlife.core.graph import GraphRecord
from graphlife.core.interrupts import shielded
from graphlife.core.keepalive import RETAINED
from graphlife.core.scope import Scope, innermost
from graphlife.core.settings import Mode
from graphlife.core.storages import StorageRef
from graphlife.parity.step import Result, Step

REMEDY = "Make the step launch the same kernels on the same tensors every time, on its own stream"
NO_DIFFERENCE = (
    "a new capture has the same kernels and tensors. Look for a launch on another stream, or for "
    "host memory that has changed"
)

_MOST_NAMED = 3
_MOST_KERNELS = 24


class _Contents(NamedTuple):
    """``buffers`` has the tensors from outside the graph's pool, by their address."""

    launches: list[Launch]
    buffers: dict[int, StorageRef]


def explain(
    scope: Scope, records: Sequence[GraphRecord], step: Step[Result], ranks: Ranks, key: str
) -> str | None:
    """Return this rank's first difference, if it has one. All of ``ranks`` must call it."""
    if not step.can_capture or len(records) != 1:
        return "its kernels cannot be compared with the step's"
    if scope.audit is Mode.OFF:
        return "its kernels are not known, since the audit is off"
    try:
        with _disposable(scope, ranks, key) as aside:
            live = _capture(aside, records[0].label, step.eager)
    except CaptureAborted:  # on another rank, which says why
        return None
    if isinstance(live, str):
        return live
    if live is None or (graph := _contents_of(records[0])) is None:
        return "its kernels could not be read"
    return (
        _other_kernels(graph.launches, live.launches)
        or _other_buffers(graph.buffers, live.buffers)
        or _other_arguments(graph.launches, live.launches)
    )


@contextlib.contextmanager
def _disposable(beside: Scope, ranks: Ranks, key: str) -> Iterator[Scope]:
    """Open a session that keeps nothing, since the graph's own has committed."""
    sequence = VoteSequence(beside.store_group, ranks, key)
    scope = Scope("explanation", sequence, beside.device, beside.timeout, beside.hooks)
    scope.audit, scope.is_disposable = Mode.ON, True
    with contextlib.ExitStack() as stack:
        stack.callback(innermost.set, innermost.get())
        stack.push(shielded(lambda kind, error, traceback: transaction.finish(scope, error)))
        transaction.begin(scope)
        yield scope
        scope.manifest = Manifest()  # the ranks' steps may differ, and that is the finding


def _capture(scope: Scope, label: str, eager: Callable[[], object]) -> _Contents | str | None:
    try:
        with CaptureBlock(scope, label, None):
            eager()
    except (CaptureAborted, DeviceLost):
        raise
    except Exception as error:  # noqa: BLE001 - the step's own, which is the explanation
        return f"the step can no longer be captured ({summarize(error).splitlines()[0]})"
    return _contents_of(scope.graphs[label])


def _contents_of(record: GraphRecord) -> _Contents | None:
    if (references := record.attached.find(GraphReferences)) is None:
        return None
    retained = (use.kept for use in references.uses if isinstance(use, Retained))
    # Each session has workspaces of its own, so those always differ.
    buffers = {
        kept.seen.address: kept.seen for kept in retained if kept.entry.info.kind == RETAINED
    }
    return _Contents(record.backend.launches(), buffers)


def _other_kernels(graph: list[Launch], live: list[Launch]) -> str | None:
    ours, theirs = (collections.Counter(each.kernel for each in side) for side in (graph, live))
    parts = []
    for words, kernels in (("lacks", theirs - ours), ("has in excess", ours - theirs)):
        if counted := [f"{kernel} ({count}x)" for kernel, count in kernels.items()]:
            parts.append(f"{words} {_listed(counted, _MOST_KERNELS)}")
    return f"against the step's kernels, the graph {', and '.join(parts)}" if parts else None


def _other_buffers(graph: dict[int, StorageRef], live: dict[int, StorageRef]) -> str | None:
    if graph.keys() == live.keys():
        return None
    known = names.Names()

    def only_in(one: dict[int, StorageRef], other: dict[int, StorageRef]) -> str:
        refs = [ref for address, ref in sorted(one.items()) if address not in other]
        storages = [ref.reference() for ref in refs[:_MOST_NAMED]]
        found = [[] if storage is None else known.of(storage) for storage in storages]
        found += [[]] * (len(refs) - len(found))
        texts = [names.prefixed(each, str(ref)) for each, ref in zip(found, refs, strict=True)]
        return _listed(texts, _MOST_NAMED) or "no such tensor"

    return f"the step uses {only_in(live, graph)}, where the graph uses {only_in(graph, live)}"


def _other_arguments(graph: list[Launch], live: list[Launch]) -> str | None:
    for ours, theirs in zip(graph, live, strict=True):
        if ours.kernel != theirs.kernel:
            return f"the step runs {theirs.kernel} where the graph runs {ours.kernel}"
        for old, new in zip(ours.arguments, theirs.arguments, strict=False):
            if old != new:
                return f"the step seems to pass {new} to {ours.kernel}, and the graph {old}"
    return None


def _listed(texts: list[str], most: int) -> str:
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return "; ".join(texts[:most]) + more
