"""Ways to stall a group's end. On the CPU, gloo groups are given NCCL's."""

import contextlib
import threading
from unittest import mock

import torch
import torch.distributed as dist

from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice
from graphlife.devices.cuda.driver import call, cu
from graphlife.resources import groups


class StandIn:
    """Until ``is_free`` is set, the end of ``slow`` waits, and so does whatever ``stall`` names."""

    def __init__(self, stack, slow, freed_by=None):
        self.calls, self.is_free, self._stack = [], threading.Event(), stack
        self.slow, self.do_aborts_wait = slow, False

        def destroy(group):
            self.calls.append(f"destroy {group.group_name}")
            if group is self.slow:
                self.is_free.wait(60)

        def abort(group):
            self.calls.append(f"abort {group.group_name}")
            if group is freed_by:
                self.is_free.set()
            if self.do_aborts_wait:
                self.is_free.wait(60)

        self._patch(dist.ProcessGroup, "shutdown", destroy)
        self._patch(dist.ProcessGroup, "abort", abort)
        self._patch(dist.ProcessGroup, "_wait_for_pending_works", lambda _: None)
        listed = dist.distributed_c10d._world.pg_map
        self._patch(groups, "nccl_backends", lambda: dict.fromkeys(listed))
        stack.callback(self.is_free.set)

    def stall(self, what="kernel", of=None):
        def wait(device, deadline):
            if not self.is_free.wait(60 if what == "driver" else deadline.remaining):
                raise DeadlineExceeded("busy")

        def drain(group):
            if of in (None, group):
                self.is_free.wait(60)

        self._patch(CpuDevice, "synchronize", wait)
        if what == "own collective":
            self._patch(dist.ProcessGroup, "_wait_for_pending_works", drain)

    def _patch(self, *args):
        self._stack.enter_context(mock.patch.object(*args))


@contextlib.contextmanager
def stuck_beyond_rescue(stand_in):
    """The device waits for something that no abort ends."""
    if stand_in:
        stand_in.stall("driver")
        stand_in.do_aborts_wait = True
        yield
        stand_in.is_free.set()
        return
    flag, stream = torch.zeros(1, dtype=torch.int32, pin_memory=True), torch.cuda.Stream()
    plain = flag.numpy()
    call(cu.cuStreamWaitValue32, stream.cuda_stream, flag.data_ptr(), 1, 0)
    try:
        yield
    finally:
        plain[0] = 1
        stream.synchronize()
