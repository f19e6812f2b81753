"""The end of an NCCL group stalls. On the CPU, gloo groups are given NCCL's ways of stalling."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ENDS,
    SHORT,
    await_both_devices,
    backend_for,
    capture_foreign,
    capture_sum,
    communicator,
    ctrl_c,
    kinds,
    logged,
    part,
    python,
    session,
    wait_for,
)

from graphlife import (
    CaptureSession,
    ChannelBroken,
    GraphlifeError,
    StaleGraph,
    Workspace,
    configure_logging,
    shutdown,
)
from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice
from graphlife.devices.cuda.driver import call, cu
from graphlife.resources import groups


class StandIn:
    """Until ``is_free`` is set, the end of ``slow`` waits, and so does whatever ``stall`` names."""

    def __init__(self, stack, slow, freed_by=None):
        self.calls, self.is_free, self._stack = [], threading.Event(), stack
        self.do_aborts_wait = False

        def destroy(group):
            self.calls.append(f"destroy {group.group_name}")
            if group is slow:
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

    def stall(self, what="kernel"):
        def wait(device, deadline):
            if not self.is_free.wait(60 if what == "driver" else deadline.remaining):
                raise DeadlineExceeded("busy")

        self._patch(CpuDevice, "synchronize", wait)
        if what == "own collective":
            self._patch(
                dist.ProcessGroup, "_wait_for_pending_works", lambda _: self.is_free.wait(60)
            )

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


def test_a_group_that_waits_in_its_own_collective_is_aborted_alone(run, device, tmp_path):
    @run(2, backend=backend_for(device))
    def _(me):
        configure_logging(tmp_path)
        second, reduce = dist.new_group(), communicator(me)
        with contextlib.ExitStack() as stack:
            stand_in = device == "cpu" and StandIn(stack, second, freed_by=second)
            with session(me, timeout=SHORT) as boot:
                reduce.warmup()
                graph, result = capture_sum(me, boot)
            dist.all_reduce(part(me), group=second)
            await_both_devices(me, tmp_path)
            if me.rank == 0:
                if stand_in:
                    stand_in.stall("own collective")
                else:
                    dist.all_reduce(part(me), group=second)
                dist.destroy_process_group(second)
                (tmp_path / "ended").touch()
            else:
                wait_for(tmp_path / "ended")
                ENDS["abort"](second)
            graph.replay()
            assert result.eq(2).all() and reduce.all_reduce(part(me)).isfinite().all()
            boot.close()
        reduce.close()

    aborted = [event["group"] for event in logged(tmp_path, "group.aborted")]
    assert aborted == ["group '1' of ranks [0, 1]"]


@pytest.mark.cpu
@pytest.mark.parametrize("obstacle", ["none", "capture", "peer", "kernel", "driver"])
def test_other_groups_are_aborted_only_if_a_kernel_holds_up_the_end(run, obstacle, tmp_path):
    is_stuck = obstacle in ("kernel", "driver")

    @run(2)
    def _(me):
        configure_logging(tmp_path)
        second = dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, None if obstacle == "none" else second, freed_by=me.group)
            with session(me, timeout=SHORT) as boot:
                kept = capture_sum(me, boot)
            await_both_devices(me, tmp_path)
            with contextlib.ExitStack() as scene:
                if obstacle == "capture":
                    later = scene.enter_context(CaptureSession("later"))
                    scene.enter_context(later.capture("a"))
                    stack.callback(later.close)
                    scene.callback(stand_in.is_free.set)
                if obstacle != "peer":
                    stand_in.stall(obstacle)
                if obstacle in ("capture", "peer"):
                    scene.enter_context(pytest.raises(GraphlifeError, match="on all its ranks"))
                dist.destroy_process_group(second)
            stand_in.is_free.set()
            assert list(boot.graphs.values()) == ([] if is_stuck else [kept[0]])
            if obstacle in ("capture", "peer"):
                dist.destroy_process_group(second)
            boot.close()

    aborted = [event["group"] for event in logged(tmp_path, "group.aborted")]
    assert aborted == ["group '0' of ranks [0, 1]"] * is_stuck
    assert len(logged(tmp_path, "group.ending")) == is_stuck


@pytest.mark.cpu
def test_a_group_that_was_destroyed_a_moment_ago_is_not_aborted(run, tmp_path):
    """torch lists every group until it has destroyed the last."""

    @run(2)
    def _(me):
        second, _ = dist.new_group(), dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, second, freed_by=me.group)
            with session(me, timeout=SHORT) as boot:
                capture_sum(me, boot)
            await_both_devices(me, tmp_path)
            stand_in.stall()
            dist.destroy_process_group()
            assert stand_in.calls == ["destroy 2", "destroy 1", "abort 0", "destroy 0"]
            boot.close()


@pytest.mark.cpu
@pytest.mark.parametrize("first", ["destroy", "shutdown"])
@pytest.mark.parametrize("then", ENDS)
def test_a_destroy_that_timed_out_is_only_waited_for_by_the_next_call(run, first, then, tmp_path):
    @run(2)
    def _(me):
        second, _ = dist.new_group(), dist.new_group()
        again = ENDS[then]
        with contextlib.ExitStack() as stack:
            stand_in, torchs = StandIn(stack, second), dict(vars(dist.ProcessGroup))
            with session(me, timeout=SHORT) as boot:
                capture_sum(me, boot)
            await_both_devices(me, tmp_path)
            with pytest.raises(GraphlifeError, match="has not ended"):
                dist.destroy_process_group() if first == "destroy" else shutdown(timeout=SHORT)
            boot.close()
            with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                again()
            stand_in.is_free.set()
            again()
            assert stand_in.calls == ["destroy 2", "destroy 1", f"{then} 0"]
            assert not dist.is_initialized() and vars(dist.ProcessGroup) == torchs


@pytest.mark.cuda
@pytest.mark.parametrize("first", ["destroy", "shutdown"])
@pytest.mark.parametrize("then", [*ENDS, "shutdown"])
def test_an_end_that_an_unseen_graph_holds_up_succeeds_after_its_reset(run, first, then, tmp_path):
    ends = {**ENDS, "shutdown": lambda: shutdown(timeout=SHORT)}

    @run(2, backend="nccl")
    def _(me):
        configure_logging(tmp_path)
        torchs, second, x = dict(vars(dist.ProcessGroup)), dist.new_group(), part(me)
        dist.all_reduce(x, group=second)
        unseen, _ = capture_foreign(lambda: dist.all_reduce(x, group=second))
        with session(me, timeout=SHORT) as boot:
            capture_sum(me, boot)
        await_both_devices(me, tmp_path)
        for end in first, then:
            with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                ends[end]()
        unseen.reset()
        ends[then]()
        boot.close()
        assert not dist.is_initialized() and vars(dist.ProcessGroup) == torchs
        assert part(me).isfinite().all()

    assert logged(tmp_path, "group.aborted") == []


@pytest.mark.cpu
@pytest.mark.parametrize("obstacle", ["kernel", "driver"])
def test_a_device_that_no_abort_frees_makes_an_error_and_no_hang(run, obstacle, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        second, reduce = dist.new_group(), communicator(me)
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, second)
            with session(me, timeout=SHORT) as boot:
                graph, _ = capture_sum(me, boot)
            reduce.all_reduce(part(me))
            await_both_devices(me, tmp_path)
            stand_in.stall(obstacle)
            with pytest.raises(GraphlifeError, match="although every other NCCL group"):
                dist.destroy_process_group(second)
            with pytest.raises(StaleGraph):
                graph.replay()
            with pytest.raises(ChannelBroken):
                reduce.all_reduce(part(me))
            stand_in.is_free.set()
            dist.destroy_process_group(second)
            boot.close()
        reduce.close()

    (event,) = logged(tmp_path, "device.stuck")
    assert event["level"] == "warning" and len(event["serials"]) == 1


@pytest.mark.parametrize("end", [*ENDS, "shutdown"])
@pytest.mark.parametrize("is_held", [True, False], ids=["held", "eager"])
def test_a_driver_that_answers_no_more_holds_up_no_release(run, device, end, is_held, tmp_path):
    @run(2, backend=backend_for(device), timeout=100)
    def _(me):
        second, reduce, scratch = dist.new_group(), communicator(me), Workspace("w", device=device)
        with contextlib.ExitStack() as stack:
            stand_in = device == "cpu" and StandIn(stack, second)
            with session(me) as boot:
                reduce.warmup()
                scratch.get(8, torch.uint8)
                graph, _ = capture_sum(me, boot, group=second if is_held else None)
            dist.all_reduce(part(me), group=second)
            await_both_devices(me, tmp_path)
            boot._owner.timeout = 1
            with stuck_beyond_rescue(stand_in):
                with pytest.raises(GraphlifeError, match=r"still (busy|waits)"):
                    shutdown(timeout=1) if end == "shutdown" else ENDS[end]()
                with pytest.raises(GraphlifeError, match="still busy after 1 s"):
                    boot.close()
                with pytest.raises(StaleGraph):
                    graph.replay()
                assert boot.state == "broken" and "graph" in kinds(boot.resources)
            shutdown(timeout=30)
        assert boot.state == "closed" and not dist.is_initialized()


@pytest.mark.cpu
def test_a_destroy_is_remembered_after_ctrl_c(run, tmp_path):
    @run(2)
    def _(me):
        second = dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, second)
            with session(me) as boot:
                capture_sum(me, boot)
            await_both_devices(me, tmp_path)

            def interrupt():
                Deadline(30).poll(lambda: bool(stand_in.calls))
                ctrl_c()
                time.sleep(0.3)  # for the main thread to run the handler
                stand_in.is_free.set()

            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                dist.destroy_process_group()
            boot.close()
            ENDS["abort"]()
            assert stand_in.calls == ["destroy 1", "abort 0"]


@pytest.mark.cpu
def test_a_shutdown_that_timed_out_can_be_repeated(run):
    @run(2)
    def _(me):
        with contextlib.ExitStack() as stack:
            stand_in, torchs = StandIn(stack, dist.new_group()), dict(vars(dist.ProcessGroup))
            with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                shutdown(timeout=SHORT)
            stand_in.is_free.set()
            shutdown(timeout=SHORT)
            assert stand_in.calls == ["destroy 1", "destroy 0"]
            assert not dist.is_initialized() and vars(dist.ProcessGroup) == torchs


def test_shutdown_aborts_a_stuck_collective_although_no_session_is_left(run, device, tmp_path):
    @run(2, backend=backend_for(device))
    def _(me):
        configure_logging(tmp_path)
        dist.all_reduce(part(me))
        await_both_devices(me, tmp_path)
        with contextlib.ExitStack() as stack:
            if me.rank == 1:
                wait_for(tmp_path / "ended")
                return
            if device == "cpu":
                StandIn(stack, me.group, freed_by=me.group).stall("own collective")
            else:
                dist.all_reduce(part(me))
            shutdown(timeout=SHORT)
        assert not dist.is_initialized() and part(me).isfinite().all()
        (tmp_path / "ended").touch()

    assert len(logged(tmp_path, "group.aborted")) == 1


UNFINISHED = """
import sys, time
import torch, torch.distributed as dist
import graphlife
from graphlife.resources import groups

dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=0, world_size=1)
groups.nccl_backends = lambda: {dist.group.WORLD: None}
dist.ProcessGroup.shutdown = lambda group: time.sleep(60)
with graphlife.CaptureSession("boot", device="cpu", timeout=1) as boot, boot.capture("sum"):
    dist.all_reduce(torch.ones(1))
try:
    dist.destroy_process_group()
except graphlife.GraphlifeError as error:
    print(error)
"""


@pytest.mark.cpu
def test_the_interpreter_exits_cleanly_beside_an_unfinished_destroy(tmp_path):
    done = python("-c", UNFINISHED, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "has not ended" in done.stdout and "Traceback" not in done.stderr
