"""Traces a CUDA graph: from the words in its nodes to allocations, and from those to tensors."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Protocol, cast

import torch

from graphlife.audit import census
from graphlife.audit.cuda_contents import losses
from graphlife.audit.cuda_slumber import Slumber
from graphlife.audit.cuda_survey import Survey, owner_of
from graphlife.audit.cuda_targets import DriverMemory, TorchBlock
from graphlife.audit.footprint import Footprint
from graphlife.audit.targets import Moment, Pinned, Target, Traced
from graphlife.core.capture import Capture
from graphlife.core.ledger import ResourceInfo
from graphlife.devices.cuda import allocator, memory, native
from graphlife.devices.cuda.allocator import DEFAULT_POOL, Block, Blocks, Pool
from graphlife.devices.cuda.inspection import Reading, read_capture
from graphlife.devices.storages import Sighting
from graphlife.resources import holds

__all__ = ["Slumber", "Trace", "bytes_in", "guard", "losses"]

_ALIGNMENT = 256  # of every allocation

_shared_pools: set[Pool] = set()
"""Those that were passed to a capture, as opposed to a ``MemPool`` for tensors alone."""


class _CudaRecording(Protocol):
    stream: torch.cuda.Stream
    nbytes: int
    pool: Pool | None
    """Of a graph that has a pool to itself, known only once the capture has ended."""


class Trace:
    """Starts with the capture, so that a tensor which is dropped during it can still be pinned."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._recording = cast(_CudaRecording, capture.recording)
        self._reading = Reading()
        self._traced = Traced()
        self._survey = Survey.of(capture.owner)
        pool = self._recording.pool
        self._pool_before = Blocks(pool) if pool else None
        own = [b for b in self._pool_before.all if b.is_active] if self._pool_before else []
        _shared_pools.update([pool] if pool else [])
        self._older = {block.address for block in own}
        # Holding them costs no memory, since a capture allocates only from its own pool.
        self._held = self._survey.refresh(capture.owner.device.name.index, pool, own)
        self._before = self._survey.blocks
        native.clear_stack()

    def read(self) -> None:
        self._reading = read_capture(self._recording.stream.cuda_stream)
        self._capture.nccl_words = self._reading.nccl_words()

    def settle(self) -> Traced:
        traced, pool = self._traced, self._recording.pool
        traced.nodes, traced.gaps, traced.pools = self._reading.nodes, self._reading.gaps, {pool}
        if not allocator.is_readable():
            traced.gaps.add("this allocator backend does not list its blocks")
        # Only its extent matters here, and most graphs fit into what a shared pool already has.
        own = Blocks(pool) if self._recording.nbytes or not self._pool_before else self._pool_before
        traced.outputs = self._outputs(own)
        traced.witness = functools.partial(_witness, self._reading)

        blocks: dict[Block, None] = {}
        others = []
        for address in sorted(self._reading.addresses() - self._survey.padding):
            block = self._before.at(address)
            if block is not None and block.is_active and block.pool != pool:
                if address < block.address + block.requested:
                    blocks[block] = None
            elif own.at(address) is None and address not in memory.OURS:
                others.append(address)
        self._attribute_blocks([*blocks, *self._attribute_others(others)])
        return traced

    def abandon(self) -> Traced:
        now, pool = Blocks(), self._recording.pool
        new = {block.pool for block in now.all} - {block.pool for block in self._before.all}
        pools = {pool} if pool else new - {DEFAULT_POOL}
        outputs = [seen for each in pools for seen in self._outputs(Blocks(each))]
        return Traced(outputs=outputs, pools=pools)

    def _outputs(self, own: Blocks) -> list[Sighting]:
        """The collector has been off, so all that the capture made is in its first generation."""
        young = census.scan_young(0)
        return [seen for seen in young if own.at(seen.address) and seen.address not in self._older]

    def _attribute_blocks(self, blocks: list[Block]) -> None:
        known = self._survey.tensors
        tensors = {block: known[block] for block in blocks if block in known}
        tensors |= self._survey.find([block for block in blocks if block not in known], owner_of)
        self._pin(tensors.values())
        for block in blocks:
            if block in tensors and _is_a_graphs(block.pool):
                self._traced.pooled.add(block.address)
            elif block not in tensors and not self._keep_pool(block):
                self._use_unpinned(TorchBlock(block))

    def _attribute_others(self, addresses: list[int]) -> list[Block]:
        """Deal with what was in no used block at the start. Returns the blocks made since."""
        known = memory.allocations(addresses)
        unknown = set(addresses) - known.keys()
        pageable = sorted(unknown & self._reading.operands.keys())
        self._survey.padding.update(a for a in unknown.difference(pageable) if a % _ALIGNMENT)
        now = Blocks() if known else self._before
        blocks: dict[Block, None] = {}
        foreign = []
        for address in known:
            if (block := now.at(address)) is None:
                foreign.append(address)
            elif block.pool == self._recording.pool:  # it grew by no more than was freed meanwhile
                continue
            elif block.is_active:
                if address < block.address + block.requested:
                    blocks[block] = None
            elif not self._keep_pool(block):
                self._use_free(address, block)

        tensors = self._survey.find([*foreign, *pageable], census.around, on_host=True)
        self._pin(tensors.values())
        for allocation in {known[address] for address in foreign if address not in tensors}:
            self._use_unpinned(DriverMemory.of(allocation))
        aliased = (a for a in foreign if a in tensors and not tensors[a].is_owner)
        self._traced.uses.update(DriverMemory.of(known[address]) for address in aliased)
        self._traced.unattributed += (
            f"memory at {address:#x} that the driver does not know, in memcpy"
            for address in pageable
            if address not in tensors
        )
        return list(blocks)

    def _pin(self, sightings: Iterable[Sighting]) -> None:
        self._traced.uses.update(map(Pinned, holds.pin(self._capture, sightings)))

    def _use_unpinned(self, target: Target) -> None:
        self._traced.uses.add(target)
        self._traced.unattributed.append(target.describe(Moment()))

    def _use_free(self, address: int, block: Block) -> None:
        """A word that points at free memory is usually padding, or marks the end of a tensor."""
        is_pointer = self._reading.witness(address, 1).is_certain
        previous = self._before.at(address - 1)
        is_end = previous is not None and previous.is_active
        if address in self._reading.operands or (is_pointer and not is_end):
            self._traced.uses.add(TorchBlock(block._replace(address=address)))

    def _keep_pool(self, block: Block) -> bool:
        """Keep another graph's pool, where cuBLAS may have put the scratch for this stream."""
        capture, pool = self._capture, block.pool
        key = capture.owner, pool
        with holds.lock:
            if (hold := holds.find(key)) is None:
                let_go = _is_a_graphs(pool) and allocator.keep_pool(block.device, pool)
                if not let_go:
                    return False
                info = ResourceInfo(holds.PINNED, f"pool {pool}", bytes_in([pool]), key[0].name)
                hold = holds.Hold(key, info, capture.owner, let_go)
            hold.serve(capture.graph, capture.on_end)
        self._traced.borrowed.add(pool)
        return True


def guard(survivors: list[Footprint]) -> Callable[[], None]:
    """Returns what takes back the blocks that resetting other graphs frees under these.

    From torch 2.12, resetting a graph frees cuBLAS's scratch for its stream, whoever shares it.
    """
    now = Moment()
    shared = {t for other in survivors for t in other.uses if isinstance(t, TorchBlock)}
    intact = [t for t in shared if t.block.pool == DEFAULT_POOL and not t.trouble(now)]

    def rescue() -> None:
        later = Moment()
        for target in intact:
            if target.trouble(later) and (storages := allocator.take_back(target.block)):
                for other in survivors:
                    if target in other.uses:
                        other.uses.remove(target)
                        _keep(other, target, storages)

    return rescue


def bytes_in(pools: Collection[Pool]) -> int:
    return sum(block.size for pool in pools for block in Blocks(pool).all)


def _keep(user: Footprint, target: TorchBlock, storages: list[torch.UntypedStorage]) -> None:
    key, kept = (user.owner, target), list(storages)
    nbytes = sum(storage.nbytes() for storage in kept)
    info = ResourceInfo(holds.PINNED, target.describe(Moment()), nbytes, user.owner.name)
    with holds.lock:
        hold = holds.find(key) or holds.Hold(key, info, user.owner, kept.clear)
        hold.entry.outlasts_checkpoints = True
        hold.serve(user.graph, user.on_end)


def _is_a_graphs(pool: Pool) -> bool:
    """torch numbers a pool in first place if a graph made it, and else in second."""
    if pool == DEFAULT_POOL:
        return False
    return bool(pool[0]) or pool in _shared_pools


def _witness(reading: Reading, target: Target) -> tuple[str, bool]:
    if target.nbytes:
        return reading.witness(target.address, target.nbytes)
    # It was free all along, so a kernel may have been given it as a placeholder.
    return reading.witness(target.address, 1).kernel, target.address in reading.operands
