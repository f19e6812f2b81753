"""The end of an NCCL group stalls."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ENDS,
    SHORT,
    await_both_devices,
    backend_for,
    capture_sum,
    communicator,
    kinds,
    logged,
    part,
    python,
    session,
    wait_for,
)
from stalling import StandIn, stuck_beyond_rescue

from graphlife import (
    CaptureSession,
    ChannelBroken,
    GraphlifeError,
    StaleGraph,
    Workspace,
    configure_logging,
    current_session,
    shutdown,
)
from graphlife.adapters import Engine, Natives, Settings
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice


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
def test_shutdown_aborts_the_idle_groups_of_a_peer_that_hangs(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, dist.new_group(), freed_by=me.group)
            stand_in.stall("own collective", of=me.group)
            shutdown(timeout=1)
            assert sorted(stand_in.calls) == ["abort 0", "abort 1"]

    reasons = [event["message"] for event in logged(tmp_path, "group.aborted")]
    assert ["a collective on group '0'" in reason for reason in reasons] == [True, True]


@pytest.mark.cpu
def test_a_shutdown_on_a_busy_device_keeps_nothing_of_its_callers(run):
    @run()
    def _(me):
        errors = [DeadlineExceeded]

        def wait_in_vain_once(device, deadline):
            if errors:
                raise errors.pop()("busy")

        def end(tensor):
            shutdown(timeout=1)
            return weakref.ref(tensor)

        with session(me) as boot:
            boot.defer("undo", lambda: None)
        gc.disable()
        with mock.patch.object(CpuDevice, "synchronize", wait_in_vain_once):
            tensor = end(part(me))
        assert tensor() is None and not errors


def test_an_engine_closes_beside_an_abort_that_has_not_ended(run, device, tmp_path):
    """That abort holds the group's lock, and waits for the graphs that the engine will release."""

    @run(2, backend=backend_for(device), timeout=100)
    def _(me):
        configure_logging(tmp_path)
        second = dist.new_group()
        engine = Engine(Settings(timeout=SHORT), me.device, Natives(list, print))
        with contextlib.ExitStack() as stack:
            stand_in = device == "cpu" and StandIn(stack, second)
            with engine.transaction("boot", me.group, me.group):
                capture_sum(me, boot := current_session())
            dist.all_reduce(part(me), group=second)
            await_both_devices(me, tmp_path)
            boot._owner.timeout = 1
            with stuck_beyond_rescue(stand_in):
                with pytest.raises(GraphlifeError, match="still waits"):
                    dist.destroy_process_group(second)
                engine.close()
            shutdown(timeout=30)

    assert (
        len(logged(tmp_path, "group.aborted")) == len(logged(tmp_path, "adapter.unreleased")) == 1
    )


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
