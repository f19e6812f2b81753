"""One GPU as a `graphlife.core.device.Device`."""

import contextlib
import gc
from collections.abc import Callable

import torch

from graphlife.core.deadline import Deadline, in_background
from graphlife.core.errors import DeadlineExceeded, GraphlifeError
from graphlife.core.owner import Owner
from graphlife.devices.cuda import foreign, repair
from graphlife.devices.cuda.driver import context, cu
from graphlife.devices.cuda.memory import IpcRegion, MappedMailbox
from graphlife.devices.cuda.recording import OwnRecording, empty_caches
from graphlife.devices.cuda.streams import CaptureStreams


class CudaDevice:
    # A smaller allocation shares its block with others, and a peer would map and pin them all.
    granularity = 2 << 20

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.name = torch.device("cuda", index)
        self._index = index
        self._streams = CaptureStreams(index)

    def recording(self, owner: Owner, pool: object) -> OwnRecording:
        return OwnRecording(self._index, self._streams, owner.serial, pool)

    def is_capturing(self) -> bool:
        with context(self._index):
            status, capture = cu.cuStreamIsCapturing(self.stream())
        # A lost context captures nothing; the wait for the device reports it.
        idle = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(status == cu.CUresult.CUDA_SUCCESS and capture != idle)

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return foreign.watching()

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def follow(self, stream: int) -> None:
        earlier = (
            torch.cuda.ExternalStream(stream, device=self._index)
            if stream
            else torch.cuda.default_stream(self._index)
        )
        torch.cuda.current_stream(self._index).wait_stream(earlier)

    def synchronize(self, deadline: Deadline) -> None:
        def wait() -> cu.CUresult:
            with context(self._index):
                return cu.cuCtxSynchronize()[0]

        if not deadline.wait(waiting := in_background(wait)):
            raise DeadlineExceeded(
                f"{self.name} is still busy after {deadline.seconds:g} s. Look for a collective "
                "that a peer never joined; if the work is only slow, raise the timeout."
            )
        status = waiting.result()
        if "STREAM_CAPTURE" in status.name:
            raise GraphlifeError(
                f"cannot wait for {self.name} while another thread captures a graph on it. "
                "CUDA allows one capture at a time in a process: take turns."
            )
        if status != cu.CUresult.CUDA_SUCCESS:
            raise repair.lost(self._index, status.name)

    def collect_garbage(self) -> None:
        """A full pass takes five times as long as looking for a graph that it could find dead."""
        gc.collect(2 if foreign.any_exists() else 1)

    def reclaim(self) -> None:
        empty_caches()

    def save_random_state(self) -> Callable[[], None]:
        generators = (torch.default_generator, torch.cuda.default_generators[self._index])
        states = [generator.get_state() for generator in generators]

        def restore() -> None:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

        return restore

    def save_stream(self) -> Callable[[], None]:
        stream, device = torch.cuda.current_stream(self._index), torch.cuda.current_device()

        def restore() -> None:
            torch.cuda.set_stream(stream)
            torch.cuda.set_device(device)

        return restore

    def export(self, nbytes: int, deadline: Deadline) -> IpcRegion:
        return IpcRegion.create(self._index, nbytes, deadline)

    def attach(self, handle: str) -> IpcRegion:
        return IpcRegion.open(self._index, handle)

    def mailbox(self) -> MappedMailbox:
        return MappedMailbox(self._index)
