"""The end of an NCCL group is tried again after it has failed."""

import contextlib
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist
from helpers import (
    ENDS,
    SHORT,
    await_both_devices,
    capture_foreign,
    capture_sum,
    ctrl_c,
    logged,
    part,
    session,
)
from stalling import StandIn

from graphlife import (
    CaptureSession,
    GraphlifeError,
    configure_logging,
    shutdown,
    watch,
)
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import resolve
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cpu.device import CpuDevice
from graphlife.resources import groups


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
def test_a_destroy_is_remembered_after_ctrl_c(run, tmp_path):
    @run(2)
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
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
@pytest.mark.parametrize("ranks", [(0, 1), (0,)], ids=["on all ranks", "on rank 0"])
def test_a_shutdown_that_timed_out_can_be_repeated(run, ranks):
    @run(2)
    def _(me):
        with contextlib.ExitStack() as stack:
            stand_in, torchs = StandIn(stack, dist.new_group()), dict(vars(dist.ProcessGroup))
            if me.rank in ranks:
                with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                    shutdown(timeout=SHORT)
            stand_in.is_free.set()
            shutdown(timeout=3600)  # which rank 0 must not spend on a peer that is gone
            assert stand_in.calls == ["destroy 1", "destroy 0"]
            assert not dist.is_initialized() and vars(dist.ProcessGroup) == torchs


@pytest.mark.cpu
def test_a_watch_does_not_make_a_repeated_shutdown_wait_for_peers_that_are_gone(run):
    @run(2)
    def _(me):
        with watch() as watching, contextlib.ExitStack() as stack:
            with mock.patch("graphlife.audit.watch.resolve", return_value=resolve("cpu", "a test")):
                watching._owner()  # as its first CUDA capture does
            stand_in = StandIn(stack, dist.new_group())
            if me.rank == 0:
                with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                    shutdown(timeout=SHORT)
            stand_in.is_free.set()
            shutdown(timeout=3600)
            assert not dist.is_initialized()


@pytest.mark.cpu
def test_a_repeated_end_has_deadlines_for_the_groups_that_were_left(run):
    @run()
    def _(me):
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, dist.new_group())
            stand_in.do_aborts_wait = True
            with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                shutdown(timeout=1)
            stand_in.is_free.set()
            stand_in.is_free.clear()
            with pytest.raises(GraphlifeError, match=r"group '0' .* has not ended"):
                ENDS["abort"]()
            with pytest.raises(GraphlifeError, match=r"group '0' .* has not ended"):
                ENDS["destroy"]()
            stand_in.is_free.set()
            ENDS["destroy"]()
            assert stand_in.calls == ["destroy 1", "abort 0"]


@pytest.mark.cpu
def test_a_failed_end_that_was_made_good_leaves_no_deadline_on_other_groups(run):
    @run()
    def _(me):
        second, torchs = dist.new_group(), dict(vars(dist.ProcessGroup))
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, second)
            with session(me, timeout=1) as boot:
                capture_sum(me, boot)
            with pytest.raises(GraphlifeError, match="has not ended"):
                dist.destroy_process_group(second)
            stand_in.is_free.set()
            dist.destroy_process_group(second)
            boot.close()
            stand_in.slow = me.group
            stand_in.is_free.clear()
            threading.Timer(2, stand_in.is_free.set).start()
            dist.destroy_process_group()
        assert vars(dist.ProcessGroup) == torchs


@pytest.mark.cpu
def test_an_end_that_fails_after_its_timeout_is_logged_and_keeps_the_deadlines(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        dist.new_group()
        peer_died = threading.Event()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, me.group)
            as_usual = dist.ProcessGroup.shutdown

            def destroy(group):
                if not peer_died.is_set() and peer_died.wait(60):
                    raise dist.DistBackendError("the peer is gone")
                as_usual(group)

            stack.enter_context(mock.patch.object(dist.ProcessGroup, "shutdown", destroy))
            with pytest.raises(GraphlifeError, match=r"group '1' .* has not ended"):
                shutdown(timeout=1)
            peer_died.set()
            assert Deadline(60).poll(lambda: logged(tmp_path, "group.unended"))
            with pytest.raises(GraphlifeError, match=r"group '0' .* has not ended after 1 s"):
                dist.destroy_process_group()
            stand_in.is_free.set()
            dist.destroy_process_group()

    (failure,) = logged(tmp_path, "group.unended")
    assert "group '1'" in failure["group"] and "the peer is gone" in failure["error"]


@pytest.mark.cpu
def test_rank_0_keeps_the_store_for_peers_that_repeat_their_shutdown_later(run, tmp_path):
    @run(3)
    def _(me):
        group = [dist.new_group([0]), dist.new_group([1, 2])][me.rank > 0]
        with CaptureSession("boot", group=group, device=me.device, timeout=60) as boot:
            capture_sum(me, boot, group=group)
        dist.barrier()
        busy = mock.patch.object(CpuDevice, "synchronize", side_effect=DeadlineExceeded("busy"))
        with busy, pytest.raises(GraphlifeError, match="busy"):
            shutdown(timeout=1)
        if me.rank > 0:
            time.sleep(4 * GRACE)
            (tmp_path / "came").touch()
        shutdown(timeout=60)
        assert (tmp_path / "came").exists() and not dist.is_initialized()


@pytest.mark.cpu
def test_a_repeated_shutdown_waits_for_the_destroy_of_a_group_that_is_not_nccls(run):
    @run()
    def _(me):
        dist.new_group()
        with contextlib.ExitStack() as stack:
            stand_in = StandIn(stack, me.group)
            stack.enter_context(mock.patch.object(groups, "nccl_backends", dict))
            for _ in range(2):
                with pytest.raises(GraphlifeError, match="a process group has not ended"):
                    shutdown(timeout=1)
            threading.Timer(1, stand_in.is_free.set).start()
            shutdown(timeout=60)
            assert stand_in.calls == ["destroy 1", "destroy 0"] and not dist.is_initialized()


@pytest.mark.cpu
def test_a_stuck_destroy_does_not_hold_up_the_shutdown_of_a_later_world(run):
    @run()
    def _(me):
        with contextlib.ExitStack() as stack:
            StandIn(stack, me.group)
            stack.enter_context(mock.patch.object(groups, "nccl_backends", dict))
            with pytest.raises(GraphlifeError, match="a process group has not ended"):
                shutdown(timeout=1)
            ENDS["abort"]()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            for _ in range(2):
                shutdown(timeout=SHORT)
                assert not dist.is_initialized()
