"""Notices, cheaply enough for every replay, that only graphlife still holds a graph's tensor.

torch reports nothing when a program drops a tensor, so the storages' use counts are read.
"""

import operator

from torch.multiprocessing.reductions import StorageWeakRef

from graphlife import _torch_compat
from graphlife.audit import changes
from graphlife.audit.buffers import CheckCache, Retained
from graphlife.audit.references import GraphReferences
from graphlife.core.graph import GraphRecord
from graphlife.devices.cpu.graph import count_aliases


class OrphanWatch:
    def __init__(self, record: GraphRecord) -> None:
        self._record = record
        self._orphans: set[int] = set()  # by address
        self._storages: list[StorageWeakRef] = []  # which keep the handles valid
        self._handles: list[int] = []
        self._own_counts: list[int] = []
        self._changes = -1

    def has_new_orphan(self) -> bool:
        counts = map(_torch_compat.storage_use_count, self._handles)
        if self._changes == changes.count and not any(map(operator.le, counts, self._own_counts)):
            return False
        known = self._orphans
        self._survey()
        return not self._orphans <= known

    def _survey(self) -> None:
        """Find the orphans, and watch the storages on which the program still has a tensor."""
        self._changes, now = changes.count, CheckCache()
        references = self._record.attached.find(GraphReferences)
        uses = [use for use in (references.uses if references else ()) if isinstance(use, Retained)]
        self._orphans = {use.address for use in uses if use.fault(now) == "orphaned"}
        self._storages, self._own_counts = [], []
        for use in uses:
            if (storage := use.kept.storage) is not None:
                aliases = count_aliases(storage)
                if _torch_compat.count_tensors(storage) > aliases:
                    self._storages.append(StorageWeakRef(storage))
                    self._own_counts.append(aliases + 1)  # one is the Python object
        self._handles = [storage.cdata for storage in self._storages]
