"""Ways to stall a group's end. Without a GPU, gloo groups are given NCCL's."""

import contextlib
import threading
from unittest import mock

import torch
import torch.distributed as dist

from graphlife import _torch_compat
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice
from graphlife.devices.cuda.driver import call, cu
from graphlife.nccl import groups


class StandIn:
    """Until ``is_free`` is set, the destroy of ``slow`` waits, and after `stall` the device."""

    def __init__(self, stack, slow=None, freed_by=None):
        self.calls, self.is_free, self._stack = [], threading.Event(), stack

        def destroy(group):
            self.calls.append(f"destroy {group.group_name}")
            if group is slow:
                self.is_free.wait(60)

        def abort(group):
            self.calls.append(f"abort {group.group_name}")
            if group is freed_by:
                self.is_free.set()

        self._patch(dist.ProcessGroup, "shutdown", destroy)
        self._patch(dist.ProcessGroup, "abort", abort)
        self._patch(groups, "nccl_backends", lambda: dict.fromkeys(_torch_compat.process_groups()))
        stack.callback(self.is_free.set)

    def stall(self):
        def wait(device, deadline):
            if not self.is_free.wait(deadline.remaining):
                raise DeadlineExceeded("busy")

        self._patch(CpuDevice, "synchronize", wait)

    def _patch(self, *args):
        self._stack.enter_context(mock.patch.object(*args))


@contextlib.contextmanager
def stuck_beyond_rescue(stand_in):
    """The device waits for something that no abort ends."""
    with contextlib.ExitStack() as stack:
        if stand_in:
            stand_in.stall()
        else:
            flag, stream = torch.zeros(1, dtype=torch.int32, pin_memory=True), torch.cuda.Stream()
            call(cu.cuStreamWaitValue32, stream.cuda_stream, flag.data_ptr(), 1, 0)
            stack.callback(stream.synchronize)
            stack.callback(flag.numpy().fill, 1)
        yield
