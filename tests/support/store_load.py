"""What votes ask of a real TCPStore, with ranks simulated as threads."""

import collections
import concurrent.futures
import contextlib
import datetime
import socket
import time
from typing import NamedTuple

import torch.distributed as dist

from graphlife import CaptureAborted
from graphlife.core import transaction
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.scope import Scope, State
from graphlife.devices.selection import resolve

TIMEOUT = 120


class _Counted:
    """A rank's connections to the store."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def clone(self):
        return _Counted(self._store.clone(), self._counts)

    def __getattr__(self, operation):
        self._counts[operation] += 1
        return getattr(self._store, operation)


class Load(NamedTuple):
    """Operations are per transaction. ``polls`` are rank 0's, as it waits for the last reader."""

    mean: float
    most: int
    polls: float
    most_keys: int
    keys_left: int
    seconds: float


def _rank(rank, world_size, transactions, store):
    """Every tenth transaction fails, on another rank each time."""
    counts, device = collections.Counter(), resolve("cpu", "the benchmark")
    store_group = StoreGroup(tuple(range(world_size)), rank, _Counted(store, counts))
    operations, polls, keys = [], 0, 0
    for number in range(transactions):
        scope = Scope.outermost("boot", store_group, device, TIMEOUT)
        fails = number % 10 == 9
        is_culprit = fails and rank == number // 10 % world_size
        with contextlib.suppress(CaptureAborted):
            transaction.finish(scope, KeyError() if is_culprit else None)
        if scope.state is not (State.ROLLED_BACK if fails else State.COMMITTED):
            raise RuntimeError(f"transaction {number} is {scope.state} on rank {rank}")
        polls += counts.pop("check", 0) if rank == 0 else 0
        operations.append(counts.total())
        counts.clear()
        keys = max(keys, store.num_keys() if rank == 0 else 0)
    return operations, polls, keys


def measure(world_size, transactions):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = dist.TCPStore(
            *listener.getsockname(),
            is_master=True,
            wait_for_workers=False,
            timeout=datetime.timedelta(seconds=TIMEOUT),
            master_listen_fd=listener.detach(),
        )
    before, began = store.num_keys(), time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(world_size) as pool:
        ranks = [pool.submit(_rank, r, world_size, transactions, store) for r in range(world_size)]
        operations, polls, keys = zip(*(rank.result() for rank in ranks), strict=True)
    return Load(
        mean=sum(map(sum, operations)) / world_size / transactions,
        most=max(map(max, operations)),
        polls=sum(polls) / transactions,
        most_keys=max(keys) - before,
        keys_left=store.num_keys() - before,
        seconds=(time.perf_counter() - began) / transactions,
    )
