"""The ranks of a process group, and calls to its ``Store`` that always time out."""

import collections
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch.distributed as dist

from graphlife._torch_compat import Store, global_ranks
from graphlife.core import events, faults
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import DeadlineExceeded, GraphlifeError, UsageError, summarize
from graphlife.core.identity import global_rank

_T = TypeVar("_T")

STORE_TIMEOUT = 5.0
"""Seconds for a store operation that waits for no other rank."""

_PROTOCOL_VERSION = 1


class StoreGroup:
    """A process group as the votes see it.

    Attributes:
        ranks: Global ranks, in the group's order.
        timed_out_ranks: Ranks that missed a timeout and have not voted since.
        has_failed: Whether a store call timed out or lost its connection, and none worked since.
        is_global: Whether torch made the group from the default one, whose numbers it has.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int, store: Store | None) -> None:
        self.ranks = ranks
        self.rank = rank
        self.timed_out_ranks: set[int] = set()
        self.has_failed = False
        self.is_global = False
        self._store = store
        self._idle_connections: list[Store] = []
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._unread: collections.deque[str] = collections.deque(maxlen=16)

    def ranks_of(self, group: dist.ProcessGroup) -> Sequence[int]:
        """Return a group's ranks as this one numbers them, or none if it numbers them otherwise.

        Engines make groups across jobs, in which a process's rank is not its global one.
        """
        if _store_groups.get(group) is self:
            return self.ranks
        return global_ranks(group) if self.is_global and _is_global(group) else ()

    def next_key(self, name: str) -> str:
        """Return a new key, the same on every rank that uses ``name`` for the n-th time."""
        self._name_counts[name] += 1
        # The restart count is in the key, since torchrun's store outlives a restart.
        prefix = f"graphlife/{_PROTOCOL_VERSION}/{_restart_count()}/{self.ranks[0]}"
        return f"{prefix}/{name!r}#{self._name_counts[name]}"

    def start(self, job: Callable[[Store], _T]) -> Future[_T]:
        """Run ``job`` on a thread and a connection of its own.

        A store client blocks without limit on a stopped server, ignores Ctrl-C, and while it waits
        locks out every other user of its connection.
        """

        def run() -> _T:
            try:
                result = job(store := self._connect())
            except dist.DistNetworkError as error:
                self.has_failed = True
                raise GraphlifeError(f"the connection to the store broke: {error}") from error
            self.has_failed = False
            self._idle_connections.append(store)  # not after an error: a reply may be half read
            return result

        return in_background(run)

    def call(self, job: Callable[[Store], _T]) -> _T:
        """Run ``job`` with a timeout: a short one after a failure, as a release calls often."""
        grace, future = Deadline(GRACE), self.start(job)
        if Deadline(STORE_TIMEOUT).wait(future, lambda: self.has_failed and not grace.remaining):
            return future.result()
        self.has_failed = True
        raise DeadlineExceeded("timeout in a call to the group's store")

    def _connect(self) -> Store:
        if self._store is None:
            raise GraphlifeError("a process without a group has no store")
        try:
            return self._idle_connections.pop()
        except IndexError:
            clone: Store = self._store.clone()  # type: ignore[attr-defined]
            return clone

    def track_unread(self, key: str) -> None:
        """Have `wait_for_readers` wait until the other ranks have deleted ``key``."""
        if self.rank == 0:
            self._unread.append(key)

    def wait_for_readers(self, deadline: Deadline) -> bool:
        """On rank 0, wait until the peers have read the latest outcomes. Return False on timeout.

        Rank 0 usually hosts the store, and may exit as soon as it has its own answer.
        """
        keys = list(self._unread)
        self._unread.clear()

        def wait(store: Store) -> bool:
            return deadline.poll(lambda: not any(store.check([key]) for key in reversed(keys)))

        return not keys or self._succeeds(wait, deadline)

    def exit_barrier(self, deadline: Deadline) -> bool:
        """Report that this rank is done with the store. Rank 0 waits until all ranks are."""
        key = self.next_key("shutdown")

        def arrive(store: Store) -> bool:
            faults.reach("shutdown.store")
            store.add(key, 1)
            if self.rank != 0:
                return True
            are_done = deadline.poll(lambda: store.add(key, 0) == len(self.ranks))
            return are_done and store.delete_key(key)

        limit = deadline if self.rank == 0 else Deadline(min(deadline.seconds, STORE_TIMEOUT))
        return self._succeeds(arrive, limit)

    def _succeeds(self, job: Callable[[Store], bool], deadline: Deadline) -> bool:
        if not deadline.wait(future := self.start(job)):
            return False
        if (error := future.exception()) is not None:
            events.info("store.silent", error=summarize(error))
        return error is None and future.result()


_store_groups = weakref.WeakKeyDictionary[dist.ProcessGroup, StoreGroup]()


def _restart_count() -> str:
    """Return torchrun's restart count on a single node, else 0: nodes can count differently."""
    is_single_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_single_node else "0"


def _is_global(group: dist.ProcessGroup) -> bool:
    ranks = global_ranks(group)
    return bool(ranks) and ranks[group.rank()] == global_rank()


def single_rank() -> StoreGroup:
    return StoreGroup((global_rank(),), global_rank(), None)


def store_group_of(group: dist.ProcessGroup, whose: str) -> StoreGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"the group of {whose} is {group!r}. Pass a torch.distributed group that this rank "
            "belongs to, such as torch.distributed.group.WORLD after init_process_group()."
        )
    if group not in _store_groups:
        try:
            ranks = tuple(dist.get_process_group_ranks(group))
        except KeyError:  # made without init_process_group, so it has only its own numbering
            ranks = tuple(range(group.size()))
        _store_groups[group] = StoreGroup(ranks, ranks[group.rank()], group.get_group_store())
        _store_groups[group].is_global = _is_global(group)
    return _store_groups[group]
