"""The end of a group stalls. A hung device gets a recovery; what fails beyond that, an error."""

import contextlib
import gc
import signal
import threading
import time
import weakref
from unittest import mock

import pytest
import torch.distributed as dist

from graphlife import GraphlifeError, StaleGraph, configure_logging, shutdown
from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice
from graphlife.testing import inject
from tests.support.helpers import (
    ENDS,
    SHORT,
    SLACK,
    await_both_devices,
    backend_for,
    capture_foreign,
    capture_sum,
    communicator,
    ctrl_c,
    logged,
    part,
    python,
    session,
    wait_for,
)
from tests.support.stalling import StandIn, stuck_beyond_rescue

EVERY_END = {**ENDS, "shutdown": lambda: shutdown(timeout=1)}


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
                    stand_in.stall()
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
def test_a_device_that_stays_busy_aborts_the_other_groups_and_ends_none_twice(run, tmp_path):
    """torch lists every group until it has destroyed the last."""

    @run()
    def _(me):
        configure_logging(tmp_path)
        _, last = dist.new_group(), dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, freed_by=me.group)
            with session(me, timeout=1) as boot:
                graph, _ = capture_sum(me, boot)
            last.shutdown()
            stand_in.stall()
            dist.destroy_process_group()
            assert sorted(stand_in.calls) == ["abort 0", "abort 1", "destroy 2"]
            with pytest.raises(StaleGraph):
                graph.replay()
            boot.close()

    assert len(logged(tmp_path, "group.aborted")) == 2


@pytest.mark.cpu
def test_a_running_capture_is_not_spoilt_by_a_wait_for_the_device(run):
    @run()
    def _(me):
        second = dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack)
            with session(me, timeout=1) as boot:
                capture_sum(me, boot)
                with boot.capture("a"):
                    stand_in.stall()
                    dist.destroy_process_group(second)
                    stand_in.is_free.set()
            assert stand_in.calls == ["destroy 1"]
            boot.close()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["nccl", "nccl-lazy"])
def test_shutdown_aborts_a_stuck_collective_although_no_session_is_left(run, backend, tmp_path):
    """It waits on the last of the communicators, whose abort the others' must not hold up."""
    if backend == "nccl-lazy" and not hasattr(dist, "ProcessGroupNCCLLazy"):
        pytest.skip("needs torch 2.14")

    @run(2, backend=backend)
    def _(me):
        configure_logging(tmp_path)
        second, x = dist.new_group(), part(me)

        def communicate():
            if backend == "nccl":
                dist.all_reduce(x, group=second)
            else:  # on a communicator of just this pair
                (dist.send if me.rank else dist.recv)(x, 1 - me.rank, group=second)

        communicate()
        await_both_devices(me, tmp_path)
        if me.rank == 1:
            wait_for(tmp_path / "ended")
            return
        communicate()
        shutdown(timeout=SHORT)
        assert not dist.is_initialized() and part(me).isfinite().all()
        (tmp_path / "ended").touch()

    assert len(logged(tmp_path, "group.aborted")) == 2


@pytest.mark.cpu
def test_a_destroy_is_remembered_after_ctrl_c(run):
    @run()
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        second = dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, second)
            with session(me) as boot:
                capture_sum(me, boot)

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


def assert_that_only_a_restart_is_left(cause, first):
    world = dist.group.WORLD
    with pytest.raises(GraphlifeError, match=rf"^\[rank \d\] .*{cause}.*restart the process"):
        EVERY_END[first]()
    for again in (ENDS["destroy"], world.abort, EVERY_END["shutdown"]):
        with pytest.raises(GraphlifeError, match=rf"{cause}.*restart the process"):
            again()


@pytest.mark.parametrize("end", EVERY_END)
def test_a_device_that_no_abort_frees_asks_for_a_restart(run, device, end, tmp_path):
    @run(2, backend=backend_for(device), leaks=True)
    def _(me):
        configure_logging(tmp_path)
        with contextlib.ExitStack() as stack:
            stand_in = device == "cpu" and StandIn(stack)
            with session(me) as boot:
                graph, _ = capture_sum(me, boot)
            await_both_devices(me, tmp_path)
            boot._scope.timeout = 1
            with stuck_beyond_rescue(stand_in):
                assert_that_only_a_restart_is_left("could not be released", end)
                with pytest.raises(StaleGraph):
                    graph.replay()

    assert len(logged(tmp_path, "group.unended")) == 1


@pytest.mark.parametrize("end", ["destroy", "shutdown"])
def test_a_graph_that_we_never_saw_asks_for_a_restart(run, device, end, tmp_path):
    @run(2, backend=backend_for(device), leaks=True)
    def _(me):
        second, x = dist.new_group(), part(me)
        dist.all_reduce(x, group=second)
        with contextlib.ExitStack() as stack:
            if not (stand_in := device == "cpu" and StandIn(stack, second)):
                unseen, _ = capture_foreign(lambda: dist.all_reduce(x, group=second))
                stack.callback(unseen.reset)
            with session(me) as boot:
                capture_sum(me, boot)
            await_both_devices(me, tmp_path)
            boot._scope.timeout = 1
            began = time.monotonic()
            assert_that_only_a_restart_is_left("made outside any CaptureSession", end)
            assert time.monotonic() - began < SHORT + SLACK
            assert not stand_in or stand_in.calls == ["destroy 1"]


@pytest.mark.cpu
def test_an_end_that_raises_asks_for_a_restart(run):
    @run()
    def _(me):
        with inject("shutdown.groups"):
            assert_that_only_a_restart_is_left("failed with .*injected", "shutdown")


UNFINISHED = """
import sys, time
import torch, torch.distributed as dist
import graphlife
from graphlife.nccl import groups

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
    assert "restart the process" in done.stdout and "Traceback" not in done.stderr
