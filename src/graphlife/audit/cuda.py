"""Traces a CUDA graph: from the words in its nodes to allocations, and from those to tensors."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Protocol, cast

import attrs
import torch

from graphlife.audit import census, footprint
from graphlife.audit.cuda_targets import DriverMemory, TorchBlock
from graphlife.audit.footprint import Footprint
from graphlife.audit.targets import Moment, Pinned, Target, Traced
from graphlife.core.capture import Capture
from graphlife.core.ledger import ResourceInfo
from graphlife.core.owner import Owner
from graphlife.devices.cuda import allocator, memory, native
from graphlife.devices.cuda.allocator import DEFAULT_POOL, Block, Blocks, Pool
from graphlife.devices.cuda.inspection import Reading, read_capture
from graphlife.devices.storages import Sighting
from graphlife.resources import holds

_ALIGNMENT = 256  # of every allocation


@attrs.frozen
class _Misses:
    """What one transaction has asked about in vain, and does not ask about again.

    Attributes:
        tensorless: Memory for which the whole heap has been searched.
        padding: Words that the driver does not know, and at which no allocation can start.
    """

    tensorless: set[Hashable] = attrs.Factory(set)
    padding: set[int] = attrs.Factory(set)


_misses: weakref.WeakKeyDictionary[Owner, _Misses] = weakref.WeakKeyDictionary()


class _CudaRecording(Protocol):
    stream: torch.cuda.Stream
    pool: Pool | None
    """Of a graph that has a pool to itself, known only once the capture has ended."""


class Trace:
    """Starts with the capture, so that a tensor which is dropped during it can still be pinned."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._recording = cast(_CudaRecording, capture.recording)
        self._reading = Reading()
        self._traced = Traced()
        self._before = Blocks()
        *_, root = capture.owner.lineage()
        is_first = root not in _misses
        self._misses = _misses.setdefault(root, _Misses())

        pool = self._recording.pool
        outside = [block for block in self._before.all if block.is_active and block.pool != pool]
        self._tensors = self._find(outside, _owner_of, search=is_first)
        # Holding them costs no memory, since a capture allocates only from its own pool.
        self._held = [seen.reference() for seen in self._tensors.values()]
        native.clear_stack()

    def read(self) -> None:
        self._reading = read_capture(self._recording.stream.cuda_stream)

    def settle(self) -> Traced:
        traced, pool = self._traced, self._recording.pool
        traced.nodes, traced.gaps, traced.pools = self._reading.nodes, self._reading.gaps, {pool}
        if not allocator.is_readable():
            traced.gaps.add("this allocator backend does not list its blocks")
        own = Blocks(pool)
        traced.outputs = self._outputs(own)
        traced.witness = functools.partial(_witness, self._reading)

        blocks: dict[Block, None] = {}
        others = []
        for address in sorted(self._reading.addresses() - self._misses.padding):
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
        inside = (seen for seen in census.scan_young(0) if own.at(seen.address))
        return [s for s in inside if not ((old := self._before.at(s.address)) and old.is_active)]

    def _find(
        self,
        wanted: Collection[Any],
        look_up: Callable[[Any], Sighting | None],
        *,
        search: bool = True,
        on_host: bool = False,
    ) -> dict[Any, Sighting]:
        found = {key: look_up(key) for key in wanted}
        scans: list[Callable[[], object]] = [lambda: census.scan_young(0, 1)]
        if search:
            scans.append(lambda: census.scan_all(on_host=on_host))
        for scan in scans:
            missing = [key for key, seen in found.items() if seen is None]
            if not self._misses.tensorless.issuperset(missing):
                scan()
                found.update((key, look_up(key)) for key in missing)
        if search:
            self._misses.tensorless.update(key for key, seen in found.items() if seen is None)
        return {key: seen for key, seen in found.items() if seen is not None}

    def _attribute_blocks(self, blocks: list[Block]) -> None:
        tensors = self._tensors | self._find(set(blocks) - self._tensors.keys(), _owner_of)
        self._pin(tensors[block] for block in blocks if block in tensors)
        for block in blocks:
            if block not in tensors and not self._keep_pool(block):
                self._use_unpinned(TorchBlock(block))

    def _attribute_others(self, addresses: list[int]) -> list[Block]:
        """Deal with what was in no used block at the start. Returns the blocks made since."""
        known = memory.allocations(addresses)
        unknown = set(addresses) - known.keys()
        pageable = sorted(unknown & self._reading.operands.keys())
        self._misses.padding.update(a for a in unknown.difference(pageable) if a % _ALIGNMENT)
        now = Blocks() if known else self._before
        blocks: dict[Block, None] = {}
        foreign = []
        for address in known:
            if (block := now.at(address)) is None:
                foreign.append(address)
            elif block.is_active:
                if address < block.address + block.requested:
                    blocks[block] = None
            elif not self._keep_pool(block):
                self._use_free(address, block)

        tensors = self._find([*foreign, *pageable], census.around, on_host=True)
        self._pin(tensors.values())
        for allocation in {known[address] for address in foreign if address not in tensors}:
            self._use_unpinned(DriverMemory(allocation))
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
                is_a_graphs = pool[0] or any(pool in other.pools for other in footprint.live())
                if not is_a_graphs or not (let_go := allocator.keep_pool(block.device, pool)):
                    return False
                info = ResourceInfo(holds.PINNED, f"pool {pool}", bytes_in([pool]), key[0].name)
                hold = holds.Hold(key, info, capture.owner, let_go)
            hold.serve(capture.graph, capture.on_end)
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
        hold.serve(user.graph, user.on_end)


def _owner_of(block: Block) -> Sighting | None:
    seen = census.at(block.address)
    return seen if seen is not None and seen.is_owner else None


def _witness(reading: Reading, target: Target) -> tuple[str, bool]:
    if target.nbytes:
        return reading.witness(target.address, target.nbytes)
    # It was free all along, so a kernel may have been given it as a placeholder.
    return reading.witness(target.address, 1).kernel, target.address in reading.operands
