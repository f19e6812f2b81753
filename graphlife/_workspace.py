"""``Workspace``: scratch memory that can grow while graphs still point at its old buffers."""

import functools
import math
import operator
import weakref
from collections.abc import Hashable, Sequence

import torch

from graphlife.core import dropped, events, keepalive
from graphlife.core.capture import locate
from graphlife.core.errors import UsageError, checked_name
from graphlife.core.interrupts import shielded
from graphlife.core.keepalive import RetainedStorage
from graphlife.core.ledger import ResourceInfo, closers
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef
from graphlife.devices.selection import DeviceLike, resolve


class _Lane:
    """The buffers of one session or stream. Calls get the newest; graphs retain older ones."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.generations: list[RetainedStorage] = []
        self.growths = 0


class Workspace:
    """Scratch memory with a separate buffer (lane) for each session, and each stream outside one.

    Args:
        name: What the ledger and errors call it.
        device: By default the current GPU, else the CPU.
    """

    def __init__(self, name: str, *, device: DeviceLike | None = None) -> None:
        self._name = checked_name(name, "the name of a Workspace")
        self._device = resolve(device, f"Workspace {name!r}")
        self._lanes: dict[Hashable, _Lane] = {}
        self._is_closed = False
        closers[self] = Workspace.close
        weakref.finalize(self, _warn_if_unclosed, name, self._lanes)

    def get(self, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialised, contiguous tensor at the start of the current lane.

        Every call in a lane returns the same memory, until one asks for more than it has.
        """
        sizes, nbytes = self._validate(shape, dtype)
        scope, capture = locate(self._device, f"workspace {self._name!r}", "its memory")
        tensor = torch.empty(0, dtype=dtype, device=self._device.name)
        if not nbytes:
            return tensor.view(sizes)
        key = self._device.stream() if scope is None else scope
        with keepalive.lock:
            generation = self._current(key)
            if generation is None or generation.seen.nbytes < nbytes:
                generation = self._grow(key, scope, nbytes)
            if capture is not None:
                generation.retain_for(capture)
            tensor.set_(generation.storage, 0, sizes)  # type: ignore[call-overload]
        if capture is None:
            self._device.record_stream(tensor)
        return tensor

    @shielded
    def close(self) -> None:
        """Free every lane. Memory that a graph points at is freed with that graph. Repeatable."""
        with keepalive.lock:
            self._is_closed = True
            for lane in list(self._lanes.values()):
                for generation in list(lane.generations):
                    generation.release(lane)

    def __repr__(self) -> str:
        return f"<Workspace {self._name!r} on {self._device.name}, {len(self._lanes)} lanes>"

    def _validate(self, shape: int | Sequence[int], dtype: torch.dtype) -> tuple[list[int], int]:
        what = f"workspace {self._name!r}"
        if self._is_closed:
            raise UsageError(f"{what} is closed. Make a new Workspace.")
        if not isinstance(dtype, torch.dtype):
            raise UsageError(f"the dtype asked of {what} is {dtype!r}. Pass a torch.dtype.")
        bad_shape = f"the shape asked of {what} is {shape!r}. Pass ints that are 0 or more."
        try:
            sizes = [*map(operator.index, shape if isinstance(shape, Sequence) else [shape])]
        except TypeError:
            raise UsageError(bad_shape) from None
        if any(size < 0 for size in sizes):
            raise UsageError(bad_shape)
        nbytes = math.prod(sizes) * dtype.itemsize
        if max([nbytes, *sizes]) > self._device.capacity:
            raise UsageError(
                f"{dtype}{sizes} was asked of {what}, but {self._device.name} has only "
                f"{self._device.capacity} bytes in all. Ask for less."
            )
        return sizes, nbytes

    def _current(self, key: Hashable) -> RetainedStorage | None:
        lane = self._lanes.get(key)
        return None if lane is None else lane.generations[-1]

    @shielded
    def _grow(self, key: Hashable, scope: Scope | None, nbytes: int) -> RetainedStorage:
        try:
            storage = self._device.allocate(nbytes)
        except RuntimeError as error:
            error.add_note(f"It was raised while workspace {self._name!r} grew to {nbytes} bytes.")
            raise
        outgrown = self._current(key)
        path = f"{self._name}/eager" if scope is None else scope.name
        lane = self._lanes.setdefault(key, _Lane(path))
        info = ResourceInfo(keepalive.WORKSPACE, f"{self._name}#{lane.growths}", nbytes, lane.path)
        generation = RetainedStorage(StorageRef.of(storage), info, scope)
        generation.entry.on_close.append(functools.partial(_forget, self._lanes, key, generation))
        generation.acquire(lane)
        lane.generations.append(generation)
        lane.growths += 1
        if outgrown is not None:
            outgrown.release(lane)
        return generation


def _forget(lanes: dict[Hashable, _Lane], key: Hashable, generation: RetainedStorage) -> None:
    lanes[key].generations.remove(generation)
    if not lanes[key].generations:
        del lanes[key]


def _warn_if_unclosed(name: str, lanes: dict[Hashable, _Lane]) -> None:
    if eager := [lane for key, lane in lanes.items() if not isinstance(key, Scope)]:
        events.info("session.dropped", session=eager[0].path)
        message = f"Workspace {name!r} was dropped with memory, which stays allocated."
        dropped.warn_once("Workspace", f"{message} Call close().")
