"""Starts the watch in one process of a program that ``graphlife run`` has started."""

import atexit
import multiprocessing
import multiprocessing.util
import os

from graphlife._watch import Summary, Watch, mode_of_watch
from graphlife.audit.references import GraphReferences
from graphlife.cli.run import journal
from graphlife.core.findings import Finding


class _NotedSummary(Summary):
    """Also tells the command. The process keeps its exit status, on which its parent may act."""

    watch: Watch  # which would end if it were dropped

    def captured(self, new: GraphReferences) -> None:
        super().captured(new)
        journal.note_graph()

    def found(self, finding: Finding, *, is_fault: bool) -> None:
        if is_fault and not self.findings.get(finding):
            journal.note_fault(f"{finding.kind}: {finding.message}")
        super().found(finding, is_fault=is_fault)

    def begin(self) -> None:
        """Start afresh, as after a fork."""
        Summary.__init__(self)
        journal.note_start()

    def end(self) -> None:
        if self.graphs:
            self.print_report()
        self.graphs = 0

    def end_with_the_process(self) -> None:
        """A process that `multiprocessing` has forked may skip the ``atexit`` handlers."""
        multiprocessing.util.Finalize(None, self.end, exitpriority=0)


def start() -> None:
    mode = mode_of_watch(is_strict=(journal.FOLDER / journal.STRICT).exists())
    summary = _NotedSummary()
    summary.watch = Watch(mode, summary, reports=False)
    summary.begin()
    atexit.register(summary.end)
    os.register_at_fork(after_in_child=summary.begin)
    multiprocessing.util.register_after_fork(summary, _NotedSummary.end_with_the_process)
    if multiprocessing.parent_process() is not None:
        summary.end_with_the_process()
