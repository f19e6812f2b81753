"""Traces a CUDA graph: from the words in its nodes to allocations, and from those to tensors."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable
from typing import cast

import torch

from graphlife import _torch_compat
from graphlife.audit import references, tensor_index
from graphlife.audit.buffers import BufferRef, CheckCache, Retained, TraceResult
from graphlife.audit.cuda_buffers import DriverMemory, TorchBlock
from graphlife.audit.memory_index import MemoryIndex, Search, owner_of
from graphlife.audit.references import GraphReferences
from graphlife.core import keepalive
from graphlife.core.graph import GraphRecord
from graphlife.core.ledger import ResourceInfo
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef
from graphlife.devices.cuda import allocator, memory, native
from graphlife.devices.cuda.allocator import DEFAULT_POOL, Block, Blocks, Pool, Segments
from graphlife.devices.cuda.graph import CudaGraph
from graphlife.devices.cuda.memory import Allocation
from graphlife.devices.cuda.nodes import GraphNodes

_ALIGNMENT = 256  # of every allocation

_shared_pools: collections.Counter[Pool] = collections.Counter()
"""The pools that were passed to a live graph, as opposed to a ``MemPool`` for tensors alone."""


class Trace:
    """The audit of one capture. It holds every storage meanwhile, to retain any that is dropped."""

    def __init__(self, scope: Scope, record: GraphRecord) -> None:
        self._scope, self._record = scope, record
        self._backend = backend = cast(CudaGraph, record.backend)
        self._traced = TraceResult(is_pooled=_is_pooled)
        self._index = MemoryIndex.of(scope)
        if backend.pool:
            _shared_pools[backend.pool] += 1
            record.on_end.append(functools.partial(_unshare, backend.pool))
        # Holding them costs no memory, since a capture allocates only from its own pool.
        self._held = self._index.begin(backend.pool, backend.usage)
        backend.is_audited = True
        native.clear_stack()

    def finish(self) -> TraceResult:
        traced, index, backend = self._traced, self._index, self._backend
        if backend.nodes.error is not None:
            raise backend.nodes.error
        pool = cast(Pool, backend.pool)
        traced.nodes, traced.gaps, traced.pools = (
            self._backend.nodes.count,
            self._backend.nodes.gaps,
            {pool},
        )
        traced.source_of = functools.partial(_source_of, self._backend.nodes)
        if not allocator.is_readable():
            traced.gaps.add("this allocator backend does not list its blocks")
        own = index.segments(pool, backend.usage)
        traced.outputs = index.end(own, backend.usage)

        addresses = own.without(
            sorted(self._backend.nodes.addresses() - index.padding - memory.OURS)
        )
        tensors, rest = index.split(addresses)
        self._retain(tensors)
        unowned: dict[Block, None] = {}
        others = []
        for address in rest:
            if (block := index.unowned.at(address)) is None:
                others.append(address)
            elif address < block.address + block.requested:
                unowned[block] = None
        if unowned:
            self._attribute_blocks(unowned, Search.ALWAYS)
        if others:
            self._attribute_others(others)
        return traced

    def abandon(self) -> TraceResult:
        young = tensor_index.scan_young()
        pool = self._backend.pool
        if pool is None:  # torch tells a graph's own pool only after a capture that ended well
            blocks, stream = Blocks(), self._backend.stream.cuda_stream
            made = (b.pool for b in blocks.all if b.stream == stream and b.pool[0])
            pool = max(made, default=None)
        if pool is None:
            return TraceResult()
        own = Segments(pool)
        return TraceResult(outputs=[seen for seen in young if seen.address in own], pools={pool})

    def _attribute_blocks(self, blocks: Collection[Block], search: Search) -> list[Block]:
        """Retain the tensors of these blocks, and return the blocks that have none."""
        tensors = self._index.find(blocks, owner_of, search)
        self._retain(tensors.values())
        rest = [block for block in blocks if block not in tensors]
        for block in rest:
            if not self._retain_pool(block):
                self._use_unretained(TorchBlock(block))
        return rest

    def _attribute_others(self, addresses: list[int]) -> None:
        """Attribute the words that lay in no used block of torch's as the capture began."""
        index, known = self._index, memory.allocations(addresses)
        unknown = set(addresses) - known.keys()
        pageable = sorted(unknown & self._backend.nodes.operands.keys())
        index.padding.update(a for a in unknown.difference(pageable) if a % _ALIGNMENT)
        blocks = None if index.non_torch.issuperset(known.values()) else index.blocks()
        new: dict[Block, None] = {}
        non_torch = {}
        for address, allocation in known.items():
            if blocks is None or not (block := blocks.at(address)):
                non_torch[address] = allocation
            elif block.is_active:
                if address < block.address + block.requested:
                    new[block] = None
            elif not self._retain_pool(block):
                self._use_free(address, block, blocks)
        if new:
            index.add_unowned(self._attribute_blocks(new, Search.IF_UNSCANNED))
        if non_torch or pageable:
            self._attribute_non_torch(non_torch, pageable)

    def _attribute_non_torch(self, non_torch: dict[int, Allocation], pageable: list[int]) -> None:
        """Attribute memory that is not the caching allocator's, such as NCCL's or the host's."""
        self._index.non_torch.update(non_torch.values())
        is_copied = pageable or not self._backend.nodes.operands.keys().isdisjoint(non_torch)
        search = Search.ALWAYS if is_copied else Search.IF_UNSCANNED
        starts = {a: non_torch[a].address if a in non_torch else a for a in (*non_torch, *pageable)}
        tensors = self._index.find_non_torch(starts, search)
        self._retain(tensors.values())
        for allocation in {non_torch[address] for address in non_torch if address not in tensors}:
            self._use_unretained(DriverMemory.of(allocation))
        aliased = (a for a in non_torch if a in tensors and not tensors[a].is_owner)
        self._traced.uses.update(DriverMemory.of(non_torch[address]) for address in aliased)
        self._traced.unattributed += (
            f"memory at {address:#x} that the driver does not know, in memcpy"
            for address in pageable
            if address not in tensors
        )

    def _retain(self, refs: Iterable[StorageRef]) -> None:
        self._traced.uses.update(map(Retained, keepalive.retain(self._scope, self._record, refs)))

    def _use_unretained(self, buffer: BufferRef) -> None:
        self._traced.uses.add(buffer)
        self._traced.unattributed.append(buffer.describe(CheckCache()))

    def _use_free(self, address: int, block: Block, blocks: Blocks) -> None:
        """Count a word in free memory only if it is a sure pointer, and not a tensor's end."""
        is_pointer = self._backend.nodes.source_of(address, 1).is_certain
        previous = blocks.at(address - 1)
        is_end = previous is not None and previous.is_active
        is_operand = address in self._backend.nodes.operands
        if is_operand or (is_pointer and not is_end):
            is_placeholder = not is_operand and block.pool == DEFAULT_POOL
            self._traced.uses.add(TorchBlock(block._replace(address=address), is_placeholder))

    def _retain_pool(self, block: Block) -> bool:
        """Retain another graph's pool, where cuBLAS may have put the scratch for this stream."""
        key = scope, pool = self._scope, block.pool
        if pool in self._backend.other_pools:  # torch keeps it for as long as the graph
            self._traced.borrowed.add(pool)
            return True
        with keepalive.lock:
            if (kept := keepalive.find(key)) is None:
                release = _is_graph_pool(pool) and _torch_compat.retain_pool(block.device, pool)
                if not release:
                    return False
                info = ResourceInfo(
                    keepalive.RETAINED, f"pool {pool}", bytes_in([pool]), scope.name
                )
                kept = keepalive.KeepAlive(key, info, scope, release)
            kept.retain_for(self._record)
        self._traced.borrowed.add(pool)
        return True


def protect_shared_blocks(going: Collection[object]) -> Callable[[], None]:
    """Return what allocates again the other graphs' blocks that a reset of ``going`` frees.

    From torch 2.12, resetting a graph frees cuBLAS's scratch for its stream, whoever shares it.
    """
    survivors = [other for other in references.live() if other.record not in going]
    now = CheckCache()
    shared = {t for other in survivors for t in other.uses if isinstance(t, TorchBlock)}
    intact = [t for t in shared if t.block.pool == DEFAULT_POOL and not t.fault(now)]

    def take_back() -> None:
        later = CheckCache()
        for buffer in intact:
            if buffer.fault(later) and (storages := allocator.take_back(buffer.block)):
                for other in survivors:
                    if buffer in other.uses:
                        other.uses.remove(buffer)
                        _retain_block(other, buffer, storages)

    return take_back


def bytes_in(pools: Collection[Pool]) -> int:
    return sum(block.size for pool in pools for block in Blocks(pool).all)


def _retain_block(
    user: GraphReferences, buffer: TorchBlock, storages: list[torch.UntypedStorage]
) -> None:
    key, blocks = (user.scope, buffer), list(storages)
    nbytes = sum(storage.nbytes() for storage in blocks)
    info = ResourceInfo(keepalive.RETAINED, buffer.describe(CheckCache()), nbytes, user.scope.name)
    with keepalive.lock:
        kept = keepalive.find(key) or keepalive.KeepAlive(key, info, user.scope, blocks.clear)
        kept.entry.outlasts_checkpoints = True
        kept.retain_for(user.record)


def _unshare(pool: Pool) -> None:
    _shared_pools[pool] -= 1
    if not _shared_pools[pool]:
        del _shared_pools[pool]


def _is_graph_pool(pool: Pool) -> bool:
    """Return whether graphs use this pool. If a graph made it, its id's first number is set."""
    if pool == DEFAULT_POOL:
        return False
    return bool(pool[0]) or pool in _shared_pools


def _is_pooled(address: int) -> bool:
    block = Blocks().at(address)
    return block is not None and _is_graph_pool(block.pool)


def _source_of(nodes: GraphNodes, buffer: BufferRef) -> tuple[str, bool]:
    if buffer.nbytes:
        return nodes.source_of(buffer.address, buffer.nbytes)
    # It was free all along, so a kernel may have been given it as a placeholder.
    return nodes.source_of(buffer.address, 1).kernel, buffer.address in nodes.operands
