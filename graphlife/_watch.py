"""``watch()``: the audit for a program that opens no ``CaptureSession``."""

import atexit
import contextlib
import ctypes
import sys
from typing import Self

import torch

from graphlife._session import HOOKS
from graphlife.audit import changes, references
from graphlife.audit.references import GraphReferences, examine
from graphlife.core import events
from graphlife.core.consensus.store_group import single_rank
from graphlife.core.deadline import DEFAULT_TIMEOUT
from graphlife.core.device import Device
from graphlife.core.errors import UsageError
from graphlife.core.findings import Finding
from graphlife.core.identity import global_rank
from graphlife.core.ledger import Entry
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode, default_mode
from graphlife.devices.selection import resolve

FAULT_STATUS = 3
_MOST_LINES = 40  # of the summary


class Summary:
    """Collects the findings, and tells a fault from a stale graph that was then captured again.

    A resize by C++ code may pass some replays unseen. So a graph that ends with a dangling pointer
    counts as a fault if it has replayed since the latest capture, unless another capture follows.
    """

    def __init__(self) -> None:
        self.graphs = 0
        self.nodes = 0
        self.unattributed: set[str] = set()
        self.findings: dict[Finding, bool] = {}  # whether each is a fault
        self.unreplaced: set[Finding] = set()
        self._captured_at = changes.count

    def captured(self, new: GraphReferences) -> None:
        self.graphs += 1
        self.nodes += new.nodes
        self.unattributed.update(new.unattributed)
        changes.note()  # each graph's next replay then looks for orphans
        self._captured_at = changes.count
        self.unreplaced.clear()

    def found(self, finding: Finding, *, is_fault: bool) -> None:
        self.findings[finding] = is_fault or self.findings.get(finding, False)

    def ended(self, old: GraphReferences) -> None:
        if old.scope.is_watch:
            for finding in old.displaced():
                self.found(finding, is_fault=False)
                if finding.is_proven and old.checked_at >= self._captured_at:
                    self.unreplaced.add(finding)

    def print_report(self) -> int:
        """Print the summary, and return the number of faults."""
        for finding in [*self.unreplaced, *examine(references.live())]:
            if finding.is_stale and finding.is_proven and finding.kind != "orphaned":
                self.found(finding, is_fault=True)
        faults = sum(self.findings.values())
        counts = {
            "graphs": self.graphs,
            "nodes": self.nodes,
            "unattributed": len(self.unattributed),
            "faults": faults,
            "warnings": len(self.findings) - faults,
        }
        events.info("watch.finished", **counts)
        summary = ", ".join(f"{name}: {count}" for name, count in counts.items())
        lines = [f"graphlife audit of rank {global_rank()}. {summary}"]
        lines += (
            f"  {'FAULT' if is_fault else 'warning'}, {finding.kind}: {finding.message}"
            for finding, is_fault in sorted(self.findings.items(), key=lambda pair: not pair[1])
        )
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        print("\n".join(lines), file=sys.stderr, flush=True)
        return faults


class Watch:
    """What `watch` returns. As a context manager, it closes at the end of the block."""

    def __init__(self, mode: Mode, summary: Summary | None = None, *, reports: bool = True) -> None:
        self._mode = mode
        self._scopes: dict[Device, Scope] = {}
        self._summary = summary or Summary()
        self._open = contextlib.ExitStack()
        references.observers.append(self._summary)
        self._open.callback(references.observers.remove, self._summary)
        self._open.enter_context(changes.patches.applied())  # warm-ups too must compile with them
        if torch.backends.cuda.is_built():
            from graphlife.devices.cuda import external

            self._open.enter_context(external.adopting(self._scope))
        if reports:
            atexit.register(self._at_exit)
            self._open.callback(atexit.unregister, self._at_exit)

    def verify(self) -> list[Finding]:
        """Return the findings on every live, audited graph in the process."""
        return examine(references.live())

    def close(self) -> None:
        """Stop watching, and skip the summary at exit. Watched graphs still retain their memory."""
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _entries(self) -> list[Entry]:
        return [entry for scope in self._scopes.values() for entry in scope.live_entries()]

    def _scope(self) -> Scope:
        device = resolve("cuda", "watch()")
        if device not in self._scopes:
            scope = Scope.outermost("watch", single_rank(), device, DEFAULT_TIMEOUT, HOOKS)
            scope.audit, scope.is_watch = self._mode, True
            self._scopes[device] = scope
        return self._scopes[device]

    def _at_exit(self) -> None:
        if self._summary.print_report():
            # Set the status from a C exit handler, which runs after Python's shutdown.
            # Python itself could only set it here by skipping the rest of that shutdown.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(FAULT_STATUS), None)


def watch(*, strict: bool = False) -> Watch:
    """Record and audit every graph that this process captures from now on, on any thread.

    Unless it is closed first, it prints a summary at exit, and makes the exit status 3 after a
    proven fault. It starts no CUDA.

    Args:
        strict: Check all of a graph's memory before every replay, and not only after a change.
    """
    if not isinstance(strict, bool):
        raise UsageError(f"strict of watch() is {strict!r}. Pass True or False.")
    return Watch(mode_of_watch(is_strict=strict))


def mode_of_watch(*, is_strict: bool) -> Mode:
    """A watch that was asked for audits even under ``GRAPHLIFE_AUDIT=off``."""
    return Mode.STRICT if is_strict or default_mode() is Mode.STRICT else Mode.ON
